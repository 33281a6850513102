"""Gives the work in `departed/` to the rows that restore_rules.py chooses, as one change.

The records of all files in `departed/` are stacked into one table, and a record is known by its row number there.
A candidate is likewise known by its row number in the table of `places`.
"""

import hashlib
from collections.abc import Callable
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.store.change import KEYS, About
from embedstore.formats.store.commit import Proposal, commit
from embedstore.formats.store.departed import DEPARTURE_TYPE, LONG_AGO, Status, has_work
from embedstore.formats.store.history import KEPT_FOR
from embedstore.formats.store.labels import LABEL, Cells, is_set_by_user, rank
from embedstore.formats.store.metadata import DEPARTURE, work_columns
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.restore_rules import UNPLACED, Candidate, Departure, Inheritance, RestoreRules
from embedstore.formats.store.value_types import exact_type, stacked
from embedstore.formats.store.writer import Writer
from embedstore.storage.locations import storage_for
from embedstore.vectors import Indices, with_columns


def restore_work(writer: Writer, fold: Callable[[Writer], object], *, ends_run: bool = False) -> list[str]:
    """Moves departed work to its rows. Returns the uris whose new bytes have just kept a label of the user's.

    `fold` is `folding.fold`, whose module imports this one. `ends_run` says that every source has been gone through,
    so no more renamed images are to be expected.
    """
    fold(writer)
    store = writer.store
    if writer.state.reunited == _listing_digest(store):
        return []  # no file has changed since the last time

    lent_uris = []
    if store.departed:
        tables = {file: writer.read_departed(file) for file in store.departed}
        records = stacked(list(tables.values()))
        departures = _group_departures(records)
        candidates, places = _find_candidates(store, records)
        inheritance = RestoreRules(departures, candidates, writer.state.last_run_time).apply()
        if inheritance.gains or inheritance.losses:
            about = About("encode-images", "work follows its picture", is_listed=False)
            commit(store, about, lambda snapshot: WorkTransfer(snapshot, records, places, inheritance).proposal())
            fold(writer)
        lent_uris = _newly_lent_uris(records, departures, writer.state.last_run_time)
        # The records are updated only now that the rows have their work, so a crash loses nothing.
        record_counts = {file: len(table) for file, table in tables.items()}
        _update_records(writer, record_counts, departures, ends_run=ends_run)

    if ends_run:
        writer.state.reunited = _listing_digest(writer.store)
        writer.state.last_run = datetime.now(UTC).isoformat()
        writer.save_state()
    return lent_uris


def _listing_digest(store: Snapshot) -> str:
    """Returns a digest that changes whenever a part or a file of `departed/` does."""
    departed = storage_for(store.root).files_in(f"{store.root}/departed")
    return hashlib.sha256(repr([store.files, departed]).encode()).hexdigest()


def _group_departures(records: pa.Table) -> list[Departure]:
    """Returns one departure for each uri and content hash, with the details of its latest record."""
    departures: dict[tuple[str, str], Departure] = {}
    for number, record in enumerate(records.select([*KEYS, DEPARTURE]).to_pylist()):
        details = record[DEPARTURE]
        departure = Departure(
            uri=record["uri"],
            content_hash=record["content_hash"],
            time=details["time"],
            since=details["since"],
            successor=details["successor"],
            status=Status(details["status"]),
            records=[number],
        )
        key = departure.uri, departure.content_hash
        previous = departures.get(key)
        if previous:
            departure.since = min(departure.since, previous.since)
            if previous.status in UNPLACED:  # as when a run was killed, and went on
                departure.records += previous.records
        if not previous or previous.time <= departure.time:
            departures[key] = departure
    return list(departures.values())


