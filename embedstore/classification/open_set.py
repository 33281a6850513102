"""Open-set recognition: deciding without labels whether an image is of any of the classes.

The classes compete with a general vocabulary, which they may trail by a few logits: the right word may be in both.
A model that was trained with a sigmoid also says by itself how well a text fits, and that is added to the score. But
a small, blurry image fits every text fairly well, so a share of the classes' mean logit is taken off again.

docs/accuracy.md says on which sets the constants were chosen. `pipelines.piles` measures them.
"""

import logging
import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from embedstore.formats.index import Index, NoneRule
from embedstore.vectors import Vectors, unit

log = logging.getLogger(__name__)

THRESHOLD = -6.0  # in logits, for a model trained with a softmax

# For a model trained with a sigmoid
THRESHOLD_WITH_SIGMOID = -7.8  # in logits, for ten classes that are as general as the vocabulary's words
CROWDING = 2.3  # the more classes, the better one of them fits any image
CROWDING_OF_FEW = 1.8  # the same, below ten classes
SPECIFICITY_WEIGHT = 0.8  # a specific name fits its own images better than a vague one does, so more can be asked of it
MAX_SPECIFICITY = 3.0
CONTRAST = 0.6  # the share of the classes' mean logit that is subtracted
MEAN_WORDS = 2  # the vocabulary counts as so many classes in that mean, or a single class would cancel itself

# Tuning the threshold by labels
SOFTNESS = 1.5  # in logits: how gradual the change is from images of no class to images of a class
PRIOR_SPREAD = 5.0  # in logits: how far labels may move the threshold
STAND_IN_LABELS = 10  # unlabelled images make up for labels of classes, until there are this many

MIN_HINT_ROWS = 20  # a smaller collection gets no hint about --allow-none
HINT_ROWS = 512  # the largest sample that the hint is based on
MIN_HINT_SHARE = 0.25  # of that sample must look like none of the classes


def none_rule(index: Index, temperature: float, offset: float | None) -> NoneRule:
    """Returns the default rule for an index with a vocabulary. `offset` is the bias of a model with a sigmoid."""
    if offset is None:
        return NoneRule(temperature, 0.0, THRESHOLD, THRESHOLD)
    threshold = THRESHOLD_WITH_SIGMOID - (1 - CONTRAST) * offset
    class_count = len(index.class_ids)
    crowding = CROWDING if class_count >= 10 else CROWDING_OF_FEW
    threshold += crowding * math.log(class_count / 10)
    threshold += SPECIFICITY_WEIGHT * (_specificity(index) - 1)
    return NoneRule(temperature, 1.0, threshold, threshold, CONTRAST)


def _specificity(index: Index) -> float:
    """Returns how far the classes are from the vocabulary's centre, as a multiple of how far its own words are.

    It is about 1 for "glass" or "forest", and nearly 3 for dog breeds.
    """
    assert index.vocabulary is not None
    prototypes = _text_classes(index)
    if not len(prototypes):
        return 1.0
    centre = unit(index.vocabulary.mean(0))
    word_distance = 1 - float((index.vocabulary @ centre).mean())
    class_distance = 1 - float((prototypes @ centre).mean())
    return min(MAX_SPECIFICITY, class_distance / (word_distance + 1e-6))


def _text_classes(index: Index) -> Vectors:
    """Returns the prototypes of the classes that texts define. "A street without cars" counts as a street."""
    prototypes = index.text_prototypes
    for row, complement in index.complements.items():
        if complement.subject is not None:
            prototypes[row] = complement.subject
    is_text_class = ~index.background
    if index.example_classes:
        is_text_class[index.example_classes.rows] = False
    return prototypes[is_text_class]


class OpenSetRule:
    """Applies an index's `NoneRule` to vectors."""

    def __init__(self, index: Index) -> None:
        assert index.none_rule and index.vocabulary is not None
        self.settings = index.none_rule
        temperature = np.float32(self.settings.temperature)
        # A class such as "not a dog" leaves no image without a class.
        self._has_catch_all = any(
            complement.subject is None and not index.background[row] for row, complement in index.complements.items()
        )
        self._example_classes = index.example_classes
        self._classes = _text_classes(index).T / temperature  # [dim, classes]
        self._words = index.vocabulary.T / temperature  # [dim, words]
        class_count = self._classes.shape[1]
        self._mean_class = (self._classes.sum(1) + MEAN_WORDS * self._words.mean(1)) / (class_count + MEAN_WORDS)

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
        fit = self.settings.weight * best_class - self.settings.contrast * (vectors @ self._mean_class)
        return np.asarray(all_classes - all_words + fit)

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
