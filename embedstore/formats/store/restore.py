"""Giving the work in `departed/` to the rows that `heirs` finds for it, as one change."""

import hashlib
from collections.abc import Callable
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.store.change import KEYS, About
from embedstore.formats.store.commit import Proposal, commit
from embedstore.formats.store.departed import DEPARTURE_TYPE, Status, has_work
from embedstore.formats.store.history import KEPT_FOR
from embedstore.formats.store.labels import LABEL, Cells, is_users
from embedstore.formats.store.metadata import DEPARTURE, work_columns
from embedstore.formats.store.reader import Store
from embedstore.formats.store.restore_rules import Candidate, Departure, Inheritance, RestoreRules
from embedstore.formats.store.value_types import exact_type, stacked
from embedstore.formats.store.writer import Writer
from embedstore.storage.locations import storage_for
from embedstore.vectors import Indices, with_columns

LONG_AGO = datetime.fromtimestamp(0, UTC)


def restore_work(writer: Writer, fold: Callable[[Writer], object], *, ends_run: bool = False) -> list[str]:
    """Moves departed work to its rows. Gives the uris whose new bytes have just kept a label of the user's.

    `ends_run` says that every source has been gone through, so no more renamed images are to be expected.
    """
    fold(writer)
    store = writer.store
    lent: list[str] = []
    if writer.state.reunited == _listing_digest(store):
        return lent
    if store.departed:
        tables = {file: writer.read_departed(file) for file in store.departed}
        records = stacked(list(tables.values()))
        departures = _departures(records)
        candidates, places = _candidates(store, records)
        inheritance = RestoreRules(departures, candidates, writer.state.last_run_time).find()
        if inheritance.gains or inheritance.losses:
            about = About("encode-images", "work follows its picture", is_listed=False)
            commit(store, about, lambda snapshot: _proposal(snapshot, records, places, inheritance))
            fold(writer)
        lent = _newly_lent(writer, records, departures)
        _update_records(writer, {file: len(table) for file, table in tables.items()}, departures, ends_run=ends_run)
    if ends_run:
        writer.state.reunited = _listing_digest(writer.store)
        writer.state.last_run = datetime.now(UTC).isoformat()
        writer.save_state()
    return lent


def _listing_digest(store: Store) -> str:
    departed = storage_for(store.root).files_in(f"{store.root}/departed")
    return hashlib.sha256(repr([store.files, departed]).encode()).hexdigest()


def _departures(records: pa.Table) -> list[Departure]:
    found: dict[tuple[str, str], Departure] = {}
    for number, record in enumerate(records.select([*KEYS, DEPARTURE]).to_pylist()):
        key, facts = (record["uri"], record["content_hash"]), record[DEPARTURE]
        departure = Departure(
            *key, facts["time"], facts["since"], facts["successor"], Status(facts["status"]), [number]
        )
        if earlier := found.get(key):
            departure.since = min(departure.since, earlier.since)
            if earlier.status in (Status.WAITING, Status.OVERDUE):  # as when a run was killed, and went on
                departure.records += earlier.records
        if not earlier or earlier.time <= departure.time:
            found[key] = departure
    return list(found.values())


def _candidates(store: Store, records: pa.Table) -> tuple[list[Candidate], pa.Table]:
    """The rows with a departed row's uri or bytes, or the bytes that have replaced one. Then their part and uri."""
    if not len(records):
        return [], records
    uris = records["uri"].combine_chunks()
    successors = pc.struct_field(records[DEPARTURE], "successor")
    contents = pa.chunked_array([*records["content_hash"].chunks, *successors.drop_null().chunks]).unique()
    times = pc.struct_field(records[DEPARTURE], "time").to_pylist()
    replaced = dict(zip(zip(uris.to_pylist(), successors.to_pylist(), strict=True), times, strict=True))

    keys = pa.concat_tables(
        with_columns(rows, part=pa.repeat(n, len(rows))).replace_schema_metadata()
        for n, rows in enumerate(store.read(part, KEYS) for part in store.parts)
    )
    is_at_uri = pc.is_in(keys["uri"], uris)
    contents = pa.chunked_array([contents, *keys["content_hash"].filter(is_at_uri).chunks]).unique()
    places = keys.filter(pc.is_in(keys["content_hash"], contents))

    candidates: list[Candidate] = []
    for part in places["part"].unique().to_pylist():
        rows = store.read_work(store.parts[part], [LABEL, "added", *store.users_columns])
        rows = rows.take(pc.index_in(places.filter(pc.field("part") == part)["uri"], rows["uri"].combine_chunks()))
        for row, is_worked_on in zip(rows.select([*KEYS, "added"]).to_pylist(), has_work(rows), strict=True):
            key = row["uri"], row["content_hash"]
            arrived = max(row["added"] or LONG_AGO, replaced.get(key, LONG_AGO))
            candidates.append(Candidate(len(candidates), *key, arrived, bool(is_worked_on)))
    return candidates, places


