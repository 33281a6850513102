"""The store's columns, and its rows as Python sees them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedstore.formats.footer import Space, write_footer
from embedstore.formats.legacy.store import is_misread
from embedstore.formats.store.metadata import EXIF
from embedstore.formats.store.value_types import columns_of
from embedstore.storage.credentials import MAY_BE_SECRET, without_credentials
from embedstore.tables.reading import nfc
from embedstore.vectors import Vectors, from_column, to_column, with_columns

Row = dict[str, Any]  # by column name, with `embedding` as a NumPy vector

FAST = "/fast"  # how `encoder` ends for a vector made with --fast
FRAMES, PAGES = "-frames", "-pages"  # how its decoder ends for a vector of only one of a file's pictures
FROM_THE_BYTES = (
    "embedding",
    "width",
    "height",
    "encoder",
    "regions",
    *EXIF.names,
)  # what a copy shares with its original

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


PART_COLUMNS: list[str] = embeddings_schema(Space("", "", None, 1)).names


def made_from_bytes(
    vectors: Vectors,
    sizes: Sequence[tuple[int, int]],
    encoders: Sequence[str],
    exifs: Sequence[Row] = (),
    regions: Sequence[bytes] = (),
) -> pa.Table:
    widths, heights = np.array(sizes, np.int32).reshape(-1, 2).T
    exif = pa.Table.from_pylist(exifs, EXIF).columns if any(exifs) else [pa.nulls(len(sizes), x) for x in EXIF.types]
    packed = pa.array(regions, pa.binary()) if regions else pa.nulls(len(sizes), pa.binary())
    return pa.table(
        [to_column(vectors), widths, heights, pa.array(encoders, pa.string()), packed, *exif], FROM_THE_BYTES
    )


def encoder_name(engine: str, decoder: str, *, fast: bool) -> str:
    return f"{engine}/{decoder}{FAST * fast}"


@dataclass(frozen=True)
class VectorRequirements:
    """Which stored vectors are good enough for a run."""

    fast: bool = False  # those made with --fast are
    regions: bool = False  # those without regions are not

    @property
    def columns(self) -> list[str]:
        return ["encoder", "path", *["has_regions"] * self.regions]

    def outdated(self, rows: pa.Table) -> NDArray[np.bool_]:
        if not self.regions:
            return self.needs_vector(rows)
        has = rows["has_regions"] if "has_regions" in rows.column_names else rows["regions"].is_valid()
        return np.asarray(self.needs_vector(rows) | ~np.asarray(has, bool))

    def needs_vector(self, rows: pa.Table) -> NDArray[np.bool_]:
        outdated = pc.ends_with(rows["encoder"], FAST).to_numpy() & (not self.fast)
        return np.asarray(outdated | is_misread(rows), bool)


def nfc_column(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    if pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
        return texts
    return pa.chunked_array([[text and nfc(text) for text in texts.to_pylist()]], pa.string())


def column_without_credentials(values: pa.Array) -> pa.Array:
    """Any link among them is left without its credentials."""
    if values.type != pa.string() or not pc.any(pc.match_substring_regex(values, MAY_BE_SECRET)).as_py():
        return values
    return pa.array([each and without_credentials(each) for each in values.to_pylist()], pa.string())


def to_rows(table: pa.Table) -> list[Row]:
    rows = table.drop_columns("embedding").to_pylist()
    return [row | {"embedding": vector} for row, vector in zip(rows, from_column(table["embedding"]), strict=True)]


def to_table(rows: Sequence[Row], schema: pa.Schema) -> pa.Table:
    """Any column that the schema lacks is a user's, and comes after its own."""
    if not rows:
        return schema.empty_table()
    place = schema.get_field_index("embedding")
    others = pa.Table.from_struct_array(pa.array(rows, pa.struct(schema.remove(place))))  # one pass, in C++
    vectors = np.concatenate([row["embedding"] for row in rows]).reshape(len(rows), -1)
    table = others.add_column(place, schema.field(place), to_column(vectors)).replace_schema_metadata(schema.metadata)
    known = set(schema.names)
    return with_columns(table, **columns_of([{name: row[name] for name in row if name not in known} for row in rows]))
