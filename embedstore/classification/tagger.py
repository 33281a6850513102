"""Multi-label tagging: an image may have several classes, each with its own probability.

`tag_scores.py` gives each class a standardised score, and a logistic function turns that into a probability.

The constants were chosen on the 254 photos of coco128. `pipelines.tagging` measures them on others.
"""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedstore.classification.group_by import GroupVectors, match_per_group, per_image
from embedstore.classification.ranker import candidate_lists, top_k
from embedstore.classification.sampling import sample
from embedstore.classification.tag_scores import SLOPE, THRESHOLD, TagScorer
from embedstore.errors import EmbedstoreError, check_count, check_fraction
from embedstore.formats.answers import TAGS, TEXTS
from embedstore.formats.index import Index
from embedstore.formats.store.reader import Store
from embedstore.formats.store.regions import boxes_in, records_of
from embedstore.sources.truth import TrueTags
from embedstore.vectors import Indices, Vectors, from_column, with_columns

USUAL_CLASSES = 100  # an image shows only so many things, so with more classes than this each is less likely
SCORES_AT_ONCE = 1 << 19  # in memory

# Average precision ranks the images for each class, so a tags file keeps more probabilities than those of `top_k`.
PROBABILITIES = "probabilities"  # the column that holds them
CLASS_PROBABILITY = pa.struct({"position": pa.int32(), "probability": pa.float32()})  # position among the classes
MIN_KEPT_CLASSES = 100  # for each image, however many images there are
MAX_KEPT_PROBABILITIES = 1 << 23  # in a file that keeps more classes than that: about 50 MB

MAX_FIT_ROWS = 20_000  # that --labels fits on
MAX_FIT_SCORES = 1 << 23  # rows x classes, likewise
SLOPE_SPREAD = 0.5  # how far labels are expected to move the slope
SHARED_OFFSET_SPREAD = 1.0  # and the offset of all the classes, in logits
CLASS_OFFSET_SPREAD = 0.6  # and each class's offset, in logits
MIN_SLOPE = 0.1  # a higher score always means a higher probability


