"""Standardised scores, which say how clearly an image shows each class.

A raw cosine says little, because some images match every text well. So each image's scores are standardised: against
its scores for the other classes, and for a general vocabulary, which stands in where the classes are few. The
strongest classes then explain away what they share with the others, so that a dog does not bring "cat" with it.

Where an image has regions, each is scored in the same way, and the best one is blended with the whole.

A negated class, such as "no dog", gets the score of the thing, mirrored so that the two probabilities add up to 1.
A class that is defined by example images has a classifier of its own.

The constants were chosen on the 254 photos of coco128. `pipelines.tagging` measures them on others.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from embedstore.formats.example_classes import ExampleClasses
from embedstore.formats.index import Complement, Index
from embedstore.formats.store.regions import COUNT, records_of, vectors_in
from embedstore.vectors import Indices, Vectors, dot_products, unit

THRESHOLD = 1.7  # the standardised score at which a class is as likely as not
SLOPE = 2.0  # logits for each unit of standardised score
VOCABULARY_WEIGHT = 16  # all of it counts as much as this many classes
COMPETITION = 0.5  # how far an image's high scores lower all of its scores. At 1 this would be a softmax.
EXPLAINERS = 3  # so many of an image's strongest classes explain away others
STANDS_OUT = 1.5  # only the part of a score above this explains anything away
EXPLAINED_SHARE = 0.6  # of that part is taken from another class, in proportion to how alike the two are
REGION_WEIGHT = 0.6  # of the best region, against the whole image
REGION_PENALTY = 0.2  # the best of several regions is higher by chance, and pays that back
SKETCH_DIRECTIONS = 32  # from which `leads_and_spreads` bounds the spread of the vocabulary's scores
SAME_TEXT_COSINE = 0.99999  # two prototypes that are closer than this are of one text
MAX_CACHED_OVERLAPS = 1 << 24  # pairs of classes. With more, the overlaps are computed as they are needed.


class TagScores(NamedTuple):
    """How well each class fits each image."""

    standardised: Vectors  # [rows, classes]
    cosines: Vectors  # [rows, classes]: the best among the whole image and its regions
    best_regions: Indices  # [rows that have regions, classes]
    # For each negated class, by its position: how clearly each image lacks the things, whatever else it shows.
    absences: Mapping[int, Vectors] = {}

    def put(self, classes: list[int] | NDArray[np.bool_], scores: "TagScores") -> None:
        """Fills the columns of these classes."""
        self.standardised[:, classes] = scores.standardised
        self.cosines[:, classes] = scores.cosines
        self.best_regions[:, classes] = scores.best_regions


class TagScorer:
    """Scores images for an index's classes, of which some may be negated or be defined by examples."""

    def __init__(self, index: Index, vocabulary: Vectors) -> None:
        # The text prototypes are used, because what `refine` learns assumes one class for each image.
        # Backgrounds compete like classes.
        class_rows = np.flatnonzero(~index.background).tolist()
        self._examples = index.example_classes
        example_rows = self._examples.rows if self._examples else []
        other_rows = {*index.complements, *example_rows}
        plain_rows = [row for row in np.argsort(index.background, kind="stable") if row not in other_rows]
        prototypes = index.text_prototypes[plain_rows]
        self._is_plain = np.array([row not in other_rows for row in class_rows])
        self._is_by_examples = np.isin(class_rows, example_rows)
        plain_count = int(self._is_plain.sum())
        self._plain = _ThingScorer(prototypes, plain_count, vocabulary) if plain_count else None
        self._negated = {
            position: _ComplementScorer(index.complements[row], prototypes[:plain_count], vocabulary)
            for position, row in enumerate(class_rows)
            if row in index.complements
        }
        self.texts = self._plain.texts if self._plain else vocabulary
        self.prototype_count = len(prototypes)

    def score(self, vectors: Vectors, regions: pa.ChunkedArray | None) -> TagScores:
        """Scores images [rows, dim], together with the regions of those that have any."""
        plain = self._plain.score(vectors, regions) if self._plain else None
        if plain and self._is_plain.all():
            return plain

        class_count = len(self._is_plain)
        rows_with_regions = 0 if regions is None else len(regions) - regions.null_count
        scores = TagScores(
            standardised=np.zeros((len(vectors), class_count), np.float32),
            cosines=np.zeros((len(vectors), class_count), np.float32),
            best_regions=np.zeros((rows_with_regions, class_count), np.int64),
        )
        if plain:
            scores.put(self._is_plain, plain)
        if self._examples:
            scores.put(self._is_by_examples, _score_by_examples(self._examples, vectors, regions))
        plain_scores = scores.standardised[:, self._is_plain]
        absences = {}
        for position, scorer in self._negated.items():
            class_scores, absences[position] = scorer.score(vectors, regions, plain_scores)
            scores.put([position], class_scores)
        return scores._replace(absences=absences)

    def leads_and_spreads(self, vectors: Vectors) -> tuple[Vectors, Vectors]:
        """Returns leads [rows, classes] and spreads [rows, 1]. A positive score is at most their quotient."""
        if self._plain and self._is_plain.all():
            return self._plain.leads_and_spreads(vectors)
        unbounded = np.full((len(vectors), len(self._is_plain)), np.inf, np.float32)
        return unbounded, np.ones((len(vectors), 1), np.float32)


