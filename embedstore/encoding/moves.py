"""Recognises single images that moved, so that their rows, and their labels, follow them and are not doubled."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.encoding.catalog import Catalog
from embedstore.encoding.contents import KnownContents
from embedstore.formats.store.fragments import split_row
from embedstore.formats.store.identity import file_exists, inode, likeness
from embedstore.formats.store.rows import Row
from embedstore.sources.items import UNVERSIONED
from embedstore.sources.source import Source
from embedstore.vectors import Indices

MAX_COMPARED = 1000  # of the rows with one content, since a placeholder may have a million


class MoveDetector:
    """Matches new images with stored rows that have the same bytes and whose file is gone."""

    def __init__(self, catalog: Catalog, sources: Sequence[Source]) -> None:
        self._catalog = catalog
        self._roots = {source.root for source in sources}
        self._root_inodes = {inode(root) for root in self._roots} - {None}
        self._container_exists = cache(file_exists)  # all the members of a container ask after the same file
        # The rows whose file is gone, by content hash, so that a picture that recurs is looked into once.
        self._orphans: dict[str, list[Row]] = {}

    def claim(self, rows: pa.Table, positions: Indices, contents: KnownContents) -> dict[int, tuple[int, str]]:
        """Returns the old part and uri of each new row at `positions` that has moved. No old row is given twice."""
        if not len(self._catalog.rows):
            return {}
        new_rows = rows.select(["uri", "source", "content_hash"]).take(positions).to_pylist()
        unseen_hashes = {row["content_hash"] for row in new_rows} - self._orphans.keys()
        self._find_orphans(list(unseen_hashes), contents)

        moved = {}
        for position, row in zip(positions.tolist(), new_rows, strict=True):
            orphans = self._orphans.get(row["content_hash"])
            if orphans and (old_row := _pop_best_match(row, orphans)):
                moved[position] = old_row["part"], old_row["uri"]
        return moved

    def _find_orphans(self, content_hashes: list[str], contents: KnownContents) -> None:
        """Notes the stored rows that have one of these contents and whose file is gone."""
        positions, stored_rows = contents.stored_rows(content_hashes)
        # A content with several rows is remembered even if none of them is an orphan.
        row_counts = np.bincount(positions, minlength=len(content_hashes))
        for position in np.flatnonzero(row_counts > 1).tolist():
            self._orphans[content_hashes[position]] = []

        is_unlisted = ~self._catalog.listed[stored_rows]  # a file that this run has seen is not gone
        parts = np.unique(self._catalog.rows["part"][stored_rows[is_unlisted]])
        for part in parts.tolist():
            wanted = pa.array(content_hashes).take(np.unique(positions[is_unlisted]))
            self._find_orphans_in_part(part, wanted)

    def _find_orphans_in_part(self, part: int, content_hashes: pa.Array) -> None:
        store = self._catalog.store
        table = store.read(store.parts[part], ["uri", "source", "path", "version", "content_hash"])
        rows = table.filter(pc.is_in(table["content_hash"], content_hashes)).to_pylist()
        was_listed = self._catalog.was_listed([row["uri"] for row in rows])
        for row, is_listed in zip(rows, was_listed, strict=True):
            if not is_listed and self._is_gone(row):
                self._orphans.setdefault(row["content_hash"], []).append(row | {"part": part})

    def _is_gone(self, row: Row) -> bool:
        """Returns whether a row's file or container is gone, or its source is a second name for one of this run's."""
        if row["version"].startswith(UNVERSIONED):
            return False
        if row["source"] not in self._roots and inode(row["source"]) in self._root_inodes:
            return True
        is_member = row["uri"].startswith(f"{row['source']}#")
        if is_member:
            return not self._container_exists(row["source"])
        file_uri, _ = split_row(row["uri"], row["version"])
        return not file_exists(file_uri)


def _pop_best_match(new_row: Row, orphans: list[Row]) -> Row | None:
    """Removes and returns the orphan whose uri is most like the new row's, if it shares a name or a source with it.

    Equal bytes are not enough, since the other file may be on a disk that is merely unmounted.
    """
    scores = [
        (likeness(orphan["uri"], new_row["uri"]), orphan["source"] == new_row["source"])
        for orphan in orphans[:MAX_COMPARED]
    ]
    best_score = max(scores)
    shared_names, is_same_source = best_score
    if not shared_names and not is_same_source:
        return None
    return orphans.pop(scores.index(best_score))