def _proposal(store: Store, records: pa.Table, places: pa.Table, inheritance: Inheritance) -> Proposal:
    gainers, donors = _pairs(inheritance.gains)
    losers, lenders = _pairs(inheritance.losses)
    is_overdue = np.asarray(pc.equal(pc.struct_field(records[DEPARTURE], "status"), Status.OVERDUE.value), bool)
    departed = {name: Cells.of(records, name) for name in work_columns(records.column_names)}
    departed = {name: cells for name, cells in departed.items() if cells.is_set[np.append(donors, lenders)].any()}
    types = {name: _type_with(store, name, cells) for name, cells in departed.items()}
    departed = {name: cells.as_type(types[name]) for name, cells in departed.items()}

    # For each candidate, the record that it loses, and for each column the best record that it gains. -1 is none.
    lender_of = np.full(len(places) + 1, -1)
    lender_of[losers] = lenders
    donor_of = {}
    for name, cells in departed.items():
        best_last = np.lexsort((donors, is_overdue[donors], cells.origins[donors]))
        donor_of[name] = np.full(len(places) + 1, -1)
        donor_of[name][gainers[best_last]] = donors[best_last]
    parts = places["part"].to_numpy()
    numbers = {file: n for n, file in enumerate(store.parts)}

    def decide(file: str, rows: pa.Table) -> dict[str, Cells]:
        start, end = parts.searchsorted([numbers.get(file, -1), numbers.get(file, -1) + 1])
        found = pc.index_in(rows["uri"], places["uri"][start:end].combine_chunks()).fill_null(-1).to_numpy()
        candidates = np.where(found < 0, -1, start + found)
        wanted = {}
        for name, cells in departed.items():
            present = Cells.of(rows, name).as_type(types[name])
            present = present.without(present.equals(cells.take(lender_of[candidates])))
            donor = donor_of[name][candidates]
            offer = cells.take(donor)
            wins_ties = (donor >= 0) & is_overdue[donor]
            wanted[name] = present.where(offer.is_set & (offer.origins + wins_ties > present.origins), offer)
        return wanted

    return Proposal(types, decide, [store.parts[n] for n in np.unique(parts[np.append(gainers, losers)])])


def _pairs(heirs: list[tuple[Candidate, Departure]]) -> tuple[Indices, Indices]:
    """The numbers of the candidates, and beside each that of a record."""
    pairs = [(row.number, record) for row, departure in heirs for record in departure.records]
    candidates, records = np.array(pairs, np.int64).reshape(-1, 2).T
    return candidates, records


def _type_with(store: Store, column: str, cells: Cells) -> pa.DataType:
    """The type that holds both the store's values of a column and these."""
    if store.type_of(column) == cells.values.type:
        return cells.values.type
    return exact_type([cells.values, *(store.read_work(part, [column])[column] for part in store.parts)])


def _newly_lent(writer: Writer, records: pa.Table, departures: list[Departure]) -> list[str]:
    by_user = is_users(Cells.of(records, LABEL).origins)
    recent = (each for each in departures if each.time >= writer.state.last_run_time and not each.is_back)
    return [each.uri for each in recent if each.status is Status.LENT and by_user[each.records].any()]


def _update_records(writer: Writer, counts: dict[str, int], departures: list[Departure], *, ends_run: bool) -> None:
    """Saves each record's status, and deletes those that are of no more use. Work that no row has is never deleted.

    `counts` are the records that each file had when the `departures` were read. Folding may have added more.
    """
    outcomes = {number: departure for departure in departures for number in departure.records}
    oldest = datetime.now(UTC) - KEPT_FOR
    first = 0
    for file, count in counts.items():
        records = writer.read_departed(file)
        facts = records[DEPARTURE].to_pylist()
        stays = has_work(records) if ends_run else np.ones(len(records), bool)
        for number in range(count):
            departure = outcomes.get(first + number)
            if not departure or departure.is_back:
                stays[number] = False
            elif departure.status in (Status.LENT, Status.GIVEN):
                stays[number] &= departure.time > oldest
            if departure and (departure.status, departure.successor) != (Status.OVERDUE, None):
                facts[number] |= {"status": departure.status.value, "successor": departure.successor}
        updated = with_columns(records, **{DEPARTURE: pa.array(facts, DEPARTURE_TYPE)}).filter(stays)
        if not updated.equals(records):
            writer.write_departed(file, updated)
        first += count