def _score_by_examples(classes: ExampleClasses, vectors: Vectors, regions: pa.ChunkedArray | None) -> TagScores:
    """Scores whole images, because the examples are whole images. Regions only say where a class is seen."""
    scores = THRESHOLD + classes.logits(vectors) / SLOPE
    cosines = vectors @ unit(classes.weights).T
    if regions is None or regions.null_count == len(regions):
        return TagScores(scores, cosines, np.empty((0, len(classes.rows)), np.int64))
    region_vectors = vectors_in(records_of(regions, vectors.shape[1]))
    region_logits = classes.logits(region_vectors.reshape(-1, vectors.shape[1]))
    return TagScores(scores, cosines, region_logits.reshape(-1, COUNT, len(classes.rows)).argmax(1))


class _ComplementScorer:
    """Scores one negated class. Each thing in it is scored alone, or "spaniel" would explain "dog" away."""

    def __init__(self, complement: Complement, plain_classes: Vectors, vocabulary: Vectors) -> None:
        self._absent = [_ThingScorer(thing[None], 1, vocabulary) for thing in complement.absent]
        self._subject = None if complement.subject is None else _ThingScorer(complement.subject[None], 1, vocabulary)
        self._is_opposite = (plain_classes @ complement.absent.T).max(1) > SAME_TEXT_COSINE  # [plain classes]

    def score(
        self, vectors: Vectors, regions: pa.ChunkedArray | None, plain_scores: Vectors
    ) -> tuple[TagScores, Vectors]:
        """Returns scores with one column, and the scores [rows] for the absence of the things alone.

        `plain_scores` keep an image from getting both "dog" and "no dog".
        """
        things = [scorer.score(vectors, regions) for scorer in self._absent]
        presence = np.hstack([plain_scores[:, self._is_opposite], *(thing.standardised for thing in things)])
        absence = 2 * THRESHOLD - presence.max(1, keepdims=True)
        if self._subject:
            subject = self._subject.score(vectors, regions)
            return subject._replace(standardised=np.minimum(subject.standardised, absence)), absence[:, 0]
        cosines = np.max([thing.cosines for thing in things], axis=0)
        return TagScores(absence, -cosines, things[0].best_regions), absence[:, 0]


