"""The rows and edits that a run has not published yet, and how they become changes to parts."""

from collections import Counter, defaultdict
from datetime import UTC, datetime
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.encoding.backlog import Job
from embedstore.encoding.catalog import Catalog
from embedstore.encoding.contents import Contents
from embedstore.encoding.messages import Encoded
from embedstore.encoding.moves import Departures
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.history import History
from embedstore.formats.store.labels import is_users
from embedstore.formats.store.metadata import ADDED, columns_of, own_name, stacked
from embedstore.formats.store.rows import FROM_THE_BYTES, PAGES, Row, public_column, to_rows, to_table
from embedstore.formats.store.writer import Writer
from embedstore.sources.cells import with_dates
from embedstore.sources.items import UNVERSIONED, Item
from embedstore.vectors import Indices, with_columns

MOST_EDITS = 65_536


class Copy(NamedTuple):
    """An image that was not encoded, since its bytes have a vector or are about to get one."""

    item: Item
    content_hash: str
    job: Job


class Ledger:
    def __init__(self, writer: Writer, catalog: Catalog, departures: Departures) -> None:
        self.counts: Counter[str] = Counter()
        self.labelled_and_changed: list[str] = []  # paths whose label the user gave to other bytes
        self.names: dict[str, str] = {}  # from the containers' own headings to the store's
        self._writer = writer
        self._catalog = catalog
        self._history = History.of(writer.root)
        self._departures = departures
        self._encoded: list[pa.Table] = []
        self._copies: list[Copy] = []
        self._unmatched: list[Copy] = []  # copies whose original has not turned up yet
        self._edits: dict[int, dict[str, Row | None]] = defaultdict(dict)

    @cached_property
    def contents(self) -> Contents:
        return Contents(self._catalog, self._writer)

    @property
    def is_full(self) -> bool:
        rows, edits = sum(map(len, self._encoded)) + len(self._copies), sum(map(len, self._edits.values()))
        return (rows and rows >= self._writer.room) or edits >= MOST_EDITS

    def edit(self, part: int, uri: str, columns: Row) -> None:
        self._edits[part][uri] = columns

    def remove(self, uri: str) -> None:
        if (row := self._catalog.find([uri])[0]) != ABSENT:
            self._edits[int(self._catalog.rows["part"][row])][uri] = None

    def add(self, items: dict[int, Item], content_hashes: list[str], batches: list[Encoded], job: Job) -> None:
        """`items` and `content_hashes` go by the positions that the batches name."""
        for batch in batches:
            kept = [n for n in batch.positions if n in items]
            columns = batch.columns if kept == batch.positions else batch.columns.filter(np.isin(batch.positions, kept))
            if kept:
                rows = self._rows([items.pop(n) for n in kept], [content_hashes[n] for n in kept], columns)
                self._encoded.append(rows)
        self._copies += [Copy(item, content_hashes[n], job) for n, item in items.items()]

    def checkpoint(self) -> None:
        """Publish all that is ready. The order of the writes does not matter: each leaves a valid store."""
        if self._encoded or self._copies or self._unmatched:
            encoded, self._encoded = stacked([self._writer.schema.empty_table(), *self._encoded]), []
            copies = self._completed_copies(encoded)
            parts = self._place(rows := stacked([encoded, copies]))
            self.counts["pages"] += pc.match_substring(rows["encoder"], PAGES).combine_chunks().true_count
            self.counts["redirected"] += pc.starts_with(rows["version"], f"{UNVERSIONED} ").combine_chunks().true_count
            self.contents.note_written(encoded["content_hash"].to_pylist(), parts[: len(encoded)])
            self.counts.update(encoded=len(encoded), reused=len(copies))
        for part, edits in self._edits.items():
            self._writer.edit(part, edits)
        self._edits.clear()

    def take_unmatched(self) -> list[Job]:
        """Once no worker is busy: the supposed copies whose original failed, or was overwritten, after all."""
        by_job = [list(copies) for _, copies in groupby(self._unmatched, lambda copy: id(copy.job))]
        self._unmatched = []
        return [Job([copy.item for copy in copies], copies[0].job.stretch, force=True) for copies in by_job]

    def _rows(self, items: list[Item], content_hashes: list[str], from_the_bytes: pa.Table) -> pa.Table:
        columns = dict(zip(Item._fields, zip(*items, strict=True), strict=True), content_hash=content_hashes)
        columns |= {name: from_the_bytes[name] for name in FROM_THE_BYTES}
        columns["added"] = pa.repeat(pa.scalar(datetime.now(UTC), ADDED.type), len(items))
        rows = pa.table({name: columns[name] for name in self._writer.schema.names}, self._writer.schema)
        if not any(given := [item.columns or {} for item in items]):
            return rows
        for heading in {heading for each in given for heading in each} - self.names.keys():
            self.names[heading] = own_name(heading, [*self._catalog.store.users_columns, *self.names.values()])
        names = {heading: name for heading, name in self.names.items() if not self._history.was("dropped", name)}
        theirs = columns_of([{names[key]: value for key, value in each.items() if key in names} for each in given])
        return with_columns(rows, **{name: public_column(with_dates(each)) for name, each in theirs.items()})

    def _completed_copies(self, encoded: pa.Table) -> pa.Table:
        copies, self._copies = self._copies + self._unmatched, []
        wanted = {copy.content_hash for copy in copies}
        fresh = encoded.filter(pc.is_in(encoded["content_hash"], pa.array(wanted, pa.string())))
        originals = {row["content_hash"]: row for row in to_rows(fresh)}
        originals |= self.contents.originals(wanted - originals.keys()) if wanted else {}
        self._unmatched = [copy for copy in copies if copy.content_hash not in originals]
        if not (matched := [copy for copy in copies if copy.content_hash in originals]):
            return self._writer.schema.empty_table()
        items, content_hashes = [copy.item for copy in matched], [copy.content_hash for copy in matched]
        shared = to_table([originals[each] for each in content_hashes], self._writer.schema)
        return self._rows(items, content_hashes, shared)

    def _place(self, rows: pa.Table) -> Indices:
        """Each row replaces the one of its uri, or the one that it moved away from, or is appended. Gives its part."""
        uris, parts = rows["uri"].to_pylist(), np.full(len(rows), ABSENT)
        found = self._catalog.find(uris)
        replaced = {
            n: (int(self._catalog.rows["part"][found[n]]), uris[n]) for n in np.flatnonzero(found != ABSENT).tolist()
        }
        only_regions = self._compare_bytes(found, rows.select(["path", "content_hash"])) if replaced else set()
        moved = self._departures.claim(rows, np.flatnonzero(found == ABSENT), self.contents)
        self.counts["moved"] += len(moved)
        if replaced := replaced | moved:
            for (n, (part, uri)), row in zip(replaced.items(), to_rows(rows.take(list(replaced))), strict=True):
                kept = {"added", *(() if row["source"] else ("source", "path"))}
                kept |= {x for x in self.names.values() if row.get(x) is None or self._history.was("attached", x)}
                kept |= {"embedding", "encoder"} if n in only_regions else set()
                parts[n], self._edits[part][uri] = part, {name: row[name] for name in row if name not in kept}
            rows = rows.filter(parts == ABSENT)
        parts[parts == ABSENT] = self._writer.append(rows)
        return parts

    def _compare_bytes(self, found: Indices, new: pa.Table) -> set[int]:
        """The new rows whose stored vector is good as it is. Notes the labelled files that have other bytes now: such a
        file may have been edited, or another may have taken its name, and only the user knows."""
        stored, (asked, twins) = self._catalog.rows[found], self.contents.stored_rows(new["content_hash"].to_pylist())
        same = np.isin(np.arange(len(found)), asked[twins == found[asked]])
        self.labelled_and_changed += (
            new["path"].filter((found != ABSENT) & ~same & is_users(stored["origin"])).to_pylist()
        )
        return set(np.flatnonzero(same & ~stored["needs_vector"]).tolist())
