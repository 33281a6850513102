"""label: set labels in a store, without its sources or its model."""

from dataclasses import dataclass

from embedstore.files.locations import Location
from embedstore.formats.store.corrections import Correction, Inbox, relabelled
from embedstore.formats.store.origins import Origin, read_origins
from embedstore.formats.store.reader import Store
from embedstore.formats.store.writer import Writer, lock_store
from embedstore.sources.columns import Columns
from embedstore.sources.labels import Labels, labels_for, open_labels


@dataclass(frozen=True)
class LabelSummary:
    changed: int
    unchanged: int
    """The images that were named, and had that label already."""


def label(
    store: Location, file: Location, *, path_column: str | None = None, label_column: str | None = None
) -> LabelSummary:
    """Give the images that the table `file` names its labels. They stay until the user changes them."""
    root, labels = Store.open(store).root, open_labels(file, Columns(path_column, label_column))
    assert labels
    with lock_store(root) as lock, Writer(root, Store.open(root).space, lock) as writer:
        Inbox(root).empty_into(writer)
        summary = _apply(labels, writer)
    labels.report()
    return summary


def _apply(labels: Labels, writer: Writer) -> LabelSummary:
    store, changed, named = writer.store, 0, 0
    edits: list[list[tuple[int, str]]] = []
    for file in store.parts:  # all of them first, so that an ambiguous name is refused before anything is written
        table = store.read(file, ["uri", "path", "label"])
        rows = zip(labels_for(table, labels), table["label"].to_pylist(), read_origins(table).tolist(), strict=True)
        edits.append([])
        for n, (new, old, origin) in enumerate(rows):
            if new and (new != old or origin < Origin.FILE):
                edits[-1].append((n, new))
            named, changed = named + bool(new), changed + bool(new and new != old)
    for part, edited in enumerate(edits):
        if edited:
            writer.replace(part, relabelled(writer.read(part), {n: Correction("", "", new) for n, new in edited}))
    return LabelSummary(changed, named - changed)
