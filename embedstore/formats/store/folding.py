"""Folding committed changes into the parts and `metadata/`, where plain DuckDB sees them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import pyarrow as pa

from embedstore.errors import EmbedstoreError, Locked, first_line
from embedstore.formats.footer import Space
from embedstore.formats.legacy.migration import migrate
from embedstore.formats.store.change import KEYS, Change, Edit, matching
from embedstore.formats.store.departed import Status
from embedstore.formats.store.history import changes_after, delete_old_changes
from embedstore.formats.store.labels import LABEL
from embedstore.formats.store.reader import Store, parquet_files, sheet_of
from embedstore.formats.store.restore import restore_work
from embedstore.formats.store.writer import Writer, lock_store

log = logging.getLogger(__name__)


@contextmanager
def writing(root: str, space: Space) -> Iterator[Writer]:
    """A writer under the store's lock. Whatever is committed, before or inside the block, is folded in."""
    with lock_store(root) as lock, Writer(root, space, lock) as writer:
        has_strays = migrate(writer)
        if fold(writer) or has_strays:
            restore_work(writer, fold)
        yield writer
        if fold(writer):
            restore_work(writer, fold)


def fold_if_free(root: str) -> bool:
    """For those who commit without the lock. False if the changes have to wait for the next writer."""
    try:
        store = Store.open(root)
        if store.log.pending:
            with writing(root, store.space):
                pass
    except Locked:
        return False
    except (EmbedstoreError, OSError) as error:
        log.warning("The labels are saved in %s/history, and not yet in the parts: %s", root, first_line(error))
        return False
    return True


def fold(writer: Writer) -> bool:
    """Folds in the committed changes. Doing that twice changes nothing, so a crash needs no repair.

    True if some were for rows that have left since. Their values are then in `departed/`.
    """
    changes = changes_after(writer.root, writer.state.folded)
    if not changes:
        return False
    writer.wait()
    for file in parquet_files(f"{writer.root}/departed"):
        if any(change.affects(sheet_of(file), change.types) for change in changes):
            writer.write_departed(file, _applied(changes, sheet_of(file), writer.read_departed(file)))
    has_strays = [_fold_into_part(writer, part, changes) for part in range(len(writer.parts))]

    dropped = set(writer.state.dropped)
    for change in changes:
        for name, types in change.types.items():
            if types.after != pa.null():
                dropped.discard(name.lower())
            elif types.differ and change.about.undoes is None:
                dropped.add(name.lower())
    writer.state.dropped = sorted(dropped)
    writer.state.folded = changes[-1].number
    writer.save_state()
    delete_old_changes(writer.root, writer.state.folded)
    return any(has_strays)


def _fold_into_part(writer: Writer, part: int, changes: list[Change]) -> bool:
    sheet = sheet_of(writer.parts[part])
    changes = [change for change in changes if change.affects(sheet, change.types)]
    if not changes:
        return False
    strays: list[pa.Table] = []
    if any(LABEL in change.types and sheet in change.sheets for change in changes):
        writer.replace(part, _applied(changes, sheet, writer.read(part), strays))
    else:
        writer.change_columns(part, partial(_applied, changes, sheet, strays=strays))
    for rows in strays:
        writer.keep_work(part, rows, Status.OVERDUE, for_any_row=True)
    return bool(strays)


def _applied(changes: list[Change], sheet: str, rows: pa.Table, strays: list[pa.Table] | None = None) -> pa.Table:
    """The rows after those changes. The entries that name none of them are added to `strays`, as rows."""
    for change in changes:
        entries = change.entries(sheet)
        positions = matching(rows, entries)
        rows = change.applied(rows, sheet, change.types, entries=entries)
        is_stray = np.ones(len(entries) + 1, bool)
        is_stray[positions] = False
        if strays is not None and is_stray[:-1].any():
            entries = entries.filter(is_stray[:-1])
            found = entries.select(KEYS)
            for name, types in change.types.items():
                if types.after != pa.null():
                    edit = Edit.of(entries, name)
                    found = edit.after.without(~edit.is_touched).put_into(found, name)
            strays.append(found)
    return rows
