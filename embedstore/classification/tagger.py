"""Several classes an image, each with its own probability.

A raw cosine says little, because some images match every text well. So each image's scores are standardised: against
its scores for the other classes, and for a general vocabulary, which stands in where the classes are few. The
strongest classes then explain away what they share with the others, so that a dog does not bring "cat" with it.

Where an image has regions, each is scored in the same way, and the best one counts beside the whole.

The constants were chosen on the 254 photos of coco128. `pipelines.tagging` measures them on others.
"""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedstore.classification.group_by import GroupVectors, matched_per_group
from embedstore.classification.ranker import candidate_lists, top_k
from embedstore.classification.sampling import sample
from embedstore.errors import EmbedstoreError, check_count, check_share
from embedstore.formats.answers import TAGS, TEXTS
from embedstore.formats.index import Index
from embedstore.formats.store.reader import Store
from embedstore.formats.store.regions import COUNT, boxes_in, records_of, vectors_in
from embedstore.sources.truth import TrueTags
from embedstore.vectors import Indices, Vectors, dot_products, from_column, with_columns

VOCABULARY_WEIGHT = 16  # all of it counts as much as this many classes
COMPETITION = 0.5  # how far an image's high scores lower all of its scores. At 1 this would be a softmax.
EXPLAINERS, EXPLAINED, STANDS_OUT = 3, 0.6, 1.5  # so many classes take this share of their score above that
THRESHOLD, SLOPE = 1.7, 2.0  # from a standardised score to a logit
REGION_WEIGHT, REGION_TOLL = 0.6, 0.2  # the best of several is higher by chance, and pays that back
SKETCH = 32  # directions from which `may_tag` bounds the spread of the vocabulary's scores
USUAL_CLASSES = 100  # an image shows only so many things, so with more classes each is less likely
BLOCK, MOST_PAIRS = 1 << 19, 1 << 24  # scores at once, and cosines between classes that are kept
MOST_ROWS, MOST_SCORES = 20_000, 1 << 23  # that --labels fits on
DRIFT = 0.6  # the spread expected of the classes' own offsets, in logits


