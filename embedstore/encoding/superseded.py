"""Replaces the old rows of a file that has been cut anew, or that is now stored whole, after a whole run.

What the user had set for the file passes to its new rows first. So a crash between the two steps loses nothing.
"""

from collections.abc import Collection
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.encoding.annotations import COMMAND
from embedstore.encoding.catalog import Catalog
from embedstore.formats.store.change import About
from embedstore.formats.store.commit import Proposal, commit
from embedstore.formats.store.folding import fold
from embedstore.formats.store.fragments import FILE_URI, are_fragments, derived_column
from embedstore.formats.store.labels import LABEL, Cells, Origin, after_offer, is_set_by_user, outranks, rank
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.writer import Writer

FILE_ORIGINS = [Origin.MANIFEST, Origin.FOLDERS, Origin.INHERITED]  # a fragment's value of such an origin is its file's


def replace_superseded(writer: Writer, catalog: Catalog, cut_files: Collection[str], *, has_new_rows: bool) -> None:
    """Removes the whole rows of `cut_files`, and the fragments that a listed file no longer has."""
    fragment_rows = catalog.fragments.rows
    suspects = np.append(fragment_rows[~catalog.listed[fragment_rows]], catalog.find(list(cut_files)))
    store = writer.store
    whole_uris = pa.array(cut_files, pa.string())
    superseded = {}
    for part in np.unique(catalog.rows["part"][suspects]).tolist():
        rows = store.read(store.parts[part], ["uri", "version"])
        is_file_listed = catalog.was_listed(derived_column(rows, FILE_URI).to_pylist())
        is_stale = is_file_listed & ~catalog.was_listed(rows["uri"].to_pylist())
        is_superseded = is_stale | np.asarray(pc.is_in(rows["uri"], whole_uris))
        superseded[part] = rows["uri"].filter(is_superseded).to_pylist()

    if any(superseded.values()) or (has_new_rows and len(fragment_rows)):
        fold(writer)
        about = About(COMMAND, "work follows its file", is_listed=False)
        commit(writer.store, about, lambda snapshot: HandingDown(snapshot, writer.state.last_run_time).proposal())
        fold(writer)
    for part, uris in superseded.items():
        writer.remove(part, uris)


class HandingDown:
    """Offers a file's label and columns, as its older rows have them, to the rows that it has got since a time."""

    def __init__(self, store: Snapshot, since: datetime) -> None:
        tables = (_rows_with_files(store, part, since) for part in store.parts)
        rows = pa.concat_tables(tables)
        new_rows = rows.filter(pc.field("is_new"))
        old_rows = rows.filter(~pc.field("is_new"))
        donors = old_rows.filter(pc.field(FILE_URI).isin(new_rows[FILE_URI].unique()))
        self._heirs = new_rows.filter(pc.field(FILE_URI).isin(donors[FILE_URI].unique())).combine_chunks()
        self._offers: dict[str, Cells] = {}  # by column, a cell for each heir
        if not len(donors):
            return

        # Bytes that the store has seen elsewhere are another file that has taken this name, and bring their own work.
        seen = [old_rows, *(store.read_work(file, []) for file in store.departed)]
        seen_hashes = pa.concat_arrays([table["content_hash"].combine_chunks() for table in seen])
        is_other_file = np.asarray(pc.is_in(self._heirs["content_hash"], seen_hashes))
        is_other_file = is_other_file & np.asarray(self._heirs["is_fragment"])
        is_fragment = np.asarray(donors["is_fragment"])

        for name in [LABEL, *store.user_columns]:
            cells = _cells_of(store, donors, name)
            is_the_files = ~is_fragment | np.isin(cells.origins, FILE_ORIGINS)
            usable = np.flatnonzero(cells.is_set & is_the_files)
            if len(usable):
                best_first = usable[np.argsort(-rank(cells.origins[usable]), kind="stable")]
                matches = pc.index_in(self._heirs[FILE_URI], donors[FILE_URI].take(best_first).combine_chunks())
                padded = np.append(best_first, -1)  # an heir without a donor reads the padding, and gets no offer
                donor = padded[np.asarray(matches.fill_null(-1))]
                offer = cells.take(np.where(is_other_file & is_fragment[donor], -1, donor))
                users_origin = np.where(self._heirs["is_fragment"], Origin.INHERITED, Origin.FILE).astype(np.int8)
                origins = np.where(is_set_by_user(offer.origins), users_origin, offer.origins)
                self._offers[name] = Cells(offer.values, origins)

    def proposal(self) -> Proposal:
        types = {name: offer.values.type for name, offer in self._offers.items()}
        return Proposal(types, self._decide, self._heirs["part"].unique().to_pylist())

    def _decide(self, _file: str, rows: pa.Table) -> dict[str, Cells]:
        heirs = pc.index_in(rows["uri"], self._heirs["uri"].combine_chunks()).fill_null(-1)
        wanted = {}
        for name, offers in self._offers.items():
            present = Cells.of(rows, name)
            offer = offers.take(np.asarray(heirs, np.int64))
            wanted[name] = after_offer(present, offer, ~outranks(present.origins, offer.origins))
        return wanted


def _rows_with_files(store: Snapshot, part: str, since: datetime) -> pa.Table:
    """Returns each row's keys, part and file, and whether it is a fragment and whether it is new."""
    rows = store.read(part, ["uri", "content_hash", "version", "added"])
    columns = {
        "uri": rows["uri"],
        "content_hash": rows["content_hash"],
        "part": pa.DictionaryArray.from_arrays(np.zeros(len(rows), np.int32), [part]),
        FILE_URI: derived_column(rows, FILE_URI),
        "is_fragment": are_fragments(rows["version"]),
        "is_new": pc.greater(rows["added"], since).fill_null(False),
    }
    return pa.table(columns)


def _cells_of(store: Snapshot, rows: pa.Table, column: str) -> Cells:
    """Reads a column for some rows of `_rows_with_files`, which are in the order of the parts."""
    values = []
    origins = []
    for part in rows["part"].unique().to_pylist():
        stored = store.read_work(part, [column])
        uris = rows["uri"].filter(pc.equal(rows["part"], part))
        cells = Cells.of(stored.take(pc.index_in(uris, stored["uri"].combine_chunks())), column)
        values.append(cells.values)
        origins.append(cells.origins)
    return Cells(pa.concat_arrays(values), np.concatenate(origins))
