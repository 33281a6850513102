"""Takes a change back, by a new change that restores each cell that nobody has changed since."""

from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.change import KEYS, About, Change, Edit, joined_keys, match_entries, unmatched_entries
from embedstore.formats.store.commit import Proposal, commit
from embedstore.formats.store.departed import Status
from embedstore.formats.store.files import sheet_of
from embedstore.formats.store.history import kept_changes
from embedstore.formats.store.identity import are_stand_ins, likeness
from embedstore.formats.store.labels import Cells, Mask
from embedstore.formats.store.metadata import DEPARTURE
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.restore_rules import MAX_COMPARED
from embedstore.formats.store.value_types import exact_type
from embedstore.vectors import Indices


def undone_by(changes: list[Change]) -> dict[int, int]:
    """Maps the number of each undone change to that of its undo. An undo that was itself undone does not count."""
    undo_of: dict[int, int] = {}
    for change in reversed(changes):
        if change.about.undoes is not None and change.number not in undo_of:
            undo_of.setdefault(change.about.undoes, change.number)
    return undo_of


def change_to_undo(root: str, number: int | None) -> Change:
    """Returns the change with this number. Without one, returns the latest that is neither an undo nor undone."""
    changes = [change for change in kept_changes(root) if change.about.is_listed]
    undo_of = undone_by(changes)
    if number in undo_of:
        raise EmbedstoreError(f"Change {number} has been undone already, by change {undo_of[number]}.")

    if number is None:
        choices = [change for change in changes if change.about.undoes is None and change.number not in undo_of]
    else:
        choices = [change for change in changes if change.number == number]
    if not choices:
        problem = "no change to undo" if number is None else f"no change {number}"
        raise EmbedstoreError(f"{root} has {problem}. `embedstore history` lists its changes.")
    return choices[-1]


def commit_undo(store: Snapshot, change: Change) -> tuple[int, int]:
    """Commits the undo. Returns the number of images that it changed, and of values that had changed again since."""
    counts: Counter[str] = Counter()

    def propose(snapshot: Snapshot) -> Proposal:
        counts.clear()  # only the last attempt counts
        return Reversal(snapshot, change, counts).proposal()

    images = commit(store, About("undo", change.about.detail, undoes=change.number), propose)
    return images, counts["changed since"]


class Reversal:
    """Works out the undo of a change on one snapshot. It adds the cells that it leaves alone to `counts`."""

    def __init__(self, store: Snapshot, change: Change, counts: Counter[str]) -> None:
        self._store = store
        self._change = change
        self._counts = counts
        self._moved = MovedEntries(store, change)
        all_files = [*store.parts, *store.departed]
        if self._moved.exist:
            self._files = all_files  # a row that has moved may be anywhere
        else:
            self._files = [file for file in all_files if sheet_of(file) in change.sheets]
        self._types = self._types_afterwards(all_files)

    def proposal(self) -> Proposal:
        return Proposal(self._types, self._decide, self._files)

    def _decide(self, file: str, rows: pa.Table) -> dict[str, Cells]:
        """Returns a file's columns as they should be after the undo."""
        entries, positions = self._entries_for(file, rows)
        wanted = {}
        for name, kind in self._types.items():
            present = Cells.of(rows, name)
            before, is_touched, is_restored = _compare(present, Edit.of(entries, name), positions)
            if file not in self._store.departed:
                self._counts["changed since"] += int((is_touched & ~is_restored).sum())
            # Each side is emptied where it is not used, since those values may not fit the type.
            restored = before.without(~is_restored).as_type(kind)
            kept = present.without(is_restored).as_type(kind)
            wanted[name] = kept.where(is_restored, restored)
        return wanted

    def _types_afterwards(self, files: list[str]) -> dict[str, pa.DataType]:
        """Returns the type that each column had before the change, unless later values stay in it and need another."""
        types = {name: self._store.type_of(name) for name in self._change.types}
        retyped = [name for name in types if self._change.types[name].before != types[name]]
        if not retyped:
            return types

        values, restored_columns = self._values_afterwards(files, retyped)
        for name in retyped:
            in_change = self._change.types[name]
            if values[name]:
                types[name] = exact_type(values[name])
            elif in_change.differ and (name in restored_columns or in_change.after == types[name]):
                types[name] = in_change.before
        return types

    def _values_afterwards(self, files: list[str], columns: list[str]) -> tuple[dict[str, list[pa.Array]], set[str]]:
        """Returns the values that each column would hold after the undo, and the columns where it restores a cell."""
        values: dict[str, list[pa.Array]] = {name: [] for name in columns}
        restored_columns = set()
        for file in files:
            rows = self._store.read_work(file, columns)
            entries, positions = self._entries_for(file, rows, columns)
            for name in columns:
                present = Cells.of(rows, name)
                before, _, is_restored = _compare(present, Edit.of(entries, name), positions)
                if is_restored.any():
                    restored_columns.add(name)
                kept = present.without(is_restored)
                restored = before.without(~is_restored)
                values[name] += [cells.values for cells in (kept, restored) if cells.is_set.any()]
        return values, restored_columns

    def _entries_for(self, file: str, rows: pa.Table, columns: list[str] | None = None) -> tuple[pa.Table, Indices]:
        """Returns the change's entries that may be for this file, and for each row the position of its entry, or -1."""
        entries = self._change.entries(sheet_of(file), columns)
        positions = match_entries(rows, entries)
        if not self._moved.exist:
            return entries, positions
        moved_positions = self._moved.positions_for(rows)
        has_moved_here = (positions < 0) & (moved_positions >= 0)
        positions = np.where(has_moved_here, len(entries) + moved_positions, positions)
        moved_entries = self._moved.entries.select(entries.column_names)
        return pa.concat_tables([entries, moved_entries]), positions


