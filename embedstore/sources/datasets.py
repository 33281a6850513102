"""Reads image data sets in Parquet, as Hugging Face and img2dataset write them."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.store.value_types import in_microseconds
from embedstore.sources.archives import Member
from embedstore.sources.columns import ColumnNames
from embedstore.tables.parquet import open_parquet
from embedstore.tables.writing import with_short_floats

IMG2DATASET_COLUMNS = ("jpg", "png", "webp")
IMAGE_COLUMNS = (*IMG2DATASET_COLUMNS, "jpeg", "image", "img", "images")
BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())
BATCH_ROWS = 64  # the rows, with their images, that are read at once
UNLABELLED = -1  # the label of every row in a test split


def image_column(schema: pa.Schema, columns: ColumnNames, uri: str) -> str | None:
    """Returns the column that holds the images' bytes, or None if there is none.

    That is the one that the user named, or a usual one, or else the first struct with `bytes` in it.
    """
    # A column of lists is judged by the type of their elements.
    types = {field.name: getattr(field.type, "value_type", field.type) for field in schema}
    structs = [
        name for name, data_type in types.items() if pa.types.is_struct(data_type) and "bytes" in data_type.names
    ]
    binary = [name for name, data_type in types.items() if data_type in BINARY_TYPES]
    if columns.image and columns.image not in structs + binary:
        raise EmbedstoreError(f"{uri} has no column {columns.image!r} of image bytes. It has {a_few(schema.names, 8)}.")

    single_structs = [name for name in structs if pa.types.is_struct(schema.field(name).type)]  # not lists
    by_preference = [
        *(name for name in single_structs if name == "image"),
        *single_structs,
        *(name for name in IMAGE_COLUMNS if name in binary),
        *structs,
    ]
    column = columns.image or next(iter(by_preference), None)
    missing = [name for name in (columns.path, columns.label) if name and name not in schema.names]
    if column and missing:
        raise EmbedstoreError(f"{uri} has no column {missing[0]!r}. It has {a_few(schema.names, 8)}.")
    return column


def read_dataset(uri: str, columns: ColumnNames) -> Iterator[Member]:
    """Yields the images of a Parquet file, each with its row's label and other columns."""
    with open_parquet(uri) as file:
        schema = file.schema_arrow
        image_heading = image_column(schema, columns, uri)
        label_heading, class_names = _label_column(schema, columns)
        key_heading = _key_column(schema, columns, image_heading)
        main_headings = [heading for heading in (image_heading, label_heading) if heading]
        other_headings = [
            field.name
            for field in schema
            if field.name not in (image_heading, label_heading) and not holds_bytes(field.type)
        ]
        batches = file.iter_batches(BATCH_ROWS, columns=[*main_headings, *other_headings], use_threads=False)

        used_names = set()
        for row_number, row in enumerate(_rows(batches)):
            default_name = str(row.get(key_heading) or row_number)
            for name, data in _images_in(row[image_heading], default_name):
                # Paths are optional, and repeat where class folders were flattened. The row number is always there.
                while name in used_names:
                    name = f"{name}~{row_number}"
                used_names.add(name)
                if data is None:
                    yield Member(name, error="the row holds no image bytes", is_empty_row=True)
                else:
                    label = _label_text(row.get(label_heading), class_names)
                    yield Member(name, data, label, columns={heading: row[heading] for heading in other_headings})


def holds_bytes(data_type: pa.DataType) -> bool:
    """Returns whether a type is binary, or has a binary field at any depth."""
    if pa.types.is_nested(data_type):
        return any(holds_bytes(data_type.field(n).type) for n in range(data_type.num_fields))
    return "binary" in str(data_type)


def _rows(batches: Iterable[pa.RecordBatch]) -> Iterator[Any]:
    """Yields each row as a dict, with its times cut to the microseconds that Python can hold."""
    for batch in batches:
        schema = pa.schema(field.with_type(in_microseconds(field.type)) for field in batch.schema)
        table = pa.table(batch.cast(schema, safe=False))
        yield from with_short_floats(table).to_pylist()


def _images_in(cell: Any, default_name: str) -> list[tuple[str, bytes | None]]:
    """Returns the name and bytes of each image in a cell, which holds bytes, a struct, or a list of either."""
    if isinstance(cell, dict):
        return [(cell.get("path") or default_name, cell["bytes"])]
    if not isinstance(cell, list):
        return [(default_name, cell)]
    images = []
    for position, element in enumerate(cell):
        images += _images_in(element, f"{default_name}.{position}")
    return images


def _key_column(schema: pa.Schema, columns: ColumnNames, image_heading: str | None) -> str | None:
    """Returns the column that names the rows: the user's, or img2dataset's key. A struct has a path of its own."""
    if columns.path:
        return columns.path
    if image_heading in IMG2DATASET_COLUMNS and "key" in schema.names:
        return "key"
    return None


def _label_column(schema: pa.Schema, columns: ColumnNames) -> tuple[str | None, list[str]]:
    """Returns the label column, and the class names that the file's metadata gives for it.

    That is the column that the user named, or `label`, or else the first that has class names.
    """
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = metadata.get("info", {}).get("features", {})
    class_names = {}
    for name, feature in features.items():
        if isinstance(feature, dict) and "names" in feature:
            class_names[name] = feature["names"]
    for name in (columns.label, "label", *class_names):
        if name in schema.names:
            return name, class_names.get(name, [])
    return None, []


def _label_text(value: object, class_names: list[str]) -> str | None:
    """Returns a cell of the label column as text. A class number becomes its name, if it has one."""
    if value is None or value == UNLABELLED or isinstance(value, list | dict):
        return None
    if isinstance(value, int) and 0 <= value < len(class_names):
        return class_names[value]
    return str(value)
