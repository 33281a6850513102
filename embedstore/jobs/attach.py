"""attach: join a table of the user's own columns to a store, without its sources or its model."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.change import About
from embedstore.formats.store.folding import writing
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.metadata import RECORDED
from embedstore.formats.store.reader import Store
from embedstore.formats.store.writer import Writer
from embedstore.sources.attachments import Attachment
from embedstore.sources.columns import ColumnNames
from embedstore.sources.joining import Join, join
from embedstore.storage.locations import Location, absolute, listed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AttachSummary:
    images: int
    columns: list[str]
    """Under the names that they have in the store."""
    dropped: list[str]


def attach(
    store: Location,
    file: Location | None = None,
    *,
    path_column: str | None = None,
    drop: Sequence[str] = (),
    clear_empty: bool = False,
) -> AttachSummary:
    """Remove the columns `drop`. Then add or update the columns of the table `file`, for the images that it names.

    An empty cell changes nothing, unless `clear_empty`. It is all one change, which `undo` takes back.
    """
    opened = Store.open(store)
    table = Attachment(absolute(file), ColumnNames(path_column).names) if file else None
    if not (table.columns if table else drop):
        raise EmbedstoreError(f"{file} has no other column to attach." if file else "Give a FILE, or --drop COLUMN.")
    if table:
        table.refuse_conflicts()

    with writing(opened.root, opened.space) as writer:
        snapshot = writer.store
        dropped = _droppable(snapshot, listed(drop), writer.state.dropped)
        given, images = _matched(snapshot, table, clear_empty=clear_empty) if table else (None, 0)
        columns = list(table.names_in(snapshot).values()) if table else []
        users = [name for name in dropped if name in snapshot.users_columns]
        detail = " ".join([*([table.name] if table else []), *(f"--drop {name}" for name in users)])
        spared = join(snapshot, About("attach", detail), given, users)
        _drop_recorded(writer, [name for name in dropped if name in RECORDED.names])
    if spared:
        log.warning("%d cells of %s are empty, and their values stay. To clear them, add --clear-empty.", spared, file)
    return AttachSummary(images, columns, dropped)


def _droppable(store: Store, names: Sequence[str], dropped_before: Sequence[str]) -> list[str]:
    """The names as the store spells them. One that is gone already is no error, so that a command can be repeated."""
    found = [name if name.lower() in dropped_before else store.column(name) for name in names]
    for name in found:
        if name not in store.metadata.names and name.lower() not in dropped_before and name not in RECORDED.names:
            raise EmbedstoreError(f"{name} is not one of your columns, and cannot be dropped.")
    return found


def _matched(store: Store, table: Attachment, *, clear_empty: bool) -> tuple[Join, int]:
    """With the number of images that the table names."""
    rows = dict(zip(store.parts, table.match(store), strict=True))
    table.names.report()
    images = sum(int((each != ABSENT).sum()) for each in rows.values())
    if not images:
        raise EmbedstoreError(f"{table.file} names no image of {store.root}. Check --path-column.")
    return Join(table, rows, clear_empty=clear_empty), images


def _drop_recorded(writer: Writer, names: list[str]) -> None:
    """These come from the images, and may be private, so the history keeps no copy."""
    for part in range(len(writer.parts) if names else 0):
        writer.change_columns(part, lambda rows: rows.drop_columns([x for x in names if x in rows.column_names]))
