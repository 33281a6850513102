"""The store's columns, and its rows as Python sees them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedstore.formats.footer import Space, write_footer
from embedstore.formats.legacy.store import is_misread
from embedstore.formats.store.extras import EXTRA_COLUMNS, EXTRAS, Extra
from embedstore.formats.store.metadata import DECODED
from embedstore.formats.store.value_types import columns_of
from embedstore.storage.credentials import CREDENTIALS_PATTERN, without_credentials
from embedstore.tables.reading import nfc
from embedstore.vectors import Vectors, from_column, to_column, with_columns

Row = dict[str, Any]  # by column name, with `embedding` as a NumPy vector

FAST = "/fast"  # how `encoder` ends for a vector made with --fast
# How the decoder's name ends for a vector of only one of a file's frames or pages.
FRAMES = "-frames"
PAGES = "-pages"

IMPORTED = "imported"  # the `encoder` of a vector that another program made. Such a row has no width and height.
UNREAD = "unread"  # the `version` of an imported file that was not read. A link has that of any link in a manifest.

# The columns that follow from an image's bytes, which a copy shares with its original.
CONTENT_COLUMNS = ("embedding", "width", "height", "encoder", *EXTRA_COLUMNS, *DECODED.names)

FAILURES = pa.schema([("uri", pa.string()), ("path", pa.string()), ("error", pa.string())])


def embeddings_schema(space: Space) -> pa.Schema:
    """Returns the columns and the footer of a part."""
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


PART_COLUMNS: list[str] = embeddings_schema(Space("", "", None, 1)).names  # which are the same in every space


def content_table(
    vectors: Vectors,
    sizes: Sequence[tuple[int, int]],
    encoders: Sequence[str],
    decoded: Sequence[Row] = (),
    extras: Mapping[Extra, Sequence[bytes]] | None = None,
) -> pa.Table:
    """Returns the columns CONTENT_COLUMNS for a batch of images. Without `decoded` or `extras`, those are null."""
    count = len(sizes)
    widths, heights = np.array(sizes, np.int32).reshape(-1, 2).T
    if any(decoded):
        decoded_columns = pa.Table.from_pylist(decoded, DECODED).columns
    else:
        decoded_columns = [pa.nulls(count, kind) for kind in DECODED.types]
    extras = extras or {}
    extra_columns = [pa.array(extras.get(extra, [None] * count), pa.binary()) for extra in EXTRAS]
    columns = [to_column(vectors), widths, heights, pa.array(encoders, pa.string()), *extra_columns, *decoded_columns]
    return pa.table(columns, CONTENT_COLUMNS)


def encoder_name(engine: str, decoder: str, *, fast: bool) -> str:
    """Returns the value of the `encoder` column, which says how a vector was made."""
    name = f"{engine}/{decoder}"
    return name + FAST if fast else name


@dataclass(frozen=True)
class VectorRequirements:
    """Which stored vectors are good enough for a run."""

    fast: bool = False  # vectors made with --fast are good enough
    extras: frozenset[Extra] = frozenset()  # the extra vectors that an image must have too
    pages: bool = False  # the first page of a TIFF does not stand for all of them

    @property
    def columns(self) -> list[str]:
        """The columns that `outdated` needs."""
        return ["encoder", "path", *(extra.has_column for extra in self.extras)]

    def outdated(self, rows: pa.Table) -> NDArray[np.bool_]:
        """Returns whether each row must be encoded again, for its vector or for its extra vectors."""
        is_outdated = self.needs_vector(rows)
        for extra in self.extras:
            is_read_in_full = extra.column in rows.column_names
            has_extra = rows[extra.column].is_valid() if is_read_in_full else rows[extra.has_column]
            is_outdated = is_outdated | ~np.asarray(has_extra, bool)
        return is_outdated

    def needs_vector(self, rows: pa.Table) -> NDArray[np.bool_]:
        """Returns whether each row's vector is too approximate for this run, or is of a misread image."""
        needs_vector = is_misread(rows)
        if not self.fast:
            needs_vector = needs_vector | pc.ends_with(rows["encoder"], FAST).to_numpy()
        if self.pages:
            needs_vector = needs_vector | pc.match_substring(rows["encoder"], PAGES).to_numpy()
        return np.asarray(needs_vector, bool)


def nfc_column(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """Normalises each text to Unicode NFC."""
    if pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
        return texts
    normalised = [nfc(text) if text else text for text in texts.to_pylist()]
    return pa.chunked_array([normalised], pa.string())


def strip_column_credentials(values: pa.Array) -> pa.Array:
    """Removes the credentials from any link among the values."""
    if values.type != pa.string():
        return values
    if not pc.any(pc.match_substring_regex(values, CREDENTIALS_PATTERN)).as_py():
        return values
    return pa.array([without_credentials(text) if text else text for text in values.to_pylist()], pa.string())


def to_rows(table: pa.Table) -> list[Row]:
    """Turns a table with an `embedding` column into rows."""
    rows = table.drop_columns("embedding").to_pylist()
    return [row | {"embedding": vector} for row, vector in zip(rows, from_column(table["embedding"]), strict=True)]


def to_table(rows: Sequence[Row], schema: pa.Schema) -> pa.Table:
    """Turns rows into a table. Any column that the schema lacks is a user's, and comes after the schema's."""
    if not rows:
        return schema.empty_table()
    position = schema.get_field_index("embedding")
    structs = pa.array(rows, pa.struct(schema.remove(position)))  # converts all other columns in one pass, in C++
    vectors = np.concatenate([row["embedding"] for row in rows]).reshape(len(rows), -1)
    table = pa.Table.from_struct_array(structs).add_column(position, schema.field(position), to_column(vectors))
    table = table.replace_schema_metadata(schema.metadata)

    known = set(schema.names)
    user_values = [{name: row[name] for name in row if name not in known} for row in rows]
    return with_columns(table, **columns_of(user_values))
