"""Commits a change: the caller says what some cells should be, and the difference becomes the history's next file."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import pyarrow as pa

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.change import About, Change, Draft, Edit, Types
from embedstore.formats.store.files import sheet_of
from embedstore.formats.store.history import change_file, changes_after
from embedstore.formats.store.labels import Cells
from embedstore.formats.store.reader import Snapshot
from embedstore.storage.locations import storage_for

MAX_ATTEMPTS = 20  # times that a change is worked out, if other changes keep getting in first


@dataclass(frozen=True)
class Proposal:
    """What some columns should hold."""

    types: Mapping[str, pa.DataType]  # of each column afterwards. A null type drops the column.
    # Takes a file's uri and its rows, with the columns as they are. Returns each column as it should be.
    decide: Callable[[str, pa.Table], Mapping[str, Cells]]
    files: Collection[str]  # the parts and files of departed rows to decide on. If a type changes, all files are.


def commit(store: Snapshot, about: About, propose: Callable[[Snapshot], Proposal]) -> int:
    """Publishes the cells that the proposal changes, if any, and returns the number of their images.

    If another change to those columns gets in first, `propose` is called again with a fresh snapshot.
    """
    for _ in range(MAX_ATTEMPTS):
        draft = _draft_change(store, about, propose(store))
        if draft.is_empty and about.undoes is None:  # even an empty undo is published, to mark its change as undone
            return draft.images
        if publish(store, draft):
            return draft.images
        store = store.now()
    raise EmbedstoreError(f"Nothing was changed, because others keep changing the same columns of {store.root}.")


def publish(store: Snapshot, draft: Draft) -> bool:
    """Creates the history's next file. Returns False if a change since the snapshot may have made the draft wrong."""
    data = draft.serialised()
    storage = storage_for(store.root)
    latest = store.log.number
    # This is the commit point: only one writer can create a file. The others try the next free number.
    while not storage.create(change_file(store.root, latest + 1), data):
        newer_changes = changes_after(store.root, latest)
        if any(_conflicts(draft, change) for change in newer_changes):
            return False
        latest += len(newer_changes)
    return True


def _conflicts(draft: Draft, change: Change) -> bool:
    """Returns whether a change that got in first may have altered cells that the draft was worked out from."""
    if change.types.keys().isdisjoint(draft.types):
        return False
    return draft.changes_a_type or any(change.affects(sheet, draft.types) for sheet in draft.sheets)


def _draft_change(store: Snapshot, about: About, proposal: Proposal) -> Draft:
    """Compares the proposal with the snapshot, file by file, and drafts the difference."""
    types = {name: Types(store.type_of(name), new_type) for name, new_type in proposal.types.items()}
    draft = Draft(store.space, about, types)
    files = [*store.parts, *store.departed] if draft.changes_a_type else proposal.files
    for file in files:
        rows = store.read_work(file, types)
        wanted = proposal.decide(file, rows)
        edits = {name: _edit_between(Cells.of(rows, name), wanted[name], types[name]) for name in types}
        changed_rows = draft.add(sheet_of(file), rows, edits) if edits else 0
        if file not in store.departed:
            draft.images += changed_rows
    return draft


def _edit_between(before: Cells, after: Cells, types: Types) -> Edit:
    """Returns the edit from one state of a column to another. A new type touches every cell that is set."""
    if types.differ:
        return Edit(before.is_set | after.is_set, before, after)
    return Edit(~before.equals(after), before, after)
