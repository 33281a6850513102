"""Reads the stores of earlier releases as they are. `migration` rewrites them when they are next written to."""

import json
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedstore.formats.store.labels import COLUMN_ORIGINS, LABEL, Cells, Origin, origins_footer
from embedstore.storage.locations import storage_for

FIRST_DECODERS = ("pillow", "pillow-draft", "pillow-exact")  # which read only JPEGs as today's do
SECOND_DECODERS = ("pillow-v2", "tifffile")  # which were never used for a plain JPEG


def is_misread(rows: pa.Table) -> NDArray[np.bool_]:
    """Whether each row, given by `encoder` and `path`, was decoded by rules that have since been corrected."""
    words = {word for name in rows["encoder"].unique().to_pylist() for word in name.split("/")}
    if words.isdisjoint([*FIRST_DECODERS, *SECOND_DECODERS]):
        return np.zeros(len(rows), bool)

    def decoded_by(names: tuple[str, ...]) -> NDArray[np.bool_]:
        return np.asarray(pc.match_substring_regex(rows["encoder"], f"/({'|'.join(names)})(/|$)"), bool)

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
        latest = {}
        for file, _, _ in storage.files_in(f"{root}/inbox"):
            with suppress(FileNotFoundError):  # a writer has just folded it in
                for uri, content_hash, label, *origin in (
                    json.loads(storage.read(file)) if file.endswith(".json") else ()
                ):
                    rank = Origin.CORRECTION if origin in ([], [None]) else origin[0]
                    latest[uri] = [uri, content_hash, label, rank if label else Origin.NOBODY]
                self.files.append(file)
        self._entries = list(latest.values())

    def rows(self) -> pa.Table:
        schema = pa.schema({"uri": pa.string(), "content_hash": pa.string(), LABEL: pa.string(), "origin": pa.int8()})
        return pa.Table.from_pylist([dict(zip(schema.names, entry, strict=True)) for entry in self._entries], schema)

    def applied(self, rows: pa.Table) -> pa.Table:
        """Rows with `uri`, `label` and `origin`, with the inbox's labels in place of their own."""
        entries = self.rows()
        positions = np.asarray(pc.index_in(rows["uri"], entries["uri"].combine_chunks()).fill_null(-1), np.int64)
        labels = Cells.of(entries, LABEL).take(positions)
        return Cells.of(rows, LABEL).where(positions >= 0, labels).put_into(rows, LABEL)


def with_origins_footer(table: pa.Table, root: str) -> pa.Table:
    """A file of `metadata/`, with origins in its footer. Earlier releases noted only which columns were attached."""
    footer = table.schema.metadata or {}
    if COLUMN_ORIGINS in footer:
        return table
    attached = columns_that_were("attached", root)
    names = [name for name in table.column_names if name.lower() in attached]
    rows = table
    for name in names:
        origins = np.where(table[name].is_valid(), Origin.FILE, Origin.NOBODY).astype(np.int8)
        rows = Cells(table[name], origins).put_into(rows, name)
    return table.replace_schema_metadata(footer | origins_footer(rows, names))


def columns_that_were(fate: str, root: str) -> list[str]:
    """The columns that were "attached" or "dropped", in lower case."""
    return [name for name, found in _notes(root).get("columns", {}).items() if found == fate]


def joined_manifests(root: str) -> dict[str, list[str | int]]:
    return dict(_notes(root).get("manifests", {}))


def _notes(root: str) -> dict[str, Any]:
    try:
        return dict(json.loads(storage_for(root).read(f"{root}/metadata/.history.json")))
    except FileNotFoundError:
        return {}
