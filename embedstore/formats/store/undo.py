"""Taking a change back, by a new change that puts back each cell that nobody has changed since."""

from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.change import KEYS, About, Change, Edit, identities, matching
from embedstore.formats.store.commit import Proposal, commit
from embedstore.formats.store.history import kept_changes
from embedstore.formats.store.identity import likeness
from embedstore.formats.store.labels import Cells, Mask
from embedstore.formats.store.metadata import DEPARTURE
from embedstore.formats.store.reader import Store, sheet_of
from embedstore.formats.store.restore_rules import MOST_COMPARED
from embedstore.formats.store.value_types import exact_type
from embedstore.vectors import Indices


def undone_by(changes: list[Change]) -> dict[int, int]:
    """For each change that is undone now, the number of its undo. An undo that was undone itself does not count."""
    found: dict[int, int] = {}
    for change in reversed(changes):
        if change.about.undoes is not None and change.number not in found:
            found.setdefault(change.about.undoes, change.number)
    return found


def change_to_undo(root: str, number: int | None) -> Change:
    changes = [change for change in kept_changes(root) if change.about.is_listed]
    undone = undone_by(changes)
    if number in undone:
        raise EmbedstoreError(f"Change {number} has been undone already, by change {undone[number]}.")
    for change in reversed(changes):
        is_open = change.about.undoes is None and change.number not in undone
        if change.number == number or (number is None and is_open):
            return change
    found = "no change to undo" if number is None else f"no change {number}"
    raise EmbedstoreError(f"{root} has {found}. `embedstore history` lists its changes.")


def take_back(store: Store, change: Change) -> tuple[int, int]:
    """Commits the undo. Gives the number of images that it changed, and of values that a later change had replaced."""
    counts: Counter[str] = Counter()

    def propose(snapshot: Store) -> Proposal:
        counts.clear()
        return Reversal(snapshot, change, counts).proposal()

    images = commit(store, About("undo", change.about.detail, undoes=change.number), propose)
    return images, counts["changed since"]


class Reversal:
    def __init__(self, store: Store, change: Change, counts: Counter[str]) -> None:
        self._store = store
        self._change = change
        self._counts = counts
        self._wanderers = MovedEntries(store, change)
        everything = [*store.parts, *store.departed]
        self._files = [file for file in everything if self._wanderers.exist or sheet_of(file) in change.sheets]
        self._types = self._types_afterwards(everything)

    def proposal(self) -> Proposal:
        return Proposal(self._types, self._decide, self._files)

    def _decide(self, file: str, rows: pa.Table) -> dict[str, Cells]:
        entries, positions = self._entries_for(file, rows)
        wanted = {}
        for name, kind in self._types.items():
            present = Cells.of(rows, name)
            before, is_touched, is_restored = _compare(present, Edit.of(entries, name), positions)
            if file not in self._store.departed:
                self._counts["changed since"] += int((is_touched & ~is_restored).sum())
            restored = before.without(~is_restored).as_type(kind)
            wanted[name] = present.without(is_restored).as_type(kind).where(is_restored, restored)
        return wanted

    def _types_afterwards(self, files: list[str]) -> dict[str, pa.DataType]:
        """The type that each column had before the change, unless later values stay in it and need another."""
        present_types = {name: self._store.type_of(name) for name in self._change.types}
        retyped = [name for name, types in self._change.types.items() if types.before != present_types[name]]
        pieces: dict[str, list[pa.Array]] = defaultdict(list)  # the values that each column would hold
        restored: set[str] = set()
        for file in files if retyped else ():
            rows = self._store.read_work(file, retyped)
            entries, positions = self._entries_for(file, rows, retyped)
            for name in retyped:
                present = Cells.of(rows, name)
                before, _, is_restored = _compare(present, Edit.of(entries, name), positions)
                if is_restored.any():
                    restored.add(name)
                kept = (present.without(is_restored), before.without(~is_restored))
                pieces[name] += [cells.values for cells in kept if cells.is_set.any()]

        found = dict(present_types)
        for name in retyped:
            types = self._change.types[name]
            if pieces[name]:
                found[name] = exact_type(pieces[name])
            elif types.differ and (name in restored or types.after == present_types[name]):
                found[name] = types.before
        return found

    def _entries_for(self, file: str, rows: pa.Table, columns: list[str] | None = None) -> tuple[pa.Table, Indices]:
        """Some of the change's entries, and for each row the position of its own, or -1."""
        entries = self._change.entries(sheet_of(file), columns)
        positions = matching(rows, entries)
        if not self._wanderers.exist:
            return entries, positions
        others = self._wanderers.positions_for(rows)
        positions = np.where((positions < 0) & (others >= 0), len(entries) + others, positions)
        return pa.concat_tables([entries, self._wanderers.entries.select(entries.column_names)]), positions


class MovedEntries:
    """The entries of a change whose rows have since moved, left, returned or been edited."""

    def __init__(self, store: Store, change: Change) -> None:
        files = {sheet_of(file): file for file in [*store.parts, *store.departed]}
        found = [change.entries("")]
        for sheet in change.sheets:
            keys = change.entries(sheet, [])
            is_gone = np.ones(len(keys) + 1, bool)
            # A departed row's work may live on in a row of the store, so those entries count as gone too.
            if files.get(sheet) in store.parts:
                is_gone[matching(store.read_work(files[sheet], []), keys)] = False
            if is_gone[:-1].any():
                found.append(change.entries(sheet).filter(is_gone[:-1]))
        self.entries = pa.concat_tables(table.replace_schema_metadata() for table in found).combine_chunks()
        self.exist = bool(len(self.entries))
        self._uris = self.entries["uri"].to_pylist()
        self._by_content: dict[str, list[int]] = defaultdict(list)
        for number, content_hash in enumerate(self.entries["content_hash"].to_pylist()):
            self._by_content[content_hash].append(number)
        if self.exist:
            self._follow_edits(store)

    def positions_for(self, rows: pa.Table) -> Indices:
        """For each row, the entry with its uri and bytes, or else the entry of its picture with the most alike name."""
        positions = np.asarray(pc.index_in(identities(rows), identities(self.entries)).fill_null(-1), np.int64).copy()
        is_related = pc.is_in(rows["content_hash"], pa.array(list(self._by_content), pa.string()))
        numbers = np.flatnonzero(np.asarray(is_related, bool) & (positions < 0))
        for number, row in zip(numbers, rows.select(KEYS).take(numbers).to_pylist(), strict=True):
            entries = self._by_content[row["content_hash"]][:MOST_COMPARED]
            likenesses = [likeness(self._uris[entry], row["uri"]) for entry in entries]
            positions[number] = entries[int(np.argmax(likenesses))]
        return positions

    def _follow_edits(self, store: Store) -> None:
        """Counts the new bytes that have a picture's work on loan as that picture."""
        records = [row for file in store.departed for row in store.read_work(file, []).to_pylist()]
        for record in sorted(records, key=lambda record: record[DEPARTURE]["time"]):
            entries = self._by_content.get(record["content_hash"])
            if entries and record[DEPARTURE]["status"] == "lent":
                self._by_content[record[DEPARTURE]["successor"]] += entries


def _compare(present: Cells, edit: Edit, positions: Indices) -> tuple[Cells, Mask, Mask]:
    """For each row: its cell before the change, whether the change set it, and whether it is still as it was set."""
    is_touched = np.append(edit.is_touched, False)[positions]
    after = edit.after.take(positions)
    kind = exact_type([present.values, after.values])
    return edit.before.take(positions), is_touched, is_touched & present.as_type(kind).equals(after.as_type(kind))
