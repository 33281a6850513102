"""Carries the user's work from one store to another, which may be of another model and have its images elsewhere.

A row of the old store is a *donor*. Work belongs to the picture, so a donor is found by its bytes. Of several with the
same bytes, a row gets the one whose uri is most like its own, so that copies keep the labels that tell them apart.
"""

import logging
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.store.change import KEYS, About, joined_keys
from embedstore.formats.store.commit import Proposal, commit
from embedstore.formats.store.departed import has_work
from embedstore.formats.store.identity import are_stand_ins, likeness
from embedstore.formats.store.labels import LABEL, Cells, Mask, after_offer, origin_column
from embedstore.formats.store.metadata import DEPARTURE, stored_name
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.restore_rules import MAX_COMPARED, UNPLACED
from embedstore.formats.store.value_types import are_equal, exact_type, stacked
from embedstore.vectors import Indices

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Carried:
    """What a carry-over did."""

    images: int  # that have a donor with any work
    columns: list[str]  # as the new store calls them
    missing: list[str]  # the uris of the old store's rows whose work has found no image
    overruled: int  # values that stay, because they outrank the old store's


def carry_over(old: Snapshot, new: Snapshot, about: About, wanted: pa.ChunkedArray | None = None) -> Carried:
    """Offers each row of `new` its donor's cells with their origins, as one change. `wanted` limits it to some uris."""
    donors, stored_count = _read_donors(old)
    donor_has_work = has_work(donors)
    keys_by_part = [new.read(part, KEYS).replace_schema_metadata() for part in new.parts]
    keys = pa.concat_tables(keys_by_part)
    donor_of_row = _match(keys, donors, donor_has_work)

    is_missing = donor_has_work & ~np.asarray(pc.is_in(donors["content_hash"], keys["content_hash"]), bool)
    is_missing[donor_of_row[donor_of_row >= 0]] = False
    is_missing[stored_count:] = False  # those have left the old store too
    if wanted is not None:
        donor_of_row[~np.asarray(pc.is_in(keys["uri"], wanted), bool)] = -1
    part_ends = np.cumsum([len(part_keys) for part_keys in keys_by_part])
    donors_by_part = dict(zip(new.parts, np.split(donor_of_row, part_ends[:-1]), strict=True))

    cells_by_name = {}
    for column in [LABEL, *old.user_columns]:
        cells = Cells.of(donors, column)
        if cells.take(donor_of_row).is_set.any():
            cells_by_name[LABEL if column == LABEL else stored_name(column, new.user_columns)] = cells
    overruled = _offer(new, about, cells_by_name, donors_by_part) if cells_by_name else 0

    images = int(donor_has_work[donor_of_row[donor_of_row >= 0]].sum())
    return Carried(images, list(cells_by_name), donors["uri"].filter(is_missing).to_pylist(), overruled)


def _read_donors(old: Snapshot) -> tuple[pa.Table, int]:
    """Returns the old store's rows and then the departed ones whose work still waits, and how many the first are."""
    columns = [LABEL, *old.user_columns]
    names = [*KEYS, *columns, *map(origin_column, columns)]
    tables = [old.read_work(part, columns).select(names) for part in old.parts]
    stored_count = sum(map(len, tables))
    for file in old.departed:
        records = old.read_work(file, columns)
        is_waiting = pc.is_in(pc.struct_field(records[DEPARTURE], "status"), pa.array(map(str, UNPLACED)))
        tables.append(records.filter(is_waiting).select(names))
    return stacked(tables).combine_chunks(), stored_count


