"""The columns that lie beside the parts: the user's own, and those that encode-images records.

`STORE/metadata/` has a file of the same name for each part, keyed by `uri`. It is written before its part, and keeps
the uris that the part is about to lose. So whenever a run is killed, each row of the part finds its columns.
"""

from collections.abc import Collection, Iterable

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.extras import EXTRA_COLUMNS, EXTRAS
from embedstore.formats.store.labels import LABEL, column_behind, origins_footer, with_origins
from embedstore.formats.store.value_types import UTC_TIME
from embedstore.tables.reading import valid_text

ADDED = pa.field("added", UTC_TIME)  # when the row entered the store
UPDATED = pa.field("updated", UTC_TIME)  # when it last got new bytes
EXIF = pa.schema(
    {"taken": pa.timestamp("us"), "camera": pa.string(), "latitude": pa.float64(), "longitude": pa.float64()}
)
PERCEPTUAL_HASH = pa.field("perceptual_hash", pa.int64())  # which only `duplicates` reads
DECODED = pa.schema([*EXIF, PERCEPTUAL_HASH])  # what is noted while an image is decoded
FRAME_SECONDS = pa.field("frame_seconds", pa.float64())  # from a video's frame until its next stored one
RECORDED = pa.schema([ADDED, UPDATED, FRAME_SECONDS, *DECODED])  # the columns that encode-images records
DEPARTURE = "left the store"  # the column of `departed/` that says when and how

# The columns of the store, of answers, of hits and of exports, and those that scoring adds.
RESERVED_NAMES = frozenset({
    *RECORDED.names, DEPARTURE, *EXTRA_COLUMNS, *(extra.has_column for extra in EXTRAS),
    "uri", "source", "path", "label", "origin", "embedding", "size", "version", "content_hash", "width", "height",
    "encoder", "prediction", "score", "probability", "top_k", "accepted", "used_for_fit", "user_label", "held_out",
    "tags", "tag_probabilities", "user_tags", "ancestor", "images", "uris", "paths", "content_hashes", "name",
    "names", "probabilities", "answered_by", "query", "text", "reason", "box", "boxes",
    "truth", "given", "meant", "row number",
})  # fmt: skip


def stored_name(heading: str, taken: Iterable[str] = (), derived: Collection[str] = ()) -> str:
    """Returns what a user's column is called in the store.

    A reserved name gets the suffix `_user`, and so does one of the store's `derived` columns. SQL ignores letter case,
    so the spelling of a `taken` name is reused.
    """
    name = valid_text(heading)
    if name.lower() in RESERVED_NAMES or name.lower() in derived:
        name = f"{name}_user"
    for existing in taken:
        if existing.lower() == name.lower():
            return existing
    return name


def question_name(question: str, taken: Iterable[str] = (), derived: Collection[str] = ()) -> str:
    """Returns the name of the column that holds a question's labels."""
    name = question.strip()
    if not name:
        raise EmbedstoreError("--question is empty. Expected a name, such as colour.")
    return LABEL if name.lower() == LABEL else stored_name(name, taken, derived)


def work_columns(names: Iterable[str]) -> list[str]:
    """Returns those of the columns that hold the user's work: `label` and the user's own, without their origins."""
    return [name for name in names if name == LABEL or (name not in RESERVED_NAMES and column_behind(name) == name)]


def unpacked(table: pa.Table) -> pa.Table:
    """Returns a file's rows as they are in memory, with a column of origins for each column of the user's work."""
    return with_origins(table, work_columns(table.column_names))


def packed(rows: pa.Table, footer: dict[str, str]) -> pa.Table:
    """Returns rows as they are written, with their origins in the footer."""
    origins = origins_footer(rows, work_columns(rows.column_names))
    encoded_footer = {key.encode(): value.encode() for key, value in footer.items()}
    without_origins = rows.select([name for name in rows.column_names if column_behind(name) == name])
    return without_origins.replace_schema_metadata(encoded_footer | origins)


def aligned(sidecar: pa.Table, keys: pa.ChunkedArray, key: str = "uri") -> pa.Table:
    """Returns the sidecar's row for each of the keys. A row is all null if the sidecar lacks its key."""
    if sidecar[key].equals(keys):
        return sidecar
    return sidecar.take(pc.index_in(keys, sidecar[key]))
