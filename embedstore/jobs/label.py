"""Sets labels in a store, without its sources or its model."""

import logging
from dataclasses import dataclass

import pyarrow.compute as pc

from embedstore.formats.store.change import About
from embedstore.formats.store.folding import writing
from embedstore.formats.store.labelling import Offers, offers_of, set_labels
from embedstore.formats.store.labels import LABEL, Rule
from embedstore.formats.store.reader import Snapshot, condition_of
from embedstore.sources.columns import ColumnNames
from embedstore.sources.labels import FileLabels, FolderLabels, Labels
from embedstore.sources.splits import SPLIT, record_splits
from embedstore.sources.suggested import question_in
from embedstore.storage.locations import Location
from embedstore.tables.in_memory import TableInput, as_file

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelSummary:
    """Counts the images that the labels named."""

    changed: int
    unchanged: int
    """The images that were named, and had that label already."""


def label(
    store: Location,
    file: TableInput,
    *,
    question: str | None = None,
    clear_empty: bool = False,
    path_column: str | None = None,
    label_column: str | None = None,
    where: str | None = None,
) -> LabelSummary:
    """Sets the labels from the table `file`, as one change. They stay until the user changes them.

    The labels for a `question` go into the column of that name. An empty cell changes nothing, unless `clear_empty`.
    With `where`, an SQL condition, only the images that meet it are labelled.
    """
    file = as_file(file)
    opened = Snapshot.open(store)
    if question is None:
        question = LABEL if file == "folders" else question_in(file)
    columns = ColumnNames(path_column, label_column, question=question)
    labels: Labels
    if file == "folders":
        labels = FolderLabels()
        rule = Rule.BY_RANK
    else:
        labels = FileLabels(file, columns, clear_empty=clear_empty)
        rule = Rule.CORRECTING

    with writing(opened.root, opened.space) as writer:
        if file == "folders" and question.lower() != SPLIT:
            record_splits(writer, "label")  # first, so that `undo` takes back the labels
        snapshot = writer.store.asking(question)
        offers = offers_of(snapshot, labels.cells)
        labels.report()
        if where is not None:
            offers = _offers_where(snapshot, offers, where)
        counts = set_labels(snapshot, offers, rule, About("label", labels.name))
    if counts["overruled"]:
        log.warning("%d images keep a label that you set earlier, and not their folder's.", counts["overruled"])
    if isinstance(labels, FileLabels) and labels.empty:
        log.info("%d rows have no label, and change nothing. To clear those labels, add --clear-empty.", labels.empty)
    return LabelSummary(counts["changed"], counts["same"])


def _offers_where(store: Snapshot, offers: Offers, where: str) -> Offers:
    """Keeps the offers to images that meet the condition, and warns of the others."""
    condition = condition_of(where)
    kept = {}
    for part, offered in offers.items():
        uris = store.read(part, ["uri"], condition)["uri"]
        kept[part] = offered.filter(pc.is_in(offered["uri"], uris.combine_chunks()))
    if left_out := sum(map(len, offers.values())) - sum(map(len, kept.values())):
        log.warning("%d of the named images do not meet the condition, and are left as they are.", left_out)
    return {part: offered for part, offered in kept.items() if len(offered)}
