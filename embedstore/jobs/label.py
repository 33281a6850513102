"""label: set labels in a store, without its sources or its model."""

import logging
from dataclasses import dataclass

from embedstore.files.locations import Location
from embedstore.formats.store.changes import change_labels, writing
from embedstore.formats.store.reader import Store
from embedstore.sources.columns import Columns
from embedstore.sources.labels import open_labels

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelSummary:
    changed: int
    unchanged: int
    """The images that were named, and had that label already."""


def label(
    store: Location, file: Location, *, path_column: str | None = None, label_column: str | None = None
) -> LabelSummary:
    """Give the images that the table `file` names its labels. They stay until the user changes them."""
    opened, labels = Store.open(store), open_labels(file, Columns(path_column, label_column))
    assert labels
    with writing(opened.root, opened.space) as writer:
        counts = change_labels(writer, labels.of, labels.origin, correcting=file != "folders")
    labels.report()
    if counts["overruled"]:
        log.warning("%d images keep a label that you set earlier, and not their folder's.", counts["overruled"])
    return LabelSummary(counts["changed"], counts["same"])
