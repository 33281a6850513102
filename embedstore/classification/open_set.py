"""Open-set recognition: deciding without labels whether an image is of any of the classes.

The classes compete with a general vocabulary, which they may trail by a few logits: the right word may be in both.
A model that was trained with a sigmoid also says by itself how well a text fits, and that is added to the score.

The two thresholds were chosen on halves of Caltech-101, on TrashNet, EuroSAT and Caltech-101 against each other, and on
ImageNet's birds and dogs. `pipelines.piles` measures them on other pairs.
"""

import logging
import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from embedstore.formats.index import Index, NoneRule
from embedstore.vectors import Vectors

log = logging.getLogger(__name__)

THRESHOLD = -6.0  # in logits, for a model trained with a softmax
THRESHOLD_WITH_SIGMOID = -14.4  # in logits, for a model trained with a sigmoid and ten classes
CROWDING = 1.5  # the more classes, the better one of them fits any image. Chosen on random sets of ImageNet's.
SOFTNESS = 1.5  # in logits: how gradual the change is from images of no class to images of a class
PRIOR_SPREAD = 5.0  # in logits: how far labels may move the threshold
STAND_IN_LABELS = 10  # unlabelled images make up for labels of classes, until there are this many

MIN_HINT_ROWS = 20  # a smaller collection gets no hint about --allow-none
HINT_ROWS = 512  # the largest sample that the hint is based on
MIN_HINT_SHARE = 0.25  # of that sample must look like none of the classes


def none_rule(temperature: float, offset: float | None, classes: int) -> NoneRule:
    """Returns the default rule for so many classes. `offset` is the bias of a model trained with a sigmoid."""
    if offset is None:
        return NoneRule(temperature, 0.0, THRESHOLD, THRESHOLD)
    threshold = THRESHOLD_WITH_SIGMOID - offset + CROWDING * math.log(classes / 10)
    return NoneRule(temperature, 1.0, threshold, threshold)


class OpenSetRule:
    """Applies an index's `NoneRule` to vectors."""

    def __init__(self, index: Index) -> None:
        assert index.none_rule and index.vocabulary is not None
        self.settings = index.none_rule
        temperature = np.float32(self.settings.temperature)
        prototypes = index.text_prototypes
        self._has_catch_all = False  # a class such as "not a dog", which leaves no image without a class
        for row, complement in index.complements.items():
            if complement.subject is not None:
                prototypes[row] = complement.subject
            elif not index.background[row]:
                self._has_catch_all = True
        is_text_class = ~index.background
        self._example_classes = index.example_classes
        if index.example_classes:
            is_text_class[index.example_classes.rows] = False
        self._classes = prototypes[is_text_class].T / temperature  # [dim, classes]
        self._words = index.vocabulary.T / temperature  # [dim, words]

    def scores(self, vectors: Vectors) -> Vectors:
        """Returns how much each image looks like one of the classes, in logits."""
        if not self._example_classes:
            return self._text_scores(vectors)
        scores = self._example_classes.logits(vectors).max(1) + np.float32(self.settings.default_threshold)
        if self._classes.size:
            scores = np.maximum(scores, self._text_scores(vectors))
        return np.asarray(scores)

    def _text_scores(self, vectors: Vectors) -> Vectors:
        """Returns the scores for the classes that are defined by texts."""
        best_class, all_classes = _max_and_logsumexp(vectors @ self._classes)
        _, all_words = _max_and_logsumexp(vectors @ self._words)
        return all_classes - all_words + self.settings.weight * best_class

    def is_none(self, vectors: Vectors) -> NDArray[np.bool_]:
        """Returns whether each image looks like none of the classes."""
        if self._has_catch_all:
            return np.zeros(len(vectors), bool)
        return self.scores(vectors) < self.settings.threshold


def tune_none_rule(index: Index, vectors: Vectors, is_none: NDArray[np.bool_], collection: Vectors) -> Index:
    """Returns the index with the threshold at which the labels are likeliest, drawn toward the default one.

    Labels of (none) alone would only ever raise it. So while there are few others, the images of the `collection` that
    the default accepts stand in for them.
    """
    rule = OpenSetRule(index)
    default = rule.settings.default_threshold
    thresholds = default + np.linspace(-3, 3, 241) * PRIOR_SPREAD

    # [thresholds, labels]: positive where a labelled image is on the wrong side.
    wrong_side = (rule.scores(vectors) - thresholds[:, None]) * np.where(is_none, 1, -1) / SOFTNESS
    prior_loss = ((thresholds - default) / PRIOR_SPREAD) ** 2 / 2
    loss = np.logaddexp(0, wrong_side).sum(1) + prior_loss

    collection_scores = rule.scores(collection)
    accepted_scores = collection_scores[collection_scores >= default]
    if len(accepted_scores):
        missing_labels = max(0, STAND_IN_LABELS - (~is_none).sum())
        loss += missing_labels * np.logaddexp(0, (thresholds[:, None] - accepted_scores) / SOFTNESS).mean(1)

    best = float(thresholds[loss.argmin()])
    return replace(index, none_rule=rule.settings._replace(threshold=best))


def suggest_allow_none(index: Index, vectors: Vectors) -> None:
    """Logs a hint if the index turns no image away, although many look like none of its classes."""
    if not index.none_rule or index.allow_none or index.background.any() or len(vectors) < MIN_HINT_ROWS:
        return
    sample = vectors[:: math.ceil(len(vectors) / HINT_ROWS)]
    share = OpenSetRule(index).is_none(sample).mean()
    if share >= MIN_HINT_SHARE:
        message = "%.0f%% of a sample of %d images look like none of the classes. --allow-none would turn them away."
        log.info(message, 100 * share, len(sample))


def _max_and_logsumexp(logits: Vectors) -> tuple[Vectors, Vectors]:
    """Returns both for each row, and overwrites `logits`."""
    best = logits.max(1)
    logits -= best[:, None]
    np.exp(logits, out=logits)
    return best, best + np.log(logits.sum(1))