class MovedEntries:
    """The entries of a change whose rows have since moved, left, returned or been edited."""

    def __init__(self, store: Snapshot, change: Change) -> None:
        self.entries = _entries_without_row(store, change)
        self.exist = len(self.entries) > 0
        self._uris = self.entries["uri"].to_pylist()
        self._by_content: dict[str, list[int]] = defaultdict(list)  # content hash -> positions in `entries`
        for position, content_hash in enumerate(self.entries["content_hash"].to_pylist()):
            self._by_content[content_hash].append(position)
        if self.exist:
            self._follow_edits(store)

    def positions_for(self, rows: pa.Table) -> Indices:
        """Returns for each row the position of its entry, or -1.

        That is the entry with its uri and bytes, or else the entry of its picture whose uri is most alike. An entry
        from before an imported image was read goes by its uri alone.
        """
        exact_matches = pc.index_in(joined_keys(rows), joined_keys(self.entries))
        unread_uris = pc.if_else(are_stand_ins(self.entries["content_hash"]), self.entries["uri"], None)
        matches = pc.coalesce(exact_matches, pc.index_in(rows["uri"], unread_uris.combine_chunks()))
        positions = np.asarray(matches.fill_null(-1), np.int64).copy()
        is_known_picture = pc.is_in(rows["content_hash"], pa.array(list(self._by_content), pa.string()))
        renamed = np.flatnonzero(np.asarray(is_known_picture, bool) & (positions < 0))
        for number, row in zip(renamed, rows.select(KEYS).take(renamed).to_pylist(), strict=True):
            choices = self._by_content[row["content_hash"]][:MAX_COMPARED]
            likenesses = [likeness(self._uris[position], row["uri"]) for position in choices]
            positions[number] = choices[int(np.argmax(likenesses))]
        return positions

    def _follow_edits(self, store: Snapshot) -> None:
        """Counts the new bytes that have a picture's work on loan as that picture."""
        records = [row for file in store.departed for row in store.read_work(file, []).to_pylist()]
        records.sort(key=lambda record: record[DEPARTURE]["time"])  # so that an edit of an edit is followed too
        for record in records:
            positions = self._by_content.get(record["content_hash"])
            departure = record[DEPARTURE]
            if positions and departure["status"] == Status.LENT:
                self._by_content[departure["successor"]] += positions


def _entries_without_row(store: Snapshot, change: Change) -> pa.Table:
    """Returns the entries of a change whose row is no longer in the same part.

    The entries for files of `departed/` are all included, since a departed row's work may live on in the store.
    """
    parts = {sheet_of(part): part for part in store.parts}
    tables = [change.entries("")]  # no sheet has that name, so this is an empty table with the right columns
    for sheet in change.sheets:
        keys = change.entries(sheet, [])
        if sheet in parts:
            positions = match_entries(store.read_work(parts[sheet], []), keys)
            is_gone = unmatched_entries(positions, len(keys))
        else:
            is_gone = np.ones(len(keys), bool)
        if is_gone.any():
            tables.append(change.entries(sheet).filter(is_gone))
    return pa.concat_tables(table.replace_schema_metadata() for table in tables).combine_chunks()


def _compare(present: Cells, edit: Edit, positions: Indices) -> tuple[Cells, Mask, Mask]:
    """Returns each row's cell before the change, whether the change set it, and whether it is still as it was set."""
    is_touched = edit.touches(positions)
    after = edit.after.take(positions)
    kind = exact_type([present.values, after.values])
    is_unchanged = present.as_type(kind).equals(after.as_type(kind))
    return edit.before.take(positions), is_touched, is_touched & is_unchanged
