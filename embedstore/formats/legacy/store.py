"""Reads the stores of earlier releases as they are. `migration` rewrites them when they are next written to."""

import json
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedstore.formats.store.labels import COLUMN_ORIGINS, LABEL, Cells, Origin, origins_footer
from embedstore.formats.store.metadata import ADDED, UPDATED
from embedstore.storage.locations import storage_for

# The decoders that earlier releases named in `encoder`.
FIRST_DECODERS = ("pillow", "pillow-draft", "pillow-exact")  # only their JPEGs match today's
SECOND_DECODERS = ("pillow-v2", "tifffile")  # they were never used for a plain JPEG

INBOX_SCHEMA = pa.schema({"uri": pa.string(), "content_hash": pa.string(), LABEL: pa.string(), "origin": pa.int8()})


def is_misread(rows: pa.Table) -> NDArray[np.bool_]:
    """Returns whether each row, given by `encoder` and `path`, was decoded by rules that have since been corrected."""
    encoders = rows["encoder"].unique().to_pylist()
    components = {component for encoder in encoders for component in encoder.split("/")}
    if components.isdisjoint([*FIRST_DECODERS, *SECOND_DECODERS]):
        return np.zeros(len(rows), bool)

    def decoded_by(names: tuple[str, ...]) -> NDArray[np.bool_]:
        alternatives = "|".join(names)
        return np.asarray(pc.match_substring_regex(rows["encoder"], f"/({alternatives})(/|$)"), bool)

    is_jpeg = np.asarray(pc.match_substring_regex(rows["path"], r"(?i)\.jpe?g$"), bool)
    return np.asarray((decoded_by(FIRST_DECODERS) & ~is_jpeg) | decoded_by(SECOND_DECODERS))


def zip_name(name: str) -> str:
    """Corrects a zip member's name. The first release read `Müllwagen` as `M├╝llwagen` without the UTF-8 flag."""
    with suppress(UnicodeError):
        return name.encode("cp437").decode()
    return name


class Inbox:
    """`STORE/inbox/*.json`: labels from the page that no writer had moved into the parts."""

    def __init__(self, root: str) -> None:
        storage = storage_for(root)
        self.files: list[str] = []
        self._entries: dict[str, dict[str, Any]] = {}  # the latest for each uri
        for file, _, _ in storage.files_in(f"{root}/inbox"):
            with suppress(FileNotFoundError):  # a writer has just folded it in
                if file.endswith(".json"):
                    self._add_entries(json.loads(storage.read(file)))
                self.files.append(file)

    def rows(self) -> pa.Table:
        """Returns the latest label for each uri, with its content hash and origin."""
        return pa.Table.from_pylist(list(self._entries.values()), INBOX_SCHEMA)

    def applied(self, rows: pa.Table) -> pa.Table:
        """Returns rows that have `uri`, `label` and `origin`, with the inbox's labels in place of their own."""
        entries = self.rows()
        matches = pc.index_in(rows["uri"], entries["uri"].combine_chunks())
        positions = np.asarray(matches.fill_null(-1), np.int64)
        labels = Cells.of(entries, LABEL).take(positions)
        return Cells.of(rows, LABEL).where(positions >= 0, labels).put_into(rows, LABEL)

    def _add_entries(self, entries: list[list[Any]]) -> None:
        """Adds a file's entries. Each is a uri, a content hash, a label and perhaps an origin."""
        for uri, content_hash, label, *rest in entries:
            if not label:
                origin = Origin.NOBODY
            elif rest and rest[0] is not None:
                origin = rest[0]
            else:
                origin = Origin.CORRECTION
            self._entries[uri] = {"uri": uri, "content_hash": content_hash, LABEL: label, "origin": origin}


def is_outdated_metadata(schema: pa.Schema) -> bool:
    """Returns whether an earlier release wrote a file of `metadata/`."""
    return COLUMN_ORIGINS not in (schema.metadata or {})


def up_to_date_metadata(table: pa.Table, root: str) -> pa.Table:
    """Brings a whole file of `metadata/` into today's format, if an earlier release wrote it.

    Such a file has no origins, only a note of which columns were attached. It does not say when a row got new bytes,
    so `updated` is `added`, and a user's column of that name gets the suffix of a reserved name.
    """
    if not is_outdated_metadata(table.schema):
        return table
    footer = table.schema.metadata or {}
    new_names = {name: _unreserved(name, table.column_names) for name in table.column_names}
    table = table.rename_columns(list(new_names.values()))
    if ADDED.name in table.column_names:
        table = table.append_column(UPDATED, table[ADDED.name])

    attached = columns_that_were("attached", root)
    attached_names = [new_name for name, new_name in new_names.items() if name.lower() in attached]
    rows = table
    for name in attached_names:
        origins = np.where(table[name].is_valid(), Origin.FILE, Origin.NOBODY).astype(np.int8)
        rows = Cells(table[name], origins).put_into(rows, name)
    return table.replace_schema_metadata(footer | origins_footer(rows, attached_names))


def _unreserved(name: str, taken: list[str]) -> str:
    """Returns today's name for a column of an earlier release, where `updated` could be the user's."""
    if name.lower() != UPDATED.name:
        return name
    is_taken = any(other.lower() == f"{UPDATED.name}_user" for other in taken)
    return f"{name}_user_2" if is_taken else f"{name}_user"


def dropped_columns(root: str) -> list[str]:
    """Returns the columns that the user has dropped, in lower case and by today's names."""
    return [_unreserved(name, []) for name in columns_that_were("dropped", root)]


def columns_that_were(fate: str, root: str) -> list[str]:
    """Returns the columns that were "attached" or "dropped", in lower case."""
    fates = _read_notes(root).get("columns", {})
    return [name for name in fates if fates[name] == fate]


def joined_manifests(root: str) -> dict[str, list[str | int]]:
    """Returns the stamp and the row count of each manifest when it was last joined, by uri."""
    return dict(_read_notes(root).get("manifests", {}))


def _read_notes(root: str) -> dict[str, Any]:
    """Reads what earlier releases kept in place of `history/state.json`."""
    try:
        return dict(json.loads(storage_for(root).read(f"{root}/metadata/.history.json")))
    except FileNotFoundError:
        return {}
