"""Fits a temperature that makes an index's probabilities honest, and a threshold that keeps a promised precision."""

import logging
import math
from collections.abc import Set
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp, softmax

from embedstore.classification.hierarchy import Hierarchy
from embedstore.classification.open_set import HINT_ROWS, OpenSetRule, tune_none_rule
from embedstore.classification.prototype_scores import scores_of
from embedstore.classification.sampling import OTHER, drop_copies, sample_all, sample_labelled
from embedstore.errors import NoPromise
from embedstore.formats.index import Index
from embedstore.formats.store.reader import Snapshot
from embedstore.learning.layer_features import enough_have_layers, has_layer
from embedstore.learning.learner import Learner, examples_of, max_rows, refinement_examples, remembered
from embedstore.learning.thresholds import REJECTED, LabelledAnswers, threshold_with_ancestors
from embedstore.sources.labels import Labels
from embedstore.vectors import Indices, Vectors, from_column

log = logging.getLogger(__name__)

ACCEPT_NOTHING = 1.000001  # a threshold that no probability reaches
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


@dataclass(frozen=True)
class HeldOut:
    """Labelled rows, with their scores [rows, prototypes] from an index that was not refined on them."""

    rows: pa.Table
    by_embedding: Vectors
    with_layers: Vectors | None  # None unless the index sees the middle layer, and enough of the rows have it


def held_out_scores(store: Snapshot, index: Index, labels: Labels | None) -> HeldOut:
    """Scores the rows that `labels` names, or else the store's labelled rows and the index's examples."""
    rows = sample_labelled(store, labels, max_rows(index), index.all_names)
    examples = remembered(store, index)
    if not labels:
        rows = drop_copies(pa.concat_tables([rows, examples]))

    cannot_hold_out = pa.array(_always_fitted(index), pa.string())
    # A label that names an inner class cannot score a leaf.
    inner_classes = pa.array(list(index.tree.names), pa.string())
    rows = rows.filter(~pc.field("content_hash").isin(cannot_hold_out) & ~pc.field("label").isin(inner_classes))

    without_layers = replace(index, layered=None)
    uses_layers = index.layered is not None and enough_have_layers(rows)
    if not len(examples):
        return HeldOut(rows, scores_of(without_layers, rows), scores_of(index, rows) if uses_layers else None)
    refined = Learner(index, sample_all(store, max_rows(index))).refined(examples)
    uses_layers = uses_layers and refined.index.layered is not None
    return HeldOut(rows, refined.scores(rows, without_layers), refined.scores(rows, index) if uses_layers else None)


def _always_fitted(index: Index) -> frozenset[str]:
    """Returns the content hashes of the images that no fit can leave out.

    The first release kept no labels for those that it refined on, and every fit starts from a class's example images.
    """
    content_hashes = index.refined_on.difference(index.examples)
    if index.example_classes:
        content_hashes |= index.example_classes.content_hashes
    return content_hashes


@dataclass(frozen=True)
class Target:
    """What the threshold should be: `min_probability`, or else the lowest one that keeps `precision`."""

    precision: float
    min_probability: float | None
    suggested: Set[str]  # the content hashes of the images that were picked for labelling, and so are no random sample


def calibrated(
    store: Snapshot, index: Index, held_out: HeldOut, classes: Indices, target: Target
) -> tuple[Index, LabelledAnswers]:
    """Calibrates both classifiers of an index. Returns it with the answers of the one that most images get."""
    plain = Calibrator(store, index, held_out.rows, held_out.by_embedding, classes)
    if index.layered is None or held_out.with_layers is None:
        if index.layered:
            log.warning("Too few of the labelled images have layer vectors, so the new index does without them.")
        return replace(plain.calibrated_index(target), layered=None), plain.answers

    is_used = has_layer(held_out.rows)
    main = Calibrator(store, index, held_out.rows.filter(is_used), held_out.with_layers[is_used], classes[is_used])
    with_layers = main.calibrated_index(target)
    try:
        by_embedding = plain.calibrated_index(target)
    except NoPromise:
        log.warning('That accuracy takes the layer vectors. An image that has none will get the answer "not sure".')
        by_embedding = plain.calibrated_index(replace(target, min_probability=ACCEPT_NOTHING))

    layered = replace(index.layered, temperature=with_layers.temperature, min_probability=with_layers.min_probability)
    layer_hashes = held_out.rows["content_hash"].filter(is_used).to_pylist()
    examples = {**by_embedding.examples, **{key: with_layers.examples[key] for key in layer_hashes}}
    return replace(by_embedding, layered=layered, examples=examples), main.answers


class Calibrator:
    """Calibrates one classifier. Creating one fits the temperature and gives the labelled rows their `answers`."""

    def __init__(self, store: Snapshot, index: Index, rows: pa.Table, scores: Vectors, classes: Indices) -> None:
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

    def calibrated_index(self, target: Target) -> Index:
        """Returns the index with the temperature and the threshold for these scores."""
        content_hashes = self._rows["content_hash"].to_pylist()
        if target.min_probability is None:
            is_representative = ~np.isin(content_hashes, list(target.suggested))
            if is_representative.mean() >= MIN_RANDOM_SHARE:
                is_representative[:] = True
            threshold, accepted = self._choose_threshold(is_representative, target.precision)
        else:
            threshold = target.min_probability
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
            suggested=frozenset(target.suggested & examples.keys()),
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
