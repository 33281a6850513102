"""The rows and edits that a run has not published yet, and how they become changes to parts."""

from collections import Counter, defaultdict
from datetime import UTC, datetime
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedstore.encoding.backlog import Job
from embedstore.encoding.catalog import Catalog
from embedstore.encoding.contents import KnownContents
from embedstore.encoding.messages import Encoded
from embedstore.encoding.moves import MoveDetector
from embedstore.formats.store.folding import fold
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.labelling import OFFER, Offers
from embedstore.formats.store.labels import Origin
from embedstore.formats.store.metadata import ADDED, stored_name
from embedstore.formats.store.rows import FROM_THE_BYTES, PAGES, Row, column_without_credentials, to_rows, to_table
from embedstore.formats.store.value_types import columns_of, stacked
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


class PendingWrites:
    def __init__(self, writer: Writer, catalog: Catalog, departures: MoveDetector) -> None:
        self.counts: Counter[str] = Counter()
        self.names: dict[str, str] = {}  # from the containers' own headings to the store's
        self._writer = writer
        self._catalog = catalog
        self._departures = departures
        self._encoded: list[pa.Table] = []
        self._copies: list[Copy] = []
        self._unmatched: list[Copy] = []  # copies whose original has not turned up yet
        self._edits: dict[int, dict[str, Row | None]] = defaultdict(dict)
        self._known_pictures: set[str] = set()  # as for `Writer.edit`
        self._new_offers: dict[int, list[Row]] = defaultdict(list)
        self._offers: dict[int, list[pa.Table]] = defaultdict(list)

    @cached_property
    def contents(self) -> KnownContents:
        return KnownContents(self._catalog, self._writer)

    @property
    def is_full(self) -> bool:
        rows, edits = sum(map(len, self._encoded)) + len(self._copies), sum(map(len, self._edits.values()))
        return (rows and rows >= self._writer.room) or edits >= MOST_EDITS

    @property
    def offers(self) -> Offers:
        """The labels that folders and manifests give to rows that were stored before. They become one change."""
        return {self._writer.parts[part]: pa.concat_tables(tables) for part, tables in self._offers.items()}

    def edit(self, part: int, uri: str, columns: Row) -> None:
        if (columns.get("origin") or Origin.CONTAINER) > Origin.CONTAINER:
            label, origin = columns.pop("label"), columns.pop("origin")
            self._new_offers[part].append({"uri": columns.get("uri", uri), "label": label, "origin": origin})
        if columns:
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
        fold(self._writer)
        if self._encoded or self._copies or self._unmatched:
            encoded, self._encoded = stacked([self._writer.schema.empty_table(), *self._encoded]), []
            copies = self._completed_copies(encoded)
            self._known_pictures.update(copies["uri"].to_pylist())
            rows = stacked([encoded, copies])
            parts = self._place(rows)
            self.counts["pages"] += pc.match_substring(rows["encoder"], PAGES).combine_chunks().true_count
            self.counts["redirected"] += pc.starts_with(rows["version"], f"{UNVERSIONED} ").combine_chunks().true_count
            self.contents.note_written(encoded["content_hash"].to_pylist(), parts[: len(encoded)])
            self.counts.update(encoded=len(encoded), reused=len(copies))
        for part, edits in self._edits.items():
            self._writer.edit(part, edits, self._known_pictures)
        for part, offers in self._new_offers.items():
            self._offers[part].append(pa.Table.from_pylist(offers, OFFER))
        self._edits.clear()
        self._known_pictures.clear()
        self._new_offers.clear()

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
            self.names[heading] = stored_name(heading, [*self._catalog.store.users_columns, *self.names.values()])
        names = {
            heading: name for heading, name in self.names.items() if name.lower() not in self._writer.state.dropped
        }
        theirs = columns_of([{names[key]: value for key, value in each.items() if key in names} for each in given])
        return with_columns(
            rows, **{name: column_without_credentials(with_dates(each)) for name, each in theirs.items()}
        )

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
        uris = rows["uri"].to_pylist()
        found = self._catalog.find(uris)
        is_stored = found != ABSENT
        has_same_bytes = self._has_same_bytes(found, rows) if is_stored.any() else is_stored
        replaced = {n: (int(self._catalog.rows["part"][found[n]]), uris[n]) for n in np.flatnonzero(is_stored).tolist()}

        moved = self._departures.claim(rows, np.flatnonzero(~has_same_bytes), self.contents)
        self.counts["moved"] += len(moved)
        for n, (part, old_uri) in moved.items():
            if is_stored[n]:  # it has moved onto a name that has a row. Its work follows by way of `departed/`.
                self._edits[part][old_uri] = None
            else:
                replaced[n] = part, old_uri

        parts = np.full(len(rows), ABSENT)
        replacements = to_rows(rows.take(list(replaced))) if replaced else []
        for (n, (part, uri)), row in zip(replaced.items(), replacements, strict=True):
            kept = {"added"} if row["source"] else {"added", "source", "path"}
            if has_same_bytes[n] and not self._catalog.rows["needs_vector"][found[n]]:  # it only lacked regions
                kept |= {"embedding", "encoder"}
            self.edit(part, uri, {name: value for name, value in row.items() if name not in kept})
            parts[n] = part
        is_new = parts == ABSENT
        parts[is_new] = self._writer.append(rows.filter(is_new) if replaced else rows)
        return parts

    def _has_same_bytes(self, found: Indices, rows: pa.Table) -> NDArray[np.bool_]:
        """Whether each row has the bytes of the catalog's row that was `found` for its uri."""
        asked, twins = self.contents.stored_rows(rows["content_hash"].to_pylist())
        return np.isin(np.arange(len(found)), asked[twins == found[asked]])
