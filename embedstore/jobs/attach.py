"""attach: join a table of the user's own columns to a store, without its sources or its model."""

from collections.abc import Sequence
from dataclasses import dataclass

from embedstore.errors import EmbedstoreError
from embedstore.files.locations import Location, absolute, listed
from embedstore.formats.store.changes import writing
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.history import History
from embedstore.formats.store.reader import Store
from embedstore.sources.attachments import Attachment
from embedstore.sources.columns import Columns


@dataclass(frozen=True)
class AttachSummary:
    images: int
    columns: list[str]
    """Under the names that they have in the store."""
    dropped: list[str]


def attach(
    store: Location, file: Location | None = None, *, path_column: str | None = None, drop: Sequence[str] = ()
) -> AttachSummary:
    """Remove the columns `drop`. Then add or update the columns of the table `file`, for the images that it names."""
    opened, table = Store.open(store), Attachment(absolute(file), Columns(path_column).names) if file else None
    if ours := {*(dropped := list(map(opened.column, listed(drop))))} - {*opened.metadata.names}:
        raise EmbedstoreError(f"{ours.pop()} is not one of your columns, and cannot be dropped.")
    if not (table.columns if table else dropped):
        raise EmbedstoreError(f"{file} has no other column to attach." if file else "Give a FILE, or --drop COLUMN.")
    if table:
        table.refuse_conflicts()
    with writing(opened.root, opened.space) as writer:
        found, history = table.match(writer.store) if table else [], History.of(opened.root)
        images = sum(int((rows != ABSENT).sum()) for rows in found)
        if table:
            table.names.report()
        if table and not images:
            raise EmbedstoreError(f"{file} names no image of {store}. Check --path-column.")
        fates = dict.fromkeys(dropped, "dropped")
        fates |= dict.fromkeys(table.names_in(writer.store).values() if table else (), "attached")
        history.columns |= {name.lower(): fate for name, fate in fates.items()}
        history.save(opened.root)
        for part in range(len(writer.parts) if dropped else 0):
            writer.change_columns(part, lambda old: old.drop_columns([x for x in dropped if x in old.column_names]))
        columns = table.join(writer, found) if table else []
    return AttachSummary(images, columns, dropped)
