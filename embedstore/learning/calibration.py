"""Fits a temperature that makes an index's probabilities honest, and a threshold that keeps a promised precision."""

import math
from collections.abc import Set
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp, softmax

from embedstore.classification.hierarchy import Hierarchy
from embedstore.classification.open_set import HINT_ROWS, OpenSetRule, tune_none_rule
from embedstore.classification.sampling import OTHER, sample_all
from embedstore.formats.index import Index
from embedstore.formats.store.reader import Store
from embedstore.learning.learner import examples_of, refinement_examples
from embedstore.learning.thresholds import REJECTED, LabelledAnswers, threshold_with_ancestors
from embedstore.vectors import Indices, Vectors, from_column

MIN_RANDOM_SHARE = 0.9  # if so many of the labels are a random sample, the suggested ones can hardly tilt them


def fit_temperature(scores: Vectors, classes: Indices) -> float:
    """Returns the temperature under which the true classes are most likely, from scores [rows, classes]."""
    gaps = scores - scores.max(1, keepdims=True)
    # Laplace's rule: n labels leave a doubt of 1 / (n + 2). Without it, no mistakes would mean a temperature of 0.
    doubt = 1 / (len(scores) + 2)
    true_gaps = gaps[np.arange(len(gaps)), classes]
    expected_gap = (1 - doubt) * true_gaps.mean() + doubt * gaps.mean()

    def loss(log_temperature: float) -> float:
        scale = math.exp(-log_temperature)
        return float(logsumexp(gaps * np.float32(scale), axis=1).mean() - scale * expected_gap)

    result = minimize_scalar(loss, bounds=(math.log(1e-4), math.log(10)), options={"xatol": 1e-3})
    return math.exp(result.x)


class Calibrator:
    """Calibrates an index on labelled rows. Creating one fits the temperature and gives the rows their `answers`."""

    def __init__(self, store: Store, index: Index, rows: pa.Table, scores: Vectors, classes: Indices) -> None:
        """`scores` [rows, prototypes] are held out. `classes` are the true ones, or OTHER."""
        self._rows = rows
        self._classes = classes
        self._scores = scores[:, ~index.background]
        is_other = classes == OTHER
        self._temperature = fit_temperature(self._scores[~is_other], classes[~is_other])

        best_probabilities = softmax(self._scores / self._temperature, axis=1).max(1)
        is_background = self._scores.max(1) < scores.max(1)
        probabilities = np.where(is_background, REJECTED, best_probabilities)
        if index.allow_none:
            vectors = from_column(rows["embedding"])
            if is_other.any():
                collection = from_column(sample_all(store, HINT_ROWS)["embedding"])
                index = tune_none_rule(index, vectors, is_other, collection)
            probabilities[OpenSetRule(index).is_none(vectors)] = REJECTED
        self._index = index
        self.answers = LabelledAnswers(probabilities, self._scores.argmax(1) == classes)

    def calibrated_index(self, precision: float, min_probability: float | None, suggested: Set[str]) -> Index:
        """Returns the index with its new temperature, and with `min_probability` or else a threshold for `precision`.

        `suggested` are the content hashes of the images that were picked for labelling, and so are no random sample.
        """
        content_hashes = self._rows["content_hash"].to_pylist()
        if min_probability is None:
            is_representative = ~np.isin(content_hashes, list(suggested))
            if is_representative.mean() >= MIN_RANDOM_SHARE:
                is_representative[:] = True
            threshold, accepted = self._choose_threshold(is_representative, precision)
        else:
            threshold = min_probability
            accepted = self.answers.probabilities >= threshold

        class_ids = self._index.class_ids
        predictions = [class_ids[best] for best in self._scores.argmax(1)]
        examples = refinement_examples(self._index) | examples_of(self._rows, predictions, accepted)
        return replace(
            self._index,
            temperature=self._temperature,
            min_probability=threshold,
            calibrated_on=frozenset(content_hashes),
            examples=examples,
            suggested=frozenset(suggested & examples.keys()),
        )

    def _choose_threshold(
        self, is_representative: NDArray[np.bool_], precision: float
    ) -> tuple[float, NDArray[np.bool_]]:
        """Returns the threshold, and whether each row is accepted by one that was chosen without it."""
        threshold = self.answers.require_threshold(is_representative, precision)
        accepted = self.answers.accepted_when_held_out(is_representative, precision)
        if self._index.tree:
            is_used = is_representative & (self.answers.probabilities >= 0)
            probabilities = softmax(self._scores[is_used] / self._temperature, axis=1)
            hierarchy = Hierarchy(self._index)
            threshold = threshold_with_ancestors(hierarchy, probabilities, self._classes[is_used], threshold, precision)
            accepted &= self.answers.probabilities >= threshold
        return threshold, accepted
