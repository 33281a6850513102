"""The rows and edits that a run has not published yet, and how they become changes to parts."""

from collections import Counter, defaultdict
from datetime import UTC, datetime
from functools import cached_property
from itertools import chain, groupby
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
from embedstore.formats.store.extras import EXTRA_COLUMNS
from embedstore.formats.store.folding import fold
from embedstore.formats.store.fragments import Kind, kinds_in, split_row
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.labelling import OFFER, Offers
from embedstore.formats.store.labels import Origin, outranks
from embedstore.formats.store.metadata import ADDED, UPDATED, stored_name
from embedstore.formats.store.rows import CONTENT_COLUMNS, PAGES, Row, strip_column_credentials, to_rows, to_table
from embedstore.formats.store.value_types import columns_of, stacked
from embedstore.formats.store.writer import Writer
from embedstore.sources.cells import with_dates
from embedstore.sources.items import UNVERSIONED, Item
from embedstore.storage.disk import without_change_time
from embedstore.vectors import Indices, with_columns

MAX_EDITS = 65_536  # this many waiting edits call for a checkpoint


class Copy(NamedTuple):
    """An image that was not encoded, since its bytes have a vector or are about to get one."""

    item: Item
    content_hash: str
    job: Job


class PendingWrites:
    """Collects new rows, copies and edits, and writes them to the store at each checkpoint."""

    def __init__(self, writer: Writer, catalog: Catalog, move_detector: MoveDetector) -> None:
        self.counts: Counter[str] = Counter()
        self.column_names: dict[str, str] = {}  # from the containers' headings to the store's
        self._writer = writer
        self._catalog = catalog
        self._move_detector = move_detector
        self._encoded: list[pa.Table] = []
        self._copies: list[Copy] = []
        self._unmatched: list[Copy] = []  # copies whose original has not turned up yet
        self._edits: dict[int, dict[str, Row | None]] = defaultdict(dict)  # by part and uri. None removes the row.
        self._known_pictures: set[str] = set()  # as for `Writer.edit`
        self._new_offers: dict[int, list[Row]] = defaultdict(list)  # by part, since the last checkpoint
        self._offers: dict[int, list[pa.Table]] = defaultdict(list)  # by part, a table for each checkpoint

    @cached_property
    def contents(self) -> KnownContents:
        """The index of content hashes, which is read from the store on first use."""
        return KnownContents(self._catalog, self._writer)

    @property
    def is_full(self) -> bool:
        """Whether a checkpoint is due, because the rows would fill a part or there are many edits."""
        row_count = sum(map(len, self._encoded)) + len(self._copies)
        if row_count and row_count >= self._writer.room:
            return True
        edit_count = sum(map(len, self._edits.values()))
        return edit_count >= MAX_EDITS

    @property
    def offers(self) -> Offers:
        """The labels that folders and manifests give to rows that were stored before. They become one change."""
        return {self._writer.parts[part]: pa.concat_tables(tables) for part, tables in self._offers.items()}

    def edit(self, part: int, uri: str, columns: Row) -> None:
        """Queues new values for a stored row. A label that outranks a container's goes to `offers` instead."""
        origin = columns.get("origin")
        if origin is not None and origin > Origin.CONTAINER:
            offer = {"uri": columns.get("uri", uri), "label": columns.pop("label"), "origin": columns.pop("origin")}
            self._new_offers[part].append(offer)
        if columns:
            self._edits[part][uri] = columns

    def remove(self, uri: str) -> None:
        """Queues the removal of a uri's row, if it has one."""
        row = self._catalog.find([uri])[0]
        if row != ABSENT:
            part = int(self._catalog.rows["part"][row])
            self._edits[part][uri] = None

    def add(self, items: dict[int, Item], content_hashes: list[str], batches: list[Encoded], job: Job) -> None:
        """Queues the images of a finished job. Those that are in none of the batches are copies.

        `items` and `content_hashes` go by the positions that the batches name. Encoded images are taken out of `items`.
        """
        for batch in batches:
            positions = [position for position in batch.positions if position in items]
            if not positions:
                continue
            columns = batch.columns
            if positions != batch.positions:
                columns = columns.filter(np.isin(batch.positions, positions))
            batch_items = [items.pop(position) for position in positions]
            batch_hashes = [content_hashes[position] for position in positions]
            self._encoded.append(self._build_rows(batch_items, batch_hashes, columns))
        self._copies += [Copy(item, content_hashes[position], job) for position, item in items.items()]

    def checkpoint(self) -> None:
        """Publishes all that is ready. The order of the writes does not matter: each leaves a valid store."""
        fold(self._writer)
        if self._encoded or self._copies or self._unmatched:
            self._publish_rows()
        for part, edits in self._edits.items():
            self._writer.edit(part, edits, self._known_pictures)
        for part, offers in self._new_offers.items():
            self._offers[part].append(pa.Table.from_pylist(offers, OFFER))
        self._edits.clear()
        self._known_pictures.clear()
        self._new_offers.clear()

    def take_unmatched(self) -> list[Job]:
        """Returns jobs to encode the supposed copies whose original failed, or was overwritten, after all.

        Call it once no worker is busy, when no original can still turn up.
        """
        jobs = []
        for _, group in groupby(self._unmatched, key=lambda copy: id(copy.job)):
            copies = list(group)
            items = [copy.item for copy in copies]
            job = copies[0].job
            if split_row(items[0].uri, items[0].version)[1]:
                jobs.append(Job(job.items, job.shard_range, force=True, fragments=items))
            else:
                jobs.append(Job(items, job.shard_range, force=True))
        self._unmatched = []
        return jobs

    def _publish_rows(self) -> None:
        """Places the encoded rows, and the copies whose original is known, and counts them."""
        encoded = stacked([self._writer.schema.empty_table(), *self._encoded])
        self._encoded = []
        copies = self._take_matched_copies(encoded)
        self._known_pictures.update(copies["uri"].to_pylist())
        unchanged = self._unchanged_among(copies)
        rows = stacked([encoded, copies])
        self._note_kinds(kinds_in(rows["version"]))
        parts = self._place(rows)

        has_more_pages = pc.match_substring(rows["encoder"], PAGES)
        was_redirected = pc.starts_with(rows["version"], f"{UNVERSIONED} ")
        self.counts["pages"] += has_more_pages.combine_chunks().true_count
        self.counts["redirected"] += was_redirected.combine_chunks().true_count
        self.contents.note_written(encoded["content_hash"].to_pylist(), parts[: len(encoded)])
        self.counts.update(encoded=len(encoded), reused=len(copies) - len(unchanged), unchanged=len(unchanged))
        self.counts["relabelled"] += sum(_is_relabelled(row, stored) for row, stored in unchanged)

    def _note_kinds(self, kinds: set[Kind]) -> None:
        """Records in the store's state any kind of fragment that is new to it, before its first row is written."""
        state = self._writer.state
        if not kinds.issubset(state.fragment_kinds):
            state.fragment_kinds = sorted(kinds.union(state.fragment_kinds))
            self._writer.save_state()

    def _unchanged_among(self, copies: pa.Table) -> list[tuple[Row, Row]]:
        """Returns the copies that were read only to be checked and proved the same, each with its stored row."""
        catalog_rows = self._catalog.find(copies["uri"].to_pylist())
        has_same_bytes = self._has_same_bytes(catalog_rows, copies)
        summaries = self._catalog.rows[catalog_rows[has_same_bytes]]
        columns = ["uri", "version", "label", "origin"]
        candidates = copies.select(columns).filter(has_same_bytes)

        unchanged = []
        for part in np.unique(summaries["part"]).tolist():
            rows = candidates.filter((summaries["part"] == part) & ~summaries["outdated"])
            stored_rows = self._writer.read(part).select(columns)
            stored_rows = stored_rows.take(pc.index_in(rows["uri"], stored_rows["uri"].combine_chunks()))
            for row, stored in zip(rows.to_pylist(), stored_rows.to_pylist(), strict=True):
                if stored["uri"] and _has_same_date(row["version"], stored["version"]):
                    unchanged.append((row, stored))
        return unchanged

    def _build_rows(self, items: list[Item], content_hashes: list[str], from_the_bytes: pa.Table) -> pa.Table:
        """Builds whole rows from what the listing says of each image and what was computed from its bytes."""
        values_by_field = zip(*items, strict=True)
        columns: dict[str, object] = dict(zip(Item._fields, values_by_field, strict=True))
        columns["content_hash"] = content_hashes
        for name in CONTENT_COLUMNS:
            columns[name] = from_the_bytes[name]
        now = pa.scalar(datetime.now(UTC), ADDED.type)
        columns[ADDED.name] = columns[UPDATED.name] = pa.repeat(now, len(items))

        schema = self._writer.schema
        rows = pa.table({name: columns[name] for name in schema.names}, schema)
        records = [item.columns or {} for item in items]
        if not any(records):
            return rows
        return with_columns(rows, **self._container_columns(records))

    def _container_columns(self, records: list[Row]) -> dict[str, pa.Array]:
        """Turns what a container says of each image into columns, under the store's names and less the dropped ones."""
        headings = set(chain.from_iterable(records))
        for heading in headings - self.column_names.keys():
            store = self._catalog.store
            taken_names = [*store.user_columns, *self.column_names.values()]
            self.column_names[heading] = stored_name(heading, taken_names, store.fragment_columns)

        dropped = self._writer.state.dropped
        names = {heading: name for heading, name in self.column_names.items() if name.lower() not in dropped}
        renamed = []
        for record in records:
            renamed.append({names[heading]: value for heading, value in record.items() if heading in names})
        columns = columns_of(renamed)
        return {name: strip_column_credentials(with_dates(column)) for name, column in columns.items()}

    def _take_matched_copies(self, encoded: pa.Table) -> pa.Table:
        """Returns rows for the copies whose original is in `encoded` or in the store. The others go on waiting."""
        copies = self._copies + self._unmatched
        self._copies = []
        wanted = {copy.content_hash for copy in copies}
        is_original = pc.is_in(encoded["content_hash"], pa.array(wanted, pa.string()))
        originals = {row["content_hash"]: row for row in to_rows(encoded.filter(is_original))}
        if wanted:
            originals |= self.contents.originals(wanted - originals.keys())

        self._unmatched = [copy for copy in copies if copy.content_hash not in originals]
        matched = [copy for copy in copies if copy.content_hash in originals]
        if not matched:
            return self._writer.schema.empty_table()
        items = [copy.item for copy in matched]
        content_hashes = [copy.content_hash for copy in matched]
        from_the_bytes = to_table([originals[content_hash] for content_hash in content_hashes], self._writer.schema)
        return self._build_rows(items, content_hashes, from_the_bytes)

    def _place(self, rows: pa.Table) -> Indices:
        """Gives each row a place in the store, and returns its part.

        A row replaces the one with its uri, or else the one that it moved away from, or else it is appended.
        """
        uris = rows["uri"].to_pylist()
        catalog_rows = self._catalog.find(uris)
        has_same_bytes = self._has_same_bytes(catalog_rows, rows)
        replaced: dict[int, tuple[int, str]] = {}  # by position in `rows`: the part and the uri of the old row
        for position in np.flatnonzero(catalog_rows != ABSENT).tolist():
            part = int(self._catalog.rows["part"][catalog_rows[position]])
            replaced[position] = part, uris[position]

        moved = self._move_detector.claim(rows, np.flatnonzero(~has_same_bytes), self.contents)
        self.counts["moved"] += len(moved)
        for position, (part, old_uri) in moved.items():
            if position in replaced:  # it has moved onto a name that has a row. Its work follows by way of `departed/`.
                self._edits[part][old_uri] = None
            else:
                replaced[position] = part, old_uri

        parts = np.full(len(rows), ABSENT)
        if not replaced:
            parts[:] = self._writer.append(rows)
            return parts

        replacements = to_rows(rows.take(list(replaced)))
        needs_vector = self._catalog.rows["needs_vector"]
        for position, row in zip(replaced, replacements, strict=True):
            part, old_uri = replaced[position]
            only_lacked_extras = has_same_bytes[position] and not needs_vector[catalog_rows[position]]
            has_new_bytes = catalog_rows[position] != ABSENT and not has_same_bytes[position]  # a moved row has not
            columns = _columns_to_replace(row, keep_vector=only_lacked_extras, has_new_bytes=has_new_bytes)
            self.edit(part, old_uri, columns)
            parts[position] = part
        is_new = parts == ABSENT
        parts[is_new] = self._writer.append(rows.filter(is_new))
        return parts

    def _has_same_bytes(self, catalog_rows: Indices, rows: pa.Table) -> NDArray[np.bool_]:
        """Returns whether each of `rows` has the same bytes as its catalog row, which may be ABSENT."""
        has_same_bytes = np.zeros(len(rows), bool)
        if (catalog_rows != ABSENT).any():
            positions, rows_with_content = self.contents.stored_rows(rows["content_hash"].to_pylist())
            is_same_row = rows_with_content == catalog_rows[positions]
            has_same_bytes[positions[is_same_row]] = True
        return has_same_bytes


def _has_same_date(version: str, stored_version: str) -> bool:
    """Returns whether two versions differ at most in their change time. A web address has no date that could differ."""
    return version.startswith(UNVERSIONED) or without_change_time(version) == without_change_time(stored_version)


def _is_relabelled(row: Row, stored: Row) -> bool:
    """Returns whether a new row's label replaces another, or the lack of one, in the stored row."""
    if row["label"] in (None, stored["label"]):
        return False
    return bool(outranks(row["origin"], stored["origin"]))


def _columns_to_replace(row: Row, *, keep_vector: bool, has_new_bytes: bool) -> Row:
    """Returns the values of a new row that overwrite those of the stored one."""
    kept = {ADDED.name}
    if not has_new_bytes:
        kept.add(UPDATED.name)
        kept |= {name for name in EXTRA_COLUMNS if row[name] is None}  # which this run did not make
    if not row["source"]:  # the stored row stays with its source
        kept |= {"source", "path"}
    if keep_vector:
        kept |= {"embedding", "encoder"}
    return {name: value for name, value in row.items() if name not in kept}
