"""Hugging Face image data sets in Parquet."""

import json
from collections.abc import Iterator

import pyarrow as pa

from embedstore.parquet import open_parquet
from embedstore.sources.archives import Member


def image_column(schema: pa.Schema) -> str | None:
    """`image`, or else the first struct with `bytes` in it (CIFAR's is `img`)."""
    names = [field.name for field in schema if pa.types.is_struct(field.type) and "bytes" in field.type.names]
    return "image" if "image" in names else next(iter(names), None)


def read_dataset(uri: str) -> Iterator[Member]:
    with open_parquet(uri) as file:
        image = image_column(file.schema_arrow)
        label, classes = _label_column(file.schema_arrow)
        batches = file.iter_batches(64, columns=[name for name in (image, label) if name], use_threads=False)
        taken = set()
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            # Paths are optional, and repeat where class folders were flattened. The row number is always there.
            picture = row[image] or {}
            name = picture.get("path") or str(number)
            name = f"{name}~{number}" if name in taken else name
            taken.add(name)
            if picture.get("bytes") is None:
                yield Member(name, error="the row holds no image bytes")
            else:
                yield Member(name, picture["bytes"], _label(row.get(label), classes))


def _label_column(schema: pa.Schema) -> tuple[str | None, list[str]]:
    """`label`, or else the first column that the file's metadata gives class names for; and those names."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = metadata.get("info", {}).get("features", {})
    classes = {name: about["names"] for name, about in features.items() if isinstance(about, dict) and "names" in about}
    column = "label" if "label" in schema.names else next(iter(classes), None)
    return column, classes.get(column, [])


def _label(value: object, classes: list[str]) -> str | None:
    if value is None or value == -1:  # as in test splits
        return None
    return classes[value] if isinstance(value, int) and 0 <= value < len(classes) else str(value)