class Tagger:
    """Gives each image every class whose probability is at least `min_probability`."""

    kind = TAGS

    def __init__(self, index: Index, vocabulary: Vectors, k: int, min_probability: float = 0.5) -> None:
        check_count("top-k", k)
        check_fraction("min-probability", min_probability, ends=False)
        self.index = index
        self.fitted = pa.array([], pa.string())
        self.layer_columns: list[str] = []
        self._truth: TrueTags | None = None
        self._ids = pa.array(index.class_ids, pa.string())
        self.k = min(k, len(self._ids))
        self._kept_classes = min(MIN_KEPT_CLASSES, len(self._ids))

        self._scorer = TagScorer(index, vocabulary)
        self._min_logit = math.log(min_probability / (1 - min_probability))
        self._slope = np.float32(SLOPE)
        rarity = math.log(max(1, self._scorer.prototype_count / USUAL_CLASSES))
        self._offsets = np.full(len(self._ids), -SLOPE * THRESHOLD - rarity, np.float32)

    def size_for(self, store: Store) -> None:
        """Keeps the probabilities of as many classes as a file with a row for each stored image has room for."""
        if len(self._ids) <= MIN_KEPT_CLASSES:
            return
        row_count = sum(len(store.read(part, ["uri"])) for part in store.parts)
        affordable = max(MIN_KEPT_CLASSES, MAX_KEPT_PROBABILITIES // max(1, row_count))
        self._kept_classes = min(affordable, len(self._ids))

    def answers(
        self,
        vectors: GroupVectors,
        starts: Indices | None = None,
        regions: pa.ChunkedArray | None = None,
        *,
        with_probabilities: bool = False,
    ) -> pa.Table:
        """Returns a row of answer columns for each vector or, given `starts`, for each group.

        In a group, a class scores as it does in the best image. Without groups, `regions` add the column `boxes`.
        `with_probabilities` adds the column PROBABILITIES.
        """
        edges = np.arange(len(vectors) + 1) if starts is None else np.append(starts, len(vectors))
        row_count = len(edges) - 1
        rows_at_once = max(1, SCORES_AT_ONCE * len(edges) // (len(self._scorer.texts) * (len(vectors) + 1)))
        tables = []
        for first_row in range(0, max(1, row_count), rows_at_once):
            block_edges = edges[first_row : first_row + rows_at_once + 1]
            span = slice(block_edges[0], block_edges[-1])
            block_starts = None if starts is None else block_edges[:-1] - block_edges[0]
            block_regions = None if regions is None else regions[span]
            tables.append(self._answer_block(vectors[span], block_starts, block_regions, with_probabilities))
        return pa.concat_tables(tables)

    def may_tag(self, vectors: Vectors) -> NDArray[np.bool_]:
        """Returns False only for images that surely get no tag. It takes a tenth of the work of finding out."""
        leads, spreads = self._scorer.leads_and_spreads(vectors)
        needed_scores = (self._min_logit - self._offsets) / self._slope - 0.01
        is_possible = (leads >= needed_scores * spreads) | (needed_scores <= 0)
        return np.asarray(is_possible.any(1))

    def rows(self, stored: pa.Table, vectors: GroupVectors, starts: Indices | None = None) -> pa.Table:
        """Returns `stored` with the answer columns. Each row has one vector or, given `starts`, several."""
        regions = per_image(stored, "regions")
        answers = self.answers(vectors, starts, regions, with_probabilities=self.k < self._kept_classes)
        user_tags = match_per_group(stored, self._truth.of) if self._truth else pa.nulls(len(stored), TEXTS)
        if regions is not None:
            stored = stored.drop_columns("regions")
        return with_columns(
            stored,
            **dict(zip(answers.column_names, answers.columns, strict=True)),
            used_for_fit=pc.is_in(stored["content_hash"], self.fitted),
            user_tags=user_tags,
        )

    def learn(self, store: Store, truth: TrueTags) -> None:
        """Fits the probabilities to a sample of the stored images whose true tags are known."""

        def labelled_rows(part: pa.Table) -> pa.Table:
            verdicts = truth.verdicts(truth.entries(part))
            part = with_columns(part, truth=verdicts["tags"], verified=verdicts["verified"])
            return part.filter(part["truth"].is_valid())

        limit = min(MAX_FIT_ROWS, MAX_FIT_SCORES // len(self._ids))
        rows = sample(store, limit, labelled_rows, regions=bool(store.regions))
        truth.report()
        if not len(rows):
            raise EmbedstoreError(f"{truth.file} names no image of {store.root}.")

        is_shown = self._as_matrix(rows["truth"].combine_chunks())
        verified = rows["verified"].combine_chunks()
        is_known = self._as_matrix(verified)
        is_known[np.asarray(verified.is_null())] = True
        self.fit(from_column(rows["embedding"]), is_shown, per_image(rows, "regions"), is_known)
        self._truth = truth
        self.fitted = rows["content_hash"].combine_chunks()

    def fit(
        self,
        vectors: Vectors,
        truth: NDArray[np.bool_],
        regions: pa.ChunkedArray | None = None,
        is_known: NDArray[np.bool_] | bool = True,
    ) -> None:
        """Fits a logistic regression to truth [rows, classes]: one slope, one shared offset and one for each class.

        Each is drawn toward its default, so a class with one or two examples moves only a little.
        Only the truth where `is_known` [rows, classes] counts.
        """
        from scipy.optimize import minimize  # SciPy takes half a second to import, and a search does not fit

        scores = self._scorer.score(vectors, regions).standardised - np.float32(THRESHOLD)
        default_offsets = self._offsets + SLOPE * THRESHOLD
        # The parameters are the changes to the slope, to the shared offset, and to each class's offset.
        spreads = np.r_[SLOPE_SPREAD, SHARED_OFFSET_SPREAD, np.full(len(default_offsets), CLASS_OFFSET_SPREAD)]

        def loss_and_gradient(change: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
            logits = (SLOPE + change[0]) * scores + default_offsets + change[1] + change[2:]
            errors = (sigmoid(logits) - truth) * is_known
            cross_entropy = (np.logaddexp(0, logits) - truth * logits).sum(where=is_known)
            penalty = ((change / spreads) ** 2).sum() / 2
            gradient = np.r_[(errors * scores).sum(), errors.sum(), errors.sum(0)]
            return cross_entropy + penalty, gradient + change / spreads**2

        bounds = [(MIN_SLOPE - SLOPE, None)] + [(None, None)] * (len(spreads) - 1)
        change = minimize(loss_and_gradient, np.zeros(len(spreads)), jac=True, method="L-BFGS-B", bounds=bounds).x
        self._slope = np.float32(SLOPE + change[0])
        self._offsets = (default_offsets + change[1] + change[2:] - self._slope * THRESHOLD).astype(np.float32)

    def _as_matrix(self, class_lists: pa.ListArray) -> NDArray[np.bool_]:
        """Returns [rows, classes], which says whether each row's list has the class."""
        is_listed = np.zeros((len(class_lists), len(self._ids)), bool)
        is_listed[pc.list_parent_indices(class_lists), pc.index_in(class_lists.flatten(), self._ids)] = True
        return is_listed

    def _kept_probabilities(self, logits: Vectors) -> pa.ListArray:
        """Builds the column PROBABILITIES from logits [rows, classes]: every class, or each row's likeliest."""
        if self._kept_classes < logits.shape[1]:
            logits, positions = top_k(logits, self._kept_classes)
        else:
            positions = np.broadcast_to(np.arange(logits.shape[1]), logits.shape)
        fields = [pa.array(positions.astype(np.int32).ravel()), pa.array(sigmoid(logits).ravel())]
        offsets = np.arange(len(logits) + 1, dtype=np.int32) * self._kept_classes
        return pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(fields, fields=list(CLASS_PROBABILITY)))

    def _answer_block(
        self, vectors: Vectors, starts: Indices | None, regions: pa.ChunkedArray | None, with_probabilities: bool
    ) -> pa.Table:
        """Does the work of `answers` for vectors whose scores fit in memory."""
        scores, cosines, best_regions = self._scorer.score(vectors, regions)
        logits = scores * self._slope + self._offsets
        if starts is not None:
            logits = np.maximum.reduceat(logits, starts)
            cosines = np.maximum.reduceat(cosines, starts)
        top_logits, top_classes = top_k(logits, self.k)
        top_cosines = np.take_along_axis(cosines, top_classes, 1)
        candidates = candidate_lists(self._ids, top_classes, top_cosines, sigmoid(top_logits))

        # A (row, class) pair for each tag. Within a row, the likeliest comes first.
        rows, classes = np.divmod(np.flatnonzero(logits >= self._min_logit), logits.shape[1])
        classes = classes[np.lexsort((-logits[rows, classes], rows))]
        offsets = rows.searchsorted(np.arange(len(logits) + 1)).astype(np.int32)
        tags = pa.ListArray.from_arrays(offsets, self._ids.take(classes))
        probabilities = pa.ListArray.from_arrays(offsets, sigmoid(logits[rows, classes]))
        table = pa.table([tags, probabilities, candidates], schema=TAGS.answers)
        if with_probabilities:
            table = table.append_column(PROBABILITIES, self._kept_probabilities(logits))
        if regions is None or starts is not None:
            return table

        has_regions = np.asarray(regions.is_valid())
        has_box = has_regions[rows]
        record_numbers = (has_regions.cumsum() - 1)[rows[has_box]]  # only images with regions have a record
        region_numbers = best_regions[record_numbers, classes[has_box]]
        boxes = boxes_in(records_of(regions, vectors.shape[1])[record_numbers, region_numbers], has_box)
        return table.append_column("boxes", pa.ListArray.from_arrays(offsets, boxes))


def sigmoid(logits: NDArray[np.floating]) -> NDArray[np.floating]:
    """Computes the logistic function in a way that cannot overflow."""
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))
