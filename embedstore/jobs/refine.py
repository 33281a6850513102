"""refine: a better index from the vectors that are already stored."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from embedstore.classification.ranker import Ranker
from embedstore.classification.sampling import classes_of, keep_labels, sample_all, sample_labelled
from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.index import Index, open_with_index, write_index
from embedstore.formats.outputs import claim_index
from embedstore.formats.store.labels import NONE_OF_THESE
from embedstore.formats.store.suggested import suggested
from embedstore.learning.learner import Learner, most_rows, remembered
from embedstore.sources.columns import ColumnNames
from embedstore.sources.labels import FileLabels
from embedstore.sources.suggested import suggested_in
from embedstore.storage.locations import Location
from embedstore.vectors import Vectors, from_column

log = logging.getLogger(__name__)

LARGE_LOSS = 0.4  # of the images that a class had


@dataclass(frozen=True)
class RefineSummary:
    rows: int
    labelled: int
    changed: float
    """The share of those rows that now get another class."""
    accuracy_before: float | None = None
    """On the labelled images, of the prototypes that were never refined."""
    accuracy_after: float | None = None
    """On the same images, cross-validated."""
    suggested: int = 0
    """The labelled images that `suggest` or `review` picked. They are no random sample, so they bias both figures."""


def refine(
    store: Location,
    *,
    index: Location,
    out: Location,
    labels: Location | None = None,
    store_labels: bool = False,
    path_column: str | None = None,
    label_column: str | None = None,
    overwrite: bool = False,
) -> RefineSummary:
    """Write `index`, fitted to the store's own structure and to any labels, to `out`.

    The labels are those of the table `labels`, then with `store_labels` the store's own, then those that `index` was
    refined on before. Their images become `used_for_fit`. The table's labels are saved in the store too.
    """
    if labels == "folders":
        raise EmbedstoreError("refine takes a file of labels. To learn from all the stored ones, use --store-labels.")
    opened, before = open_with_index(store, index)
    from_file = FileLabels(labels, ColumnNames(path_column, label_column, question=before.question)) if labels else None
    sources = [*([from_file] if from_file else []), *[None] * store_labels]
    given = [sample_labelled(opened, each, most_rows(before), before.class_names) for each in sources]
    if given and not (before.allow_none and NONE_OF_THESE in pa.concat_tables(given)["label"].to_pylist()):
        classes_of(pa.concat_tables(given), before.class_names, "are left out")
    labelled = pa.concat_tables([*given, remembered(opened, before)])
    contents = labelled["content_hash"].to_pylist()
    claim_index(out, overwrite, keeping=contents, store=opened, made_from=before, names=before.names)
    if from_file:
        keep_labels(opened, from_file, "refine")
    vectors = from_column(sample_all(opened, most_rows(before))["embedding"])
    refined = Learner(before, vectors).refined(labelled)
    picked = suggested(opened) | before.suggested | (suggested_in(labels) if labels else set())
    after = replace(refined.index, suggested=frozenset(picked & refined.index.examples.keys()))
    write_index(after, out)
    changed = _compare(before, after, vectors)
    return RefineSummary(
        len(vectors), len(after.examples), changed, refined.before, refined.after, len(after.suggested)
    )


def _compare(before: Index, after: Index, vectors: Vectors) -> float:
    """The share of answers that changed. Warns of what a user would not expect."""
    was, now = (Ranker(each, 1)(vectors) for each in (before, after))
    old, new = was.classes[:, 0], now.classes[:, 0]
    advice = "To gain more, give it new labels with --fit-on FILE, or the store's own with --store-labels."
    if before.none_rule != after.none_rule:
        message = "With the labels of (none), %.0f%% of the images count as none of the classes. It was %.0f%%."
        log.warning(message, 100 * now.is_none.mean(), 100 * was.is_none.mean())
    elif not after.unrefined:
        log.warning("The collection's structure shows nothing better, so the index is unchanged. %s", advice)
    elif before.unrefined and (old == new).all():
        log.warning("The index was refined on all of this already, so it is unchanged. %s", advice)
    if before.min_probability and not after.min_probability:
        log.warning("The index's threshold does not hold for the new prototypes, and is dropped. Calibrate last.")
    if gone := np.setdiff1d(old, new).tolist():
        names = a_few([before.class_ids[n] for n in gone])
        log.warning("No longer the answer for any image: %s. If the collection has these, label a few of each.", names)
    had, has = (np.bincount(each, minlength=len(before.class_ids)) for each in (old, new))
    kept = np.bincount(old[old == new], minlength=len(had))
    if shrunk := np.flatnonzero((has > 0) & (had >= 8) & (kept <= had * (1 - LARGE_LOSS))).tolist():
        names = a_few([f"{before.class_ids[n]} ({had[n] - kept[n]:,} of {had[n]:,})" for n in shrunk], 6)
        log.warning("Lost many of their images to other classes: %s. Look at them, and label some that differ.", names)
    return float(((old != new) | (before.allow_none & (was.is_none != now.is_none))).mean())