def _match(keys: pa.Table, donors: pa.Table, donor_has_work: Mask) -> Indices:
    """Returns the donor of each row, or -1."""
    by_bytes = pc.index_in(keys["content_hash"], donors["content_hash"].combine_chunks())
    by_uri = pc.index_in(keys["uri"], donors["uri"].combine_chunks())
    # Where either store has not read an image's bytes, its address is all that there is to go by.
    is_unread = pc.or_(are_stand_ins(keys["content_hash"]), are_stand_ins(donors["content_hash"].take(by_uri)))
    matches = pc.coalesce(by_bytes, pc.if_else(is_unread, by_uri, None))
    donor_of_row = np.asarray(matches.fill_null(-1), np.int64).copy()

    counts = donors["content_hash"].value_counts()
    repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    if not len(repeated):
        return donor_of_row
    same_rows = pc.index_in(joined_keys(keys), joined_keys(donors)).fill_null(-1).to_numpy()
    donor_groups = _group_by_content(donors, repeated)
    for content_hash, rows in _group_by_content(keys, repeated).items():
        copies = donor_groups[content_hash]
        for row, uri in rows.items():
            donor_of_row[row] = same_rows[row] if same_rows[row] >= 0 else _most_alike(uri, copies)
        # The work of a copy that the new store lacks goes to one that has none.
        used = set(donor_of_row[list(rows)].tolist())
        bare_rows = {row: uri for row, uri in rows.items() if not donor_has_work[donor_of_row[row]]}
        for donor, uri in copies.items():
            if bare_rows and donor_has_work[donor] and donor not in used:
                row = _most_alike(uri, bare_rows)
                donor_of_row[row] = donor
                del bare_rows[row]
    return donor_of_row


def _group_by_content(rows: pa.Table, content_hashes: pa.Array) -> dict[str, dict[int, str]]:
    """Returns for each of these contents the uris of the rows that have it, by row number."""
    numbers = np.flatnonzero(pc.is_in(rows["content_hash"], content_hashes))
    groups: dict[str, dict[int, str]] = defaultdict(dict)
    for number, row in zip(numbers.tolist(), rows.select(KEYS).take(numbers).to_pylist(), strict=True):
        groups[row["content_hash"]][number] = row["uri"]
    return groups


def _most_alike(uri: str, others: dict[int, str]) -> int:
    return max(islice(others, MAX_COMPARED), key=lambda number: likeness(others[number], uri))


def _offer(store: Snapshot, about: About, cells_by_name: dict[str, Cells], donors_by_part: dict[str, Indices]) -> int:
    """Commits the donors' cells wherever their rank allows it, and returns the number of those that it does not."""
    counts: Counter[str] = Counter()
    typed: dict[str, Cells] = {}

    def decide(file: str, rows: pa.Table) -> dict[str, Cells]:
        donors = donors_by_part.get(file, np.full(len(rows), -1))  # a file of departed rows only changes its types
        wanted = {}
        for name, cells in typed.items():
            offer = cells.take(donors)
            wanted[name] = after_offer(Cells.of(rows, name).as_type(cells.values.type), offer, offer.is_set)
            counts["overruled"] += int((offer.is_set & ~are_equal(wanted[name].values, offer.values)).sum())
        return wanted

    def propose(snapshot: Snapshot) -> Proposal:
        counts.clear()  # only the last attempt counts
        for name, cells in cells_by_name.items():
            typed[name] = cells.as_type(_type_for_both(snapshot, name, cells))
        return Proposal({name: cells.values.type for name, cells in typed.items()}, decide, snapshot.parts)

    commit(store, about, propose)
    return counts["overruled"]


def _type_for_both(store: Snapshot, name: str, cells: Cells) -> pa.DataType:
    """Returns the type that holds both the store's values of a column and these cells."""
    stored_type = store.type_of(name)
    if stored_type in (cells.values.type, pa.null()):
        return cells.values.type
    stored_values = [store.read_work(file, [name])[name] for file in [*store.parts, *store.departed]]
    kind = exact_type([cells.values, *stored_values])
    if kind == pa.string():
        message = "The column %r becomes text, because it is %s here and %s in the other store."
        log.warning(message, name, stored_type, cells.values.type)
    return kind