class _ThingScorer:
    """Scores images against its `texts`, which are the classes, then the backgrounds, then the vocabulary."""

    def __init__(self, prototypes: Vectors, class_count: int, vocabulary: Vectors) -> None:
        self.texts = np.concatenate([prototypes, vocabulary])
        self.prototype_count = len(prototypes)
        self._class_count = class_count
        word_count = len(vocabulary)

        weights = np.r_[np.ones(len(prototypes)), np.full(word_count, VOCABULARY_WEIGHT / word_count)]
        self._weights = (weights / weights.sum()).astype(np.float32)
        self._against_all = _Standardiser(self.texts, self._weights)
        word_weights = np.r_[np.zeros(len(prototypes)), np.full(word_count, 1 / word_count)]
        self._against_words = _Standardiser(self.texts, word_weights.astype(np.float32))

        self._directions = (prototypes - self._against_all.centre) * self._against_all.scales[: len(prototypes), None]
        self._overlaps: Vectors | None = None
        if len(prototypes) ** 2 <= MAX_CACHED_OVERLAPS:
            self._overlaps = self._overlaps_of(np.arange(len(prototypes)))
        self._sketch: Vectors | None = None

    def score(self, vectors: Vectors, regions: pa.ChunkedArray | None) -> TagScores:
        """Scores images [rows, dim], together with the regions of those that have any."""
        cosines = dot_products(vectors, self.texts)
        scores = self._standardise(cosines)
        cosines = cosines[:, : self._class_count]
        if regions is None or regions.null_count == len(regions):
            return TagScores(scores, cosines, np.empty((0, self._class_count), np.int64))

        has_regions = np.asarray(regions.is_valid())
        dimension = vectors.shape[1]
        region_cosines = vectors_in(records_of(regions, dimension)).reshape(-1, dimension) @ self.texts.T
        shape = (-1, COUNT, self._class_count)  # [rows that have regions, regions, classes]
        region_scores = self._standardise(region_cosines).reshape(shape)
        scores[has_regions] += REGION_WEIGHT * (region_scores.max(1) - scores[has_regions]) - REGION_PENALTY
        best_cosines = region_cosines[:, : self._class_count].reshape(shape).max(1)
        cosines[has_regions] = np.maximum(cosines[has_regions], best_cosines)
        return TagScores(scores, cosines, region_scores.argmax(1))

    def leads_and_spreads(self, vectors: Vectors) -> tuple[Vectors, Vectors]:
        """Returns leads [rows, classes] and spreads [rows, 1]. A positive score is at most their quotient.

        A score is at most a lead over the vocabulary, divided by the spread of the vocabulary's scores. A few
        directions of those, in which the first images vary most, give a floor for the spread.
        """
        if self._sketch is None:
            self._sketch = self._make_sketch(vectors[: 8 * SKETCH_DIRECTIONS])
        leads, components = np.hsplit(vectors @ self._sketch.T, [self._class_count])
        return leads, np.linalg.norm(components, axis=1, keepdims=True)

    def _make_sketch(self, sample: Vectors) -> Vectors:
        """Returns a direction for each class's lead, followed by those that measure the spread."""
        words = slice(self.prototype_count, None)
        directions = (self.texts - self.texts[words].mean(0)) * self._against_words.scales[:, None]
        directions -= directions[words].mean(0)
        _, _, axes = np.linalg.svd(sample @ directions[words].T, full_matrices=False)
        spread_directions = axes[:SKETCH_DIRECTIONS] @ directions[words] / math.sqrt(axes.shape[1])
        return np.concatenate([directions[: self._class_count], spread_directions])

    def _standardise(self, cosines: Vectors) -> Vectors:
        """Turns cosines [rows, texts] into scores [rows, classes]."""
        all_scores = self._against_all(cosines)
        crowding = np.log(np.exp(all_scores) @ self._weights)
        scores = np.ascontiguousarray(all_scores[:, : self.prototype_count])
        self._explain_away(scores)
        scores -= COMPETITION * crowding[:, None]
        # The best of a hundred dog breeds stands out among them on any photo. It must among the vocabulary too.
        np.minimum(scores, self._against_words(cosines)[:, : self.prototype_count], out=scores)
        return scores[:, : self._class_count]

    def _explain_away(self, scores: Vectors) -> None:
        """Lowers, in place, the scores of the classes that resemble an image's strongest ones."""
        rows = np.arange(len(scores))
        explainers = []
        for _ in range(min(EXPLAINERS, self.prototype_count)):
            best = scores.argmax(1)
            best_scores = scores[rows, best]
            explainers.append((best, best_scores))
            explained = self._overlaps_of(best) if self._overlaps is None else self._overlaps[best]
            explained *= (best_scores - STANDS_OUT).clip(min=0)[:, None]
            scores -= explained
            scores[rows, best] = -np.inf  # so that the next round picks another class
        for best, best_scores in explainers:
            scores[rows, best] = best_scores

    def _overlaps_of(self, classes: Indices) -> Vectors:
        """Returns the share of each of these classes' scores that is taken from every prototype."""
        return np.asarray(EXPLAINED_SHARE * (self._directions[classes] @ self._directions.T).clip(min=0))


class _Standardiser:
    """Standardises an image's cosines to texts [texts, dim], as seen from the texts' weighted mean."""

    def __init__(self, texts: Vectors, weights: Vectors) -> None:
        self._weights = weights
        self.centre = np.einsum("t,td->d", weights, texts)  # without BLAS, as in `dot_products`
        offsets = texts - self.centre
        self.scales = 1 / np.sqrt(np.einsum("td,td->t", offsets, offsets)).clip(min=1e-6)

    def __call__(self, cosines: Vectors) -> Vectors:
        """Returns scores [rows, texts] in which each row has a weighted mean of 0 and a weighted variance of 1."""
        scores: Vectors = cosines - (cosines @ self._weights)[:, None]
        scores *= self.scales
        scores -= (scores @ self._weights)[:, None]
        scores /= np.sqrt(np.square(scores) @ self._weights + 1e-12)[:, None]
        return scores
