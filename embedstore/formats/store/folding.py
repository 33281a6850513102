"""Folds committed changes into the parts and `metadata/`, where plain DuckDB sees them.

A *stray* is a change's entry whose row has left its part since the change was committed. Its values go to `departed/`,
from where `restore_work` gives them to the right row.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import pyarrow as pa

from embedstore.errors import EmbedstoreError, Locked, first_line
from embedstore.formats.footer import Space
from embedstore.formats.legacy.migration import migrate
from embedstore.formats.store.change import KEYS, Change, Edit, match_entries, unmatched_entries
from embedstore.formats.store.departed import Status
from embedstore.formats.store.files import parquet_files, sheet_of
from embedstore.formats.store.history import changes_after, delete_old_changes
from embedstore.formats.store.labels import LABEL
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.restore import restore_work
from embedstore.formats.store.writer import Writer, lock_store

log = logging.getLogger(__name__)


@contextmanager
def writing(root: str, space: Space) -> Iterator[Writer]:
    """Yields a writer under the store's lock. Whatever is committed, before or inside the block, is folded in."""
    with lock_store(root) as lock, Writer(root, space, lock) as writer:
        migration_left_work = migrate(writer)
        has_strays = fold(writer)
        if has_strays or migration_left_work:
            restore_work(writer, fold)
        yield writer
        has_strays = fold(writer)
        if has_strays:
            restore_work(writer, fold)


def fold_if_unlocked(root: str) -> bool:
    """Folds in the pending changes if the lock is free. Returns False if they have to wait for the next writer."""
    try:
        store = Snapshot.open(root)
        if store.log.pending:
            with writing(root, store.space):
                pass  # entering the block folds them in
    except Locked:
        return False
    except (EmbedstoreError, OSError) as error:
        log.warning("The labels are saved in %s/history, and not yet in the parts: %s", root, first_line(error))
        return False
    return True


def fold(writer: Writer) -> bool:
    """Folds in the committed changes, and returns whether that has put strays into `departed/`.

    Folding twice changes nothing, and the state is saved last. So a crash needs no repair.
    """
    changes = changes_after(writer.root, writer.state.folded)
    if not changes:
        return False
    writer.wait()
    for file in parquet_files(f"{writer.root}/departed"):
        _fold_into_departed(writer, file, changes)
    has_strays = False
    for part in range(len(writer.parts)):
        has_strays |= _fold_into_part(writer, part, changes)

    writer.state.dropped = _dropped_columns(writer.state.dropped, changes)
    writer.state.folded = changes[-1].number
    writer.save_state()
    delete_old_changes(writer.root, writer.state.folded)
    return has_strays


def _fold_into_departed(writer: Writer, file: str, changes: list[Change]) -> None:
    sheet = sheet_of(file)
    if any(change.affects(sheet, change.types) for change in changes):
        writer.write_departed(file, _apply_changes(changes, sheet, writer.read_departed(file)))


def _fold_into_part(writer: Writer, part: int, changes: list[Change]) -> bool:
    """Folds the changes into one part, and returns whether they had strays."""
    sheet = sheet_of(writer.parts[part])
    changes = [change for change in changes if change.affects(sheet, change.types)]
    if not changes:
        return False
    strays: list[pa.Table] = []
    sets_labels = any(LABEL in change.types and sheet in change.sheets for change in changes)
    if sets_labels:  # only labels lie in the part itself, with the vectors
        writer.replace(part, _apply_changes(changes, sheet, writer.read(part), strays))
    else:
        writer.change_columns(part, partial(_apply_changes, changes, sheet, strays=strays))
    for rows in strays:
        writer.keep_work(part, rows, Status.OVERDUE, for_any_row=True)
    return bool(strays)


def _apply_changes(changes: list[Change], sheet: str, rows: pa.Table, strays: list[pa.Table] | None = None) -> pa.Table:
    """Returns the rows after these changes. Entries that match no row are appended to `strays`, as rows."""
    for change in changes:
        entries = change.entries(sheet)
        is_stray = unmatched_entries(match_entries(rows, entries), len(entries))
        rows = change.applied(rows, sheet, change.types, entries=entries)
        if strays is not None and is_stray.any():
            strays.append(_as_rows(change, entries.filter(is_stray)))
    return rows


def _as_rows(change: Change, entries: pa.Table) -> pa.Table:
    """Turns entries into rows that hold their keys and the values that the change has set."""
    rows = entries.select(KEYS)
    for name, types in change.types.items():
        if types.after != pa.null():
            edit = Edit.of(entries, name)
            rows = edit.after.without(~edit.is_touched).put_into(rows, name)
    return rows


def _dropped_columns(dropped_before: list[str], changes: list[Change]) -> list[str]:
    """Returns the columns that no source may bring back after these changes. An undo bans no column."""
    dropped = set(dropped_before)
    for change in changes:
        for name, types in change.types.items():
            if types.after != pa.null():
                dropped.discard(name.lower())
            elif types.is_dropped and change.about.undoes is None:
                dropped.add(name.lower())
    return sorted(dropped)
