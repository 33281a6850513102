"""remove: take rows out of a store. No image file is touched."""

from dataclasses import dataclass

from embedstore.formats.store.change import About, Draft
from embedstore.formats.store.commit import publish
from embedstore.formats.store.folding import fold, writing
from embedstore.formats.store.reader import Store, condition_of
from embedstore.formats.store.restore import restore_work
from embedstore.storage.locations import Location


@dataclass(frozen=True)
class RemoveSummary:
    removed: int


def remove(store: Location, *, where: str) -> RemoveSummary:
    """Remove the rows that meet the SQL condition `where`. Their labels and columns are kept for their return."""
    opened = Store.open(store)
    condition = condition_of(where or "")
    with writing(opened.root, opened.space) as writer:
        snapshot = writer.store
        leaving = [snapshot.read(part, ["uri"], condition)["uri"] for part in snapshot.parts]
        note = Draft(snapshot.space, About("remove", where), {})
        note.images = sum(map(len, leaving))
        if note.images:
            publish(snapshot, note)
            for part, uris in enumerate(leaving):
                writer.remove(part, uris.to_pylist())
            restore_work(writer, fold)
    return RemoveSummary(note.images)
