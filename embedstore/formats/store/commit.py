"""Making a change: saying what some cells should be, and publishing the difference as the history's next file."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.change import About, Draft, Edit, Types
from embedstore.formats.store.history import change_file, changes_after
from embedstore.formats.store.labels import Cells
from embedstore.formats.store.reader import Store, sheet_of
from embedstore.storage.locations import storage_for

ATTEMPTS = 20  # times that a change is worked out again because another one got in first


@dataclass(frozen=True)
class Proposal:
    """What some columns should hold."""

    types: Mapping[str, pa.DataType]  # of each column afterwards. A null type drops the column.
    # From a file's uri and its rows, with the columns as they are, to each column as it should be.
    decide: Callable[[str, pa.Table], Mapping[str, Cells]]
    files: Collection[str]  # the parts and the files of departed rows to ask about. If a type changes, all are.


def commit(store: Store, about: About, propose: Callable[[Store], Proposal]) -> int:
    """Publishes the cells that the proposal changes, if any, and gives the number of their images.

    If another change to those columns gets in first, `propose` is called again with a fresh snapshot.
    """
    for _ in range(ATTEMPTS):
        draft = _drafted(store, about, propose(store))
        is_empty = not draft.sheets and not any(
            types.after == pa.null() != types.before for types in draft.types.values()
        )
        if (is_empty and about.undoes is None) or publish(store, draft):
            return draft.images
        store = store.now()
    raise EmbedstoreError(f"Nothing was changed, because others keep changing the same columns of {store.root}.")


def publish(store: Store, draft: Draft) -> bool:
    """Creates the history's next file. False if a change since the snapshot may have made the draft wrong."""
    data = draft.serialised()
    number = store.log.number
    retypes = any(types.differ for types in draft.types.values())
    while not storage_for(store.root).create(change_file(store.root, number + 1), data):
        newer = changes_after(store.root, number)
        for change in newer:
            shares_column = bool(change.types.keys() & draft.types.keys())
            if shares_column and (retypes or any(change.affects(sheet, draft.types) for sheet in draft.sheets)):
                return False
        number += len(newer)
    return True


def _drafted(store: Store, about: About, proposal: Proposal) -> Draft:
    types = {name: Types(store.type_of(name), kind) for name, kind in proposal.types.items()}
    draft = Draft(store.space, about, types)
    retypes = any(each.differ for each in types.values())
    for file in [*store.parts, *store.departed] if retypes else proposal.files:
        rows = store.read_work(file, types)
        wanted = proposal.decide(file, rows)
        edits = {}
        for name, each in types.items():
            before, after = Cells.of(rows, name), wanted[name]
            is_touched = before.is_set | after.is_set if each.differ else ~before.equals(after)
            edits[name] = Edit(np.asarray(is_touched), before, after)
        count = draft.add(sheet_of(file), rows, edits) if edits else 0
        if file not in store.departed:
            draft.images += count
    return draft
