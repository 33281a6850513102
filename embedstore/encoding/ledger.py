"""The rows and edits that a run has not published yet, and how they become changes to parts."""

from collections import Counter, defaultdict
from functools import cached_property

import numpy as np

from embedstore.encoding.backlog import Job
from embedstore.encoding.catalog import Catalog
from embedstore.encoding.contents import Contents
from embedstore.encoding.moves import Departures
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.rows import FROM_THE_BYTES, Row, to_table
from embedstore.formats.store.writer import Writer
from embedstore.sources.items import Item
from embedstore.vectors import Indices

MOST_EDITS = 65_536


class Ledger:
    def __init__(self, writer: Writer, catalog: Catalog, departures: Departures) -> None:
        self.counts: Counter[str] = Counter()
        self._writer = writer
        self._catalog = catalog
        self._departures = departures
        self._encoded: list[Row] = []
        self._copies: list[tuple[Row, Item, Job]] = []  # rows that still lack what comes FROM_THE_BYTES
        self._unmatched: list[tuple[Row, Item, Job]] = []  # copies whose original has not turned up yet
        self._edits: dict[int, dict[str, Row | None]] = defaultdict(dict)

    @cached_property
    def contents(self) -> Contents:
        return Contents(self._catalog, self._writer)

    @property
    def is_full(self) -> bool:
        rows, edits = len(self._encoded) + len(self._copies), sum(map(len, self._edits.values()))
        return (rows and rows >= self._writer.room) or edits >= MOST_EDITS

    def edit(self, part: int, uri: str, columns: Row) -> None:
        self._edits[part][uri] = columns

    def remove(self, uri: str) -> None:
        if (row := self._catalog.find([uri])[0]) != ABSENT:
            self._edits[int(self._catalog.rows["part"][row])][uri] = None

    def add(self, item: Item, content_hash: str, columns: Row | None, job: Job) -> None:
        """Without `columns`, the image is a copy of one that has been encoded, or is about to be."""
        uri, source, path, size, version, label, origin, _ = item
        row = {
            "uri": uri,
            "source": source,
            "path": path,
            "size": size,
            "version": version,
            "content_hash": content_hash,
        }
        if label:
            row["label"], row["origin"] = label, origin
        if columns:
            row.update(columns)
            self._encoded.append(row)
        else:
            self._copies.append((row, item, job))

    def checkpoint(self) -> None:
        """Publish all that is ready. The order of the writes does not matter: each leaves a valid store."""
        if self._encoded or self._copies or self._unmatched:
            encoded, copies, self._encoded = self._encoded, self._completed_copies(), []
            parts = self._place(encoded + copies)
            self.contents.note_written([row["content_hash"] for row in encoded], parts[: len(encoded)])
            self.counts.update(encoded=len(encoded), reused=len(copies))
        for part, edits in self._edits.items():
            self._writer.edit(part, edits)
        self._edits.clear()

    def take_unmatched(self) -> list[Job]:
        """Once no worker is busy: the supposed copies whose original failed, or was overwritten, after all."""
        by_job: dict[int, Job] = {}
        for _, item, job in self._unmatched:
            again = by_job.setdefault(id(job), Job([], job.stretch, force=True))
            assert again.items is not None
            again.items.append(item)
        self._unmatched = []
        return list(by_job.values())

    def _completed_copies(self) -> list[Row]:
        copies, self._copies, self._unmatched, completed = self._copies + self._unmatched, [], [], []
        if not copies:
            return []
        fresh = {row["content_hash"]: row for row in self._encoded}
        stored = self.contents.originals({row["content_hash"] for row, _, _ in copies} - fresh.keys())
        for row, item, job in copies:
            if original := fresh.get(row["content_hash"]) or stored.get(row["content_hash"]):
                completed.append(row | {column: original[column] for column in FROM_THE_BYTES})
            else:
                self._unmatched.append((row, item, job))
        return completed

    def _place(self, rows: list[Row]) -> Indices:
        """Each row replaces the one of its uri, or the one that it moved away from, or is appended. Gives its part."""
        found, parts = self._catalog.find([row["uri"] for row in rows]), np.full(len(rows), ABSENT)
        for n in np.flatnonzero(found != ABSENT).tolist():
            parts[n] = self._catalog.rows["part"][found[n]]
            self._edits[int(parts[n])][rows[n]["uri"]] = rows[n]
        new = np.flatnonzero(found == ABSENT).tolist()
        for n, (part, old_uri) in self._departures.claim({n: rows[n] for n in new}, self.contents).items():
            parts[n], self._edits[part][old_uri] = part, rows[n]
            self.counts["moved"] += 1
        appended = np.flatnonzero(parts == ABSENT)
        parts[appended] = self._writer.append(to_table([rows[n] for n in appended.tolist()], self._writer.schema))
        return parts