def _find_candidates(store: Snapshot, records: pa.Table) -> tuple[list[Candidate], pa.Table]:
    """Returns the rows that may get or lose departed work, and the table of their places."""
    if not len(records):
        return [], records
    places = _find_places(store, records)

    # A row that got other bytes keeps its time in `added`. The record of its old bytes says when the new ones came.
    uris = records["uri"].to_pylist()
    successors = pc.struct_field(records[DEPARTURE], "successor").to_pylist()
    times = pc.struct_field(records[DEPARTURE], "time").to_pylist()
    replaced_at = {(uri, successor): time for uri, successor, time in zip(uris, successors, times, strict=True)}

    candidates: list[Candidate] = []
    for part in places["part"].unique().to_pylist():
        rows = store.read_work(store.parts[part], [LABEL, "added", *store.user_columns])
        candidate_uris = places.filter(pc.field("part") == part)["uri"]
        rows = rows.take(pc.index_in(candidate_uris, rows["uri"].combine_chunks()))
        for row, row_has_work in zip(rows.select([*KEYS, "added"]).to_pylist(), has_work(rows), strict=True):
            key = row["uri"], row["content_hash"]
            arrived = max(row["added"] or LONG_AGO, replaced_at.get(key, LONG_AGO))
            candidates.append(Candidate(len(candidates), *key, arrived, bool(row_has_work)))
    return candidates, places


def _find_places(store: Snapshot, records: pa.Table) -> pa.Table:
    """Returns the keys and the `part` number of each candidate, ordered by part.

    A candidate has a departed row's bytes, the bytes that replaced those, or the bytes that are now at its uri.
    """
    tables = []
    for number, part in enumerate(store.parts):
        rows = store.read(part, KEYS)
        tables.append(with_columns(rows, part=pa.repeat(number, len(rows))).replace_schema_metadata())
    keys = pa.concat_tables(tables)

    successors = pc.struct_field(records[DEPARTURE], "successor").drop_null()
    is_at_departed_uri = pc.is_in(keys["uri"], records["uri"].combine_chunks())
    occupants = keys["content_hash"].filter(is_at_departed_uri)
    content_hashes = pa.chunked_array([*records["content_hash"].chunks, *successors.chunks, *occupants.chunks])
    return keys.filter(pc.is_in(keys["content_hash"], content_hashes.unique()))


class WorkTransfer:
    """Turns the gains and losses that the rules have decided into a proposal for the cells."""

    def __init__(self, store: Snapshot, records: pa.Table, places: pa.Table, inheritance: Inheritance) -> None:
        gainers, donors = _number_pairs(inheritance.gains)
        losers, lenders = _number_pairs(inheritance.losses)
        statuses = pc.struct_field(records[DEPARTURE], "status")
        self._is_overdue = np.asarray(pc.equal(statuses, Status.OVERDUE.value), bool)  # [records]

        # The columns in which some work moves: their types afterwards, and every record's cell.
        self._types: dict[str, pa.DataType] = {}
        self._record_cells: dict[str, Cells] = {}
        moving_records = np.append(donors, lenders)
        for name in work_columns(records.column_names):
            cells = Cells.of(records, name)
            if cells.is_set[moving_records].any():
                self._types[name] = _type_holding(store, name, cells)
                self._record_cells[name] = cells.as_type(self._types[name])

        # For each candidate, the record that it loses, and for each column the best record that it gains. -1 is none.
        # The extra element at the end answers for the number -1, which stands for a row that is no candidate.
        self._lender_of = np.full(len(places) + 1, -1)
        self._lender_of[losers] = lenders
        self._donor_of = {}
        for name, cells in self._record_cells.items():
            # The highest origin is best, then an overdue record, then a later one. The last assignment wins.
            best_last = np.lexsort((donors, self._is_overdue[donors], rank(cells.origins[donors])))
            self._donor_of[name] = np.full(len(places) + 1, -1)
            self._donor_of[name][gainers[best_last]] = donors[best_last]

        self._candidate_uris = places["uri"]
        self._candidate_parts = places["part"].to_numpy()
        self._part_numbers = {file: number for number, file in enumerate(store.parts)}
        changed_parts = np.unique(self._candidate_parts[np.append(gainers, losers)])
        self._files = [store.parts[number] for number in changed_parts]

    def proposal(self) -> Proposal:
        return Proposal(self._types, self._decide, self._files)

    def _decide(self, file: str, rows: pa.Table) -> dict[str, Cells]:
        """Returns a file's columns once its rows have given back their loans and received their gains."""
        candidates = self._candidate_numbers(file, rows)
        wanted = {}
        for name, record_cells in self._record_cells.items():
            present = Cells.of(rows, name).as_type(self._types[name])
            borrowed = record_cells.take(self._lender_of[candidates])
            present = present.without(present.equals(borrowed))  # a cell that has changed since the loan stays

            donors = self._donor_of[name][candidates]
            offer = record_cells.take(donors)
            wins_ties = (donors >= 0) & self._is_overdue[donors]
            wins = (rank(offer.origins) > rank(present.origins)) | (wins_ties & (offer.origins == present.origins))
            wanted[name] = present.where(offer.is_set & wins, offer)
        return wanted

    def _candidate_numbers(self, file: str, rows: pa.Table) -> Indices:
        """Returns each row's number among the candidates, or -1."""
        part = self._part_numbers.get(file, -1)  # a file of departed rows has no candidates
        start, end = self._candidate_parts.searchsorted([part, part + 1])
        uris = self._candidate_uris[start:end].combine_chunks()
        offsets = pc.index_in(rows["uri"], uris).fill_null(-1).to_numpy()
        return np.where(offsets < 0, -1, start + offsets)


