"""Compares an index's answers before and after refining, and warns of what a user would not expect."""

import logging

import numpy as np
import pyarrow as pa

from embedstore.classification.ranker import Ranker, Ranking
from embedstore.errors import a_few
from embedstore.formats.index import Index
from embedstore.formats.store.extras import LAYERS
from embedstore.formats.store.reader import Snapshot
from embedstore.learning.layer_features import enough_have_layers, has_layer
from embedstore.learning.learner import Refined
from embedstore.vectors import Indices, from_column

log = logging.getLogger(__name__)

LARGE_LOSS = 0.4  # a class is reported if it loses this share of its images
MIN_CLASS_SIZE = 8  # but only if it had so many
GOOD_ENOUGH = 0.95  # from this accuracy on, layer vectors gain too little to encode the images again


def report_changes(before: Index, after: Index, rows: pa.Table) -> float:
    """Logs the warnings, and returns the share of the sampled rows whose answer changed."""
    vectors = from_column(rows["embedding"])
    old = Ranker(before, 1)(vectors, rows[LAYERS.column])
    new = Ranker(after, 1)(vectors, rows[LAYERS.column])
    _warn_about_index(before, after, old, new)
    _warn_about_classes(before.class_ids, old.classes[:, 0], new.classes[:, 0])

    has_changed = old.classes[:, 0] != new.classes[:, 0]
    if before.allow_none:
        has_changed |= old.is_none != new.is_none
    return float(has_changed.mean())


def suggest_layers(store: Snapshot, collection: pa.Table, refined: Refined) -> None:
    """Names `encode-images --layers` if the sampled images lack layer vectors, and there is room to gain."""
    if enough_have_layers(collection):
        return
    accuracy = refined.after
    if accuracy is None:  # without labels, the index's own confidence is the only estimate
        accuracy = float(Ranker(refined.index, 1)(from_column(collection["embedding"])).probabilities.mean())
    if accuracy < GOOD_ENOUGH:
        message = (
            "%.0f%% of the images have no layer vector, which often halves the labels that specialised classes need. "
            "Encode them once more with `encode-images SOURCE --out %s --layers`, and refine again."
        )
        log.warning(message, 100 * (1 - has_layer(collection).mean()), store.root)


def _warn_about_index(before: Index, after: Index, old: Ranking, new: Ranking) -> None:
    """Warns if nothing changed, or if a threshold did."""
    advice = "To gain more, give it new labels with --fit-on FILE, or the store's own with --store-labels."
    if before.none_rule != after.none_rule:
        message = "With the labels of (none), %.0f%% of the images count as none of the classes. It was %.0f%%."
        log.warning(message, 100 * new.is_none.mean(), 100 * old.is_none.mean())
    elif not after.unrefined:
        log.warning("The collection's structure shows nothing better, so the index is unchanged. %s", advice)
    elif after.examples and _has_only_names(after):
        log.warning("Cross-validation shows no gain over the class names, so their prototypes stay. Label more images.")
    elif before.unrefined and (old.classes == new.classes).all():
        log.warning("The index was refined on all of this already, so it is unchanged. %s", advice)
    if before.main_classifier.min_probability and not after.main_classifier.min_probability:
        log.warning("The index's threshold does not hold for the new prototypes, and is dropped. Calibrate last.")


def _has_only_names(index: Index) -> bool:
    """Returns whether a refined index scores images just as its names do."""
    if index.layered or not index.unrefined:
        return False
    weights, _ = index.unrefined
    return np.allclose(index.prototypes, weights * index.temperature)


def _warn_about_classes(class_ids: list[str], old: Indices, new: Indices) -> None:
    """Warns of the classes that lost all of their images, or many."""
    if emptied := np.setdiff1d(old, new).tolist():
        names = a_few([class_ids[number] for number in emptied])
        log.warning("No longer the answer for any image: %s. If the collection has these, label a few of each.", names)

    old_sizes = np.bincount(old, minlength=len(class_ids))
    new_sizes = np.bincount(new, minlength=len(class_ids))
    kept = np.bincount(old[old == new], minlength=len(class_ids))
    lost = old_sizes - kept
    has_shrunk = (new_sizes > 0) & (old_sizes >= MIN_CLASS_SIZE) & (kept <= old_sizes * (1 - LARGE_LOSS))
    if shrunk := np.flatnonzero(has_shrunk).tolist():
        names = a_few([f"{class_ids[number]} ({lost[number]:,} of {old_sizes[number]:,})" for number in shrunk], 6)
        log.warning("Lost many of their images to other classes: %s. Look at them, and label some that differ.", names)
