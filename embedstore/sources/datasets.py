"""Image data sets in Parquet, as Hugging Face and img2dataset write them."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.store.value_types import in_microseconds
from embedstore.sources.archives import Member
from embedstore.sources.columns import ColumnNames
from embedstore.tables.parquet import open_parquet
from embedstore.tables.writing import with_short_floats

IMG2DATASET = ("jpg", "png", "webp")
IMAGE_COLUMNS = (*IMG2DATASET, "jpeg", "image", "img", "images")


def image_column(schema: pa.Schema, columns: ColumnNames, uri: str) -> str | None:
    """The one named, or a usual one, or else the first struct with `bytes` in it."""
    types = {field.name: getattr(field.type, "value_type", field.type) for field in schema}  # a list's elements
    structs = [name for name, kind in types.items() if pa.types.is_struct(kind) and "bytes" in kind.names]
    binary = [name for name, kind in types.items() if kind in (pa.binary(), pa.large_binary(), pa.binary_view())]
    if columns.image and columns.image not in structs + binary:
        raise EmbedstoreError(f"{uri} has no column {columns.image!r} of image bytes. It has {a_few(schema.names, 8)}.")
    single = [name for name in structs if pa.types.is_struct(schema.field(name).type)]
    preferred = [
        *(name for name in single if name == "image"),
        *single,
        *(name for name in IMAGE_COLUMNS if name in binary),
        *structs,
    ]
    found = columns.image or next(iter(preferred), None)
    if found and (missing := [name for name in (columns.path, columns.label) if name and name not in schema.names]):
        raise EmbedstoreError(f"{uri} has no column {missing[0]!r}. It has {a_few(schema.names, 8)}.")
    return found


def read_dataset(uri: str, columns: ColumnNames) -> Iterator[Member]:
    with open_parquet(uri) as file:
        schema = file.schema_arrow
        image, (label, classes) = image_column(schema, columns, uri), _label_column(schema, columns)
        # img2dataset's rows have a key. A struct has a path of its own.
        key = columns.path or ("key" if image in IMG2DATASET and "key" in schema.names else None)
        others = [field.name for field in schema if field.name not in (image, label) and not holds_bytes(field.type)]
        batches = file.iter_batches(64, columns=[*filter(None, (image, label)), *others], use_threads=False)
        taken = set()
        for number, row in enumerate(row for batch in batches for row in _records(batch)):
            for name, data in _pictures(row[image], str(row.get(key) or number)):
                # Paths are optional, and repeat where class folders were flattened. The row number is always there.
                while name in taken:
                    name = f"{name}~{number}"
                taken.add(name)
                if data is None:
                    yield Member(name, error="the row holds no image bytes", is_empty_row=True)
                else:
                    yield Member(
                        name, data, _label(row.get(label), classes), columns={each: row[each] for each in others}
                    )


def holds_bytes(kind: pa.DataType) -> bool:
    return (
        "binary" in str(kind)
        if not pa.types.is_nested(kind)
        else any(holds_bytes(kind.field(n).type) for n in range(kind.num_fields))
    )


def _records(batch: pa.RecordBatch) -> list[Any]:
    schema = pa.schema(field.with_type(in_microseconds(field.type)) for field in batch.schema)
    return list(with_short_floats(pa.table(batch.cast(schema, safe=False))).to_pylist())


def _pictures(cell: Any, name: str) -> list[tuple[str, bytes | None]]:
    if isinstance(cell, list):
        return [picture for n, each in enumerate(cell) for picture in _pictures(each, f"{name}.{n}")]
    return [(cell.get("path") or name, cell["bytes"])] if isinstance(cell, dict) else [(name, cell)]


def _label_column(schema: pa.Schema, columns: ColumnNames) -> tuple[str | None, list[str]]:
    """The one named, or `label`, or else the first that the file's metadata gives class names for; and those names."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = metadata.get("info", {}).get("features", {})
    classes = {name: about["names"] for name, about in features.items() if isinstance(about, dict) and "names" in about}
    column = next((name for name in (columns.label, "label", *classes) if name in schema.names), None)
    return column, classes.get(column, [])


def _label(value: object, classes: list[str]) -> str | None:
    if value is None or value == -1 or isinstance(value, list | dict):  # -1 as in test splits
        return None
    return classes[value] if isinstance(value, int) and 0 <= value < len(classes) else str(value)