def _number_pairs(transfers: list[tuple[Candidate, Departure]]) -> tuple[Indices, Indices]:
    """Returns candidate numbers and record numbers side by side, with one pair for each record of each departure."""
    pairs = [(row.number, record) for row, departure in transfers for record in departure.records]
    candidates, records = np.array(pairs, np.int64).reshape(-1, 2).T
    return candidates, records


def _type_holding(store: Snapshot, column: str, cells: Cells) -> pa.DataType:
    """Returns the type that holds both the store's values of a column and these cells."""
    if store.type_of(column) == cells.values.type:
        return cells.values.type
    stored_values = [store.read_work(part, [column])[column] for part in store.parts]
    return exact_type([cells.values, *stored_values])


def _newly_lent_uris(records: pa.Table, departures: list[Departure], last_run: datetime) -> list[str]:
    """Returns the uris where, since the last whole run, other bytes have borrowed a label of the user's."""
    has_users_label = is_set_by_user(Cells.of(records, LABEL).origins)
    uris = []
    for departure in departures:
        is_new_loan = departure.status is Status.LENT and departure.time >= last_run and not departure.is_back
        if is_new_loan and has_users_label[departure.records].any():
            uris.append(departure.uri)
    return uris


def _update_records(
    writer: Writer, record_counts: dict[str, int], departures: list[Departure], *, ends_run: bool
) -> None:
    """Saves each record's status, and deletes those that are of no more use. Work that no row has is never deleted.

    `record_counts` are the records that each file had when the `departures` were read. Folding may have added more.
    """
    departure_of = {number: departure for departure in departures for number in departure.records}
    expiry = datetime.now(UTC) - KEPT_FOR
    first_number = 0
    for file, count in record_counts.items():
        records = writer.read_departed(file)
        details = records[DEPARTURE].to_pylist()
        stays = has_work(records) if ends_run else np.ones(len(records), bool)
        for row in range(count):
            departure = departure_of.get(first_number + row)
            if departure is None:  # another record of the same picture has superseded it
                stays[row] = False
                continue
            is_expired = departure.status not in UNPLACED and departure.time <= expiry
            if departure.is_back or is_expired:
                stays[row] = False
            is_still_overdue = departure.status is Status.OVERDUE and departure.successor is None
            if not is_still_overdue:
                details[row] |= {"status": departure.status.value, "successor": departure.successor}
        updated = with_columns(records, **{DEPARTURE: pa.array(details, DEPARTURE_TYPE)}).filter(stays)
        if not updated.equals(records):
            writer.write_departed(file, updated)
        first_number += count
