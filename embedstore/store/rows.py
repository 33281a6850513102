"""The store's columns, and its rows as Python sees them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from embedstore.footer import Space, write_footer
from embedstore.vectors import from_column, to_column

Row = dict[str, Any]  # by column name, with `embedding` as a NumPy vector

FAST = "/fast"  # how `encoder` ends for a vector made with --fast

FAILURES = pa.schema([("uri", pa.string()), ("path", pa.string()), ("error", pa.string())])


def embeddings_schema(space: Space) -> pa.Schema:
    return pa.schema(
        [
            ("uri", pa.string()),
            ("source", pa.string()),
            ("path", pa.string()),
            ("label", pa.string()),
            ("embedding", pa.list_(pa.float32(), space.dimension)),
            ("size", pa.int64()),
            ("version", pa.string()),
            ("content_hash", pa.string()),
            ("width", pa.int32()),
            ("height", pa.int32()),
            ("encoder", pa.string()),
        ],
        metadata=write_footer("store", space),
    )


def to_rows(table: pa.Table) -> list[Row]:
    rows = table.drop_columns("embedding").to_pylist()
    return [row | {"embedding": vector} for row, vector in zip(rows, from_column(table["embedding"]), strict=True)]


def to_table(rows: Sequence[Row], schema: pa.Schema) -> pa.Table:
    if not rows:
        return schema.empty_table()
    place = schema.get_field_index("embedding")
    others = pa.Table.from_struct_array(pa.array(rows, pa.struct(schema.remove(place))))  # one pass, in C++
    vectors = np.concatenate([row["embedding"] for row in rows]).reshape(len(rows), -1)
    return others.add_column(place, schema.field(place), to_column(vectors)).replace_schema_metadata(schema.metadata)