class Tagger:
    kind = TAGS

    def __init__(self, index: Index, vocabulary: Vectors, k: int, min_probability: float = 0.5) -> None:
        check_count("top-k", k)
        check_share("min-probability", min_probability, ends=False)
        self.index, self.fitted = index, pa.array([], pa.string())
        self._truth: TrueTags | None = None
        self._sketch: Vectors | None = None
        # What `refine` learns holds for one class an image. Backgrounds come last, and compete like classes.
        own = index.text_prototypes[np.argsort(index.background, kind="stable")]
        self._texts, self._own = np.concatenate([own, vocabulary]), len(own)
        weights = np.r_[np.ones(len(own)), np.full(len(vocabulary), VOCABULARY_WEIGHT / len(vocabulary))]
        self._weights = (weights / weights.sum()).astype(np.float32)
        self._all = _Centred(self._texts, self._weights)
        alone = np.r_[np.zeros(len(own)), np.full(len(vocabulary), 1 / len(vocabulary))]
        self._general = _Centred(self._texts, alone.astype(np.float32))
        self._directions = (own - self._all.centre) * self._all.scales[: len(own), None]
        self._overlaps = self._overlaps_of(np.arange(len(own))) if len(own) ** 2 <= MOST_PAIRS else None
        self._ids, self._bar = pa.array(index.class_ids, pa.string()), math.log(min_probability / (1 - min_probability))
        self._slope = np.float32(SLOPE)
        rarity = math.log(max(1, len(own) / USUAL_CLASSES))
        self._offsets = np.full(len(self._ids), -SLOPE * THRESHOLD - rarity, np.float32)
        self.k = min(k, len(self._ids))

    def answers(
        self, vectors: GroupVectors, starts: Indices | None = None, regions: pa.ChunkedArray | None = None
    ) -> pa.Table:
        """With `starts`, there is a row for each run of vectors, in which a class scores as in its best vector.
        Without them, `regions` add the column `boxes`."""
        edges = np.arange(len(vectors) + 1) if starts is None else np.append(starts, len(vectors))
        step = max(1, BLOCK * len(edges) // (len(self._texts) * (len(vectors) + 1)))
        blocks = (edges[n : n + step + 1] for n in range(0, max(1, len(edges) - 1), step))
        return pa.concat_tables(
            self._answer(
                vectors[each[0] : each[-1]],
                None if starts is None else each[:-1] - each[0],
                None if regions is None else regions[each[0] : each[-1]],
            )
            for each in blocks
        )

    def may_tag(self, vectors: Vectors) -> NDArray[np.bool_]:
        """False only for images that surely get no tag. It takes a tenth of the work of finding out.

        A score is at most a lead over the vocabulary, divided by the spread of the vocabulary's scores. A few
        directions of those, in which the first images vary most, give a floor for the spread.
        """
        words, classes = slice(self._own, None), slice(len(self._ids))
        if self._sketch is None:
            directions = (self._texts - self._texts[words].mean(0)) * self._general.scales[:, None]
            directions -= directions[words].mean(0)
            axes = np.linalg.svd(vectors[: 8 * SKETCH] @ directions[words].T, full_matrices=False)[2][:SKETCH]
            self._sketch = np.concatenate([directions[classes], axes @ directions[words] / math.sqrt(axes.shape[1])])
        leads, spreads = np.hsplit(vectors @ self._sketch.T, [len(self._ids)])
        needed = (self._bar - self._offsets) / self._slope - 0.01
        return np.asarray(((leads >= needed * np.linalg.norm(spreads, axis=1, keepdims=True)) | (needed <= 0)).any(1))

    def rows(self, stored: pa.Table, vectors: GroupVectors, starts: Indices | None = None) -> pa.Table:
        answers = self.answers(vectors, starts, regions := _regions(stored))
        return with_columns(
            stored if regions is None else stored.drop_columns("regions"),
            **dict(zip(answers.column_names, answers.columns, strict=True)),
            used_for_fit=pc.is_in(stored["content_hash"], self.fitted),
            user_tags=matched_per_group(stored, self._truth.of) if self._truth else pa.nulls(len(stored), TEXTS),
        )

    def learn(self, store: Store, truth: TrueTags) -> None:
        def labelled(part: pa.Table) -> pa.Table:
            return part.append_column("truth", given := truth.of(part)).filter(given.is_valid())

        rows = sample(store, min(MOST_ROWS, MOST_SCORES // len(self._ids)), labelled, regions=bool(store.regions))
        truth.report()
        if not len(rows):
            raise EmbedstoreError(f"{truth.file} names no image of {store.root}.")
        tags, shown = rows["truth"].combine_chunks(), np.zeros((len(rows), len(self._ids)), bool)
        shown[pc.list_parent_indices(tags), pc.index_in(tags.flatten(), self._ids)] = True
        self.fit(from_column(rows["embedding"]), shown, _regions(rows))
        self._truth, self.fitted = truth, rows["content_hash"].combine_chunks()

    def fit(self, vectors: Vectors, truth: NDArray[np.bool_], regions: pa.ChunkedArray | None = None) -> None:
        """Logistic regression on truth [rows, classes]: one slope, one shared offset and one for each class.

        Each is drawn toward its default, so a class with one or two examples moves only a little.
        """
        from scipy.optimize import minimize  # SciPy takes half a second to import, and a search does not fit

        scores = self._scores(vectors, regions)[0] - np.float32(THRESHOLD)
        defaults = self._offsets + SLOPE * THRESHOLD
        spreads = np.r_[0.5, 1.0, np.full(len(defaults), DRIFT)]

        def loss(change: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
            logits = (SLOPE + change[0]) * scores + defaults + change[1] + change[2:]
            errors = sigmoid(logits) - truth
            value = (np.logaddexp(0, logits) - truth * logits).sum() + ((change / spreads) ** 2).sum() / 2
            return value, np.r_[(errors * scores).sum(), errors.sum(), errors.sum(0)] + change / spreads**2

        bounds = [(0.1 - SLOPE, None)] + [(None, None)] * (len(spreads) - 1)
        change = minimize(loss, np.zeros(len(spreads)), jac=True, method="L-BFGS-B", bounds=bounds).x
        self._slope = np.float32(SLOPE + change[0])
        self._offsets = (defaults + change[1] + change[2:] - self._slope * THRESHOLD).astype(np.float32)

    def _scores(self, vectors: Vectors, regions: pa.ChunkedArray | None) -> tuple[Vectors, Vectors, Indices]:
        """Each [rows, classes]: the standardised score, the best cosine, and which region scored best."""
        scores, best = (
            self._standardised(cosines := dot_products(vectors, self._texts)),
            np.empty((0, len(self._ids)), np.int64),
        )
        cosines = cosines[:, : len(self._ids)]
        if regions is not None and (has := np.asarray(regions.is_valid())).any():
            theirs = vectors_in(records_of(regions, vectors.shape[1])).reshape(-1, vectors.shape[1]) @ self._texts.T
            each = self._standardised(theirs).reshape(-1, COUNT, len(self._ids))
            scores[has] += REGION_WEIGHT * (each.max(1) - scores[has]) - REGION_TOLL
            cosines[has] = np.maximum(cosines[has], theirs[:, : len(self._ids)].reshape(each.shape).max(1))
            best = each.argmax(1)
        return scores, cosines, best

    def _answer(self, vectors: Vectors, runs: Indices | None, regions: pa.ChunkedArray | None) -> pa.Table:
        scores, cosines, best_regions = self._scores(vectors, regions)
        logits = scores * self._slope + self._offsets
        if runs is not None:
            logits, cosines = (np.maximum.reduceat(each, runs) for each in (logits, cosines))
        best, classes = top_k(logits, self.k)
        candidates = candidate_lists(self._ids, classes, np.take_along_axis(cosines, classes, 1), sigmoid(best))
        rows, tags = np.divmod(np.flatnonzero(logits >= self._bar), logits.shape[1])
        order = np.lexsort((-logits[rows, tags], rows))
        starts = rows.searchsorted(np.arange(len(logits) + 1)).astype(np.int32)
        lists = (self._ids.take(tags[order]), sigmoid(logits[rows, tags][order]))
        table = pa.table([*(pa.ListArray.from_arrays(starts, each) for each in lists), candidates], schema=TAGS.answers)
        if regions is None or runs is not None:
            return table
        has = np.asarray(regions.is_valid())
        owners, theirs = (has.cumsum() - 1)[rows[has[rows]]], tags[order][has[rows]]
        boxes = boxes_in(records_of(regions, vectors.shape[1])[owners, best_regions[owners, theirs]], has[rows])
        return table.append_column("boxes", pa.ListArray.from_arrays(starts, boxes))

    def _standardised(self, cosines: Vectors) -> Vectors:
        """[rows, texts] -> [rows, classes]"""
        everything, rows = self._all(cosines), np.arange(len(cosines))
        crowding = np.log(np.exp(everything) @ self._weights)
        scores, explainers = np.ascontiguousarray(everything[:, : self._own]), []
        for _ in range(min(EXPLAINERS, self._own)):
            explainers.append((best := scores.argmax(1), score := scores[rows, best]))
            shared = self._overlaps_of(best) if self._overlaps is None else self._overlaps[best]
            shared *= (score - STANDS_OUT).clip(min=0)[:, None]
            scores -= shared
            scores[rows, best] = -np.inf
        for best, score in explainers:
            scores[rows, best] = score
        scores -= COMPETITION * crowding[:, None]
        # The best of a hundred dog breeds stands out among them on any photo. It must among the vocabulary too.
        return np.minimum(scores, self._general(cosines)[:, : self._own], out=scores)[:, : len(self._ids)]

    def _overlaps_of(self, classes: Indices) -> Vectors:
        return np.asarray(EXPLAINED * (self._directions[classes] @ self._directions.T).clip(min=0))


def sigmoid(logits: NDArray[np.floating]) -> NDArray[np.floating]:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))  # which cannot overflow


def _regions(rows: pa.Table) -> pa.ChunkedArray | None:
    """One value for each image, whether the rows are images or groups."""
    if "regions" not in rows.column_names:
        return None
    return pc.list_flatten(rows["regions"]) if "uris" in rows.column_names else rows["regions"]


class _Centred:
    """Standardises an image's cosines to texts [texts, dim], as seen from the texts' weighted mean."""

    def __init__(self, texts: Vectors, weights: Vectors) -> None:
        self._weights = weights
        self.centre = np.einsum("t,td->d", weights, texts)  # without BLAS, as in `dot_products`
        offsets = texts - self.centre
        self.scales = 1 / np.sqrt(np.einsum("td,td->t", offsets, offsets)).clip(min=1e-6)

    def __call__(self, cosines: Vectors) -> Vectors:
        scores: Vectors = cosines - (cosines @ self._weights)[:, None]
        scores *= self.scales
        scores -= (scores @ self._weights)[:, None]
        scores /= np.sqrt(np.square(scores) @ self._weights + 1e-12)[:, None]
        return scores
