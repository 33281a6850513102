"""Removes rows from a store. No image file is touched."""

from dataclasses import dataclass

from embedstore.formats.store.change import About, Draft
from embedstore.formats.store.commit import publish
from embedstore.formats.store.folding import fold, writing
from embedstore.formats.store.reader import Snapshot, condition_of
from embedstore.formats.store.restore import restore_work
from embedstore.storage.locations import Location


@dataclass(frozen=True)
class RemoveSummary:
    """Counts the rows that were removed."""

    removed: int


def remove(store: Location, *, where: str) -> RemoveSummary:
    """Removes the rows that meet the SQL condition `where`.

    Their labels and columns are kept, and come back if the images are encoded again.
    """
    opened = Snapshot.open(store)
    condition = condition_of(where or "")
    with writing(opened.root, opened.space) as writer:
        snapshot = writer.store
        uris_by_part = [snapshot.read(part, ["uri"], condition)["uri"] for part in snapshot.parts]
        change = Draft(snapshot.space, About("remove", where), {})
        change.images = sum(map(len, uris_by_part))
        if change.images:
            publish(snapshot, change)
            for part, uris in enumerate(uris_by_part):
                writer.remove(part, uris.to_pylist())
            restore_work(writer, fold)
    return RemoveSummary(change.images)
