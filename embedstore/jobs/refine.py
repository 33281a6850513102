"""refine: a better index from the vectors that are already stored."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from embedstore.errors import EmbedstoreError
from embedstore.files.locations import Location
from embedstore.formats.index import read_index, write_index
from embedstore.formats.store.reader import Store
from embedstore.methods.labelled import refine_labelled
from embedstore.methods.linear import Linear
from embedstore.methods.sample import sample_labelled, sample_vectors
from embedstore.methods.unlabelled import refine_unlabelled
from embedstore.sources.labels import FileLabels

log = logging.getLogger(__name__)

MOST_ROWS, MOST_LOGITS = 40_000, 40_000_000  # the second bounds the sample where there are thousands of classes


@dataclass(frozen=True)
class RefineSummary:
    rows: int
    labelled: int
    changed: float
    """The share of those rows that now get another class."""


def refine(store: Location, *, index: Location, out: Location, labels: Location | None = None) -> RefineSummary:
    """Write `index`, moved toward the store's own structure or toward the table `labels`, to `out`.

    The store's `label` column is never used. Rows that `labels` names become `used_for_fit`.
    """
    if labels == "folders":
        raise EmbedstoreError("refine takes a file of labels, since all the folders would leave nothing to evaluate.")
    before = read_index(index, opened := Store.open(store))
    given = sample_labelled(opened, before.class_ids, FileLabels(labels), limit=MOST_ROWS) if labels else None
    vectors = sample_vectors(opened, min(MOST_ROWS, MOST_LOGITS // len(before.ids)))

    # Backgrounds take part as classes do, so that what they soak up does not drag a class toward it.
    text = Linear(before.prototypes, before.bias) * (1 / before.temperature)
    if given:
        refined = refine_labelled(text, vectors, given.vectors, np.flatnonzero(~before.background)[given.classes])
    else:
        refined = refine_unlabelled(text, vectors)

    after = replace(before, refined_on=before.refined_on | set(given.content_hashes)) if given else before
    if refined is text:
        reason = "These labels do not show" if given else "The collection's structure does not show"
        log.warning("%s anything better than the index as it is, so its prototypes are unchanged.", reason)
    else:
        if before.min_probability:
            log.warning("The index's threshold does not hold for the new prototypes, and is dropped. Calibrate last.")
        scores = refined * before.temperature
        after = replace(after, prototypes=scores.weights.astype(np.float32), bias=scores.bias, min_probability=0.0)
    write_index(after, out)
    changed = float((refined(vectors).argmax(1) != text(vectors).argmax(1)).mean())
    return RefineSummary(len(vectors), len(given.classes) if given else 0, changed)
