"""Recognising single images that moved, so that their rows, and their labels, follow them and are not doubled."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.encoding.catalog import Catalog
from embedstore.encoding.contents import KnownContents
from embedstore.formats.store.identity import file_exists, inode, likeness
from embedstore.formats.store.rows import Row
from embedstore.sources.items import UNVERSIONED
from embedstore.sources.source import Source
from embedstore.vectors import Indices

MOST_COMPARED = 1000  # of the rows with one content, since a placeholder may have a million


class MoveDetector:
    """The stored rows whose file is gone, looked for when a new image turns up with their bytes."""

    def __init__(self, catalog: Catalog, sources: Sequence[Source]) -> None:
        self._catalog = catalog
        self._named = {source.root for source in sources}
        self._inodes = {inode(root) for root in self._named} - {None}
        self._exists = cache(file_exists)  # all the members of a container ask after the same file
        self._left: dict[str, list[Row]] = {}  # by content, so that a picture that recurs is looked into once

    def claim(self, rows: pa.Table, positions: Indices, contents: KnownContents) -> dict[int, tuple[int, str]]:
        """For those of the new rows at `positions` that have moved: the part and the uri of the row that each was."""
        if not len(self._catalog.rows):
            return {}
        described = rows.select(["uri", "source", "content_hash"]).take(positions).to_pylist()
        new = dict(zip(positions.tolist(), described, strict=True))
        unknown = list({row["content_hash"] for row in new.values()} - self._left.keys())
        asked, twins = contents.stored_rows(unknown)
        counts = np.bincount(asked, minlength=len(unknown))
        self._left |= {unknown[n]: [] for n in np.flatnonzero(counts > 1).tolist()}
        unlisted = ~self._catalog.listed[twins]  # a file that this run has seen has not left
        for part in np.unique(self._catalog.rows["part"][twins[unlisted]]).tolist():
            self._look_in(part, pa.array(unknown).take(np.unique(asked[unlisted])))
        moved = {}
        for n, row in new.items():
            if (left := self._left.get(row["content_hash"])) and (old := _take_own(row, left)):
                moved[n] = old["part"], old["uri"]
        return moved

    def _look_in(self, part: int, content_hashes: pa.Array) -> None:
        store = self._catalog.store
        table = store.read(store.parts[part], ["uri", "source", "path", "version", "content_hash"])
        rows = table.filter(pc.is_in(table["content_hash"], content_hashes)).to_pylist()
        for row, listed in zip(rows, self._catalog.was_listed([row["uri"] for row in rows]), strict=True):
            if not listed and self._has_left(row):
                self._left.setdefault(row["content_hash"], []).append(row | {"part": part})

    def _has_left(self, row: Row) -> bool:
        """Whether its file, or its container, is gone, or is only a second name for one of this run's sources."""
        if row["version"].startswith(UNVERSIONED):
            return False
        if row["source"] not in self._named and inode(row["source"]) in self._inodes:
            return True
        is_member = row["uri"].startswith(f"{row['source']}#")
        return not (self._exists(row["source"]) if is_member else file_exists(row["uri"]))


def _take_own(new: Row, left: list[Row]) -> Row | None:
    """Equal bytes are not enough, since the other file may be on a disk that is merely unmounted."""
    claims = [(likeness(row["uri"], new["uri"]), row["source"] == new["source"]) for row in left[:MOST_COMPARED]]
    return left.pop(claims.index(max(claims))) if any(max(claims)) else None
