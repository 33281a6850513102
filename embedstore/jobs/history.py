"""Lists the changes to a store's labels and columns, and takes one back."""

import logging
from dataclasses import dataclass
from datetime import datetime

import pyarrow as pa

from embedstore.formats.store.folding import writing
from embedstore.formats.store.history import kept_changes
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.undo import change_to_undo, commit_undo, undone_by
from embedstore.storage.locations import Location

log = logging.getLogger(__name__)

HISTORY = pa.schema(
    {
        "change": pa.int64(),
        "time": pa.timestamp("s", "UTC"),
        "user": pa.string(),
        "command": pa.string(),
        "detail": pa.string(),
        "columns": pa.list_(pa.string()),
        "images": pa.int64(),
        "undoes": pa.int64(),
        "undone_by": pa.int64(),
    }
)


@dataclass(frozen=True)
class UndoSummary:
    """Says which change was taken back, and how many images that changed."""

    change: int
    """The number of the change that was taken back."""
    command: str
    images: int


def history(store: Location) -> pa.Table:
    """Returns a row for each change, oldest first.

    The columns are change, time, user, command, detail, columns, images, undoes and undone_by.
    """
    changes = [change for change in kept_changes(Snapshot.open(store).root) if change.about.is_listed]
    undos = undone_by(changes)
    rows = [
        {
            **vars(change.about),
            "change": change.number,
            "time": datetime.fromisoformat(change.about.time).replace(microsecond=0),
            "columns": list(change.types),
            "images": change.images,
            "undone_by": undos.get(change.number),
        }
        for change in changes
    ]
    return pa.Table.from_pylist(rows, HISTORY)


def undo(store: Location, change: int | None = None) -> UndoSummary:
    """Takes back a change: by default the latest one that is not an undo, and has not been undone.

    A value that a later change has replaced stays as it is. The undo is itself a change, which can be undone.
    """
    opened = Snapshot.open(store)
    with writing(opened.root, opened.space) as writer:
        target = change_to_undo(opened.root, change)
        images, changed_since = commit_undo(writer.store, target)
    if changed_since:
        log.warning("%d values have been changed again since, and stay as they are.", changed_since)
    if target.about.command == "remove":
        log.info("Run encode-images to bring those images back. They will have their labels and columns again.")
    return UndoSummary(target.number, target.about.command, images)
