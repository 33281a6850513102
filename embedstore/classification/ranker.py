"""Classification by the nearest prototype."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedstore.classification.group_by import (
    GroupVectors,
    blocks_of,
    durations_of,
    group_sums,
    match_per_group,
    per_image,
)
from embedstore.classification.hierarchy import NOWHERE, Hierarchy
from embedstore.classification.open_set import OpenSetRule, suggest_allow_none
from embedstore.classification.prototype_scores import LayerColumn, LayerDirections, PrototypeScorer
from embedstore.errors import check_count, check_fraction
from embedstore.faiss_library import faiss
from embedstore.formats.answers import CANDIDATE, HELD_OUT, NONE, NOT_SURE, PREDICTIONS
from embedstore.formats.index import Index
from embedstore.formats.store.extras import LAYERS
from embedstore.formats.store.labels import is_set_by_user
from embedstore.vectors import Indices, Vectors, with_columns

SCORES_AT_ONCE = 1 << 21  # in memory
OPEN_SET_SCORES = 512  # what the open-set rule is taken to add to each row's scores
ROWS_FOR_HINT = 16_384  # the first rows, from which the hint about --allow-none takes its sample
POOLING_SCALE = 4  # logits by which an image is behind when its weight in a group has fallen to 1 / e


class Ranking(NamedTuple):
    """The best k classes for each row."""

    classes: Indices  # [rows, k] positions in `Index.class_ids`, best first
    scores: Vectors  # [rows, k]
    probabilities: Vectors  # [rows, k]
    is_none: NDArray[np.bool_]  # [rows]: some background is nearer than every class, or --allow-none turns it away
    lineage_probabilities: Vectors  # [rows, depth] as for `Hierarchy`. Without a tree, the depth is 1.
    thresholds: Vectors  # [rows]: the probability from which an answer is accepted


class _Inputs(NamedTuple):
    """The vectors of images, or of groups."""

    embeddings: GroupVectors
    directions: GroupVectors | None  # of the layer vectors, if the index has a use for them
    has_layer: NDArray[np.bool_]


class _ExampleColumns(NamedTuple):
    """An index's labelled examples, as Arrow arrays."""

    content_hashes: pa.Array
    held_out: pa.Array
    user_labels: pa.Array  # null where the label was not a user's


def top_k(scores: Vectors, k: int) -> tuple[Vectors, Indices]:
    """Returns each row's k highest scores, best first, and their columns."""
    contiguous = np.ascontiguousarray(scores, np.float32)
    threads = faiss.omp_get_max_threads()
    # FAISS's idle threads would spin on the cores that NumPy's need for the next matrix multiplication.
    faiss.omp_set_num_threads(1)
    try:
        heap = faiss.ResultHeap(len(scores), int(k), keep_max=True)
        heap.heaps.addn(scores.shape[1], faiss.swig_ptr(contiguous))
        heap.finalize()
    finally:
        faiss.omp_set_num_threads(threads)
    return heap.D, heap.I


def candidate_lists(ids: pa.Array, classes: Indices, scores: Vectors, probabilities: Vectors) -> pa.ListArray:
    """Builds the column `top_k` from three [rows, k] arrays."""
    fields = [ids.take(classes.ravel()), pa.array(scores.ravel()), pa.array(probabilities.ravel())]
    candidates = pa.StructArray.from_arrays(fields, fields=list(CANDIDATE))
    offsets = np.arange(len(classes) + 1, dtype=np.int32) * classes.shape[1]
    return pa.ListArray.from_arrays(offsets, candidates)


class Ranker:
    """Ranks an index's classes for each vector, and decides whether to accept the best one.

    A softmax needs every score, and a FAISS index gives only the best. So there is one matrix multiplication, and
    FAISS's heaps pick from it. To answer stored rows, read them with `layer_columns` too.
    """

    kind = PREDICTIONS

    def __init__(self, index: Index, k: int, min_probability: float | None = None) -> None:
        check_count("top-k", k)
        check_fraction("min-probability", min_probability)
        self.index = index
        self.fitted = pa.array(index.fitted_on, pa.string())
        self._ids = pa.array(index.class_ids, pa.string())
        self.k = min(k, len(self._ids))
        self.layer_columns = [LAYERS.column] if index.layered else []

        backgrounds_last = np.argsort(index.background, kind="stable")
        self._scorer = PrototypeScorer(index, backgrounds_last)
        self._min_probability = min_probability
        self._hierarchy = Hierarchy(index) if index.tree else None
        self._open_set = OpenSetRule(index) if index.allow_none else None
        self._has_hinted = False

    def __call__(
        self,
        vectors: GroupVectors,
        layers: LayerColumn | None = None,
        starts: Indices | None = None,
        durations: Vectors | None = None,
    ) -> Ranking:
        """Ranks the classes for each of the embeddings [rows, dim] or, given `starts`, for each group of them."""
        inputs = _Inputs(vectors, None, np.zeros(len(vectors), bool))
        floats_per_row = len(self.index.ids)
        if self.index.layered and layers is not None and layers.null_count < len(layers):
            transform = self.index.layered.transform
            inputs = _Inputs(vectors, LayerDirections(layers, transform), np.asarray(layers.is_valid(), bool))
            floats_per_row += len(transform.centre)
        if self._open_set:
            floats_per_row += OPEN_SET_SCORES
        if starts is not None:
            inputs = self._pooled(inputs, starts, durations)

        step = max(1, SCORES_AT_ONCE // floats_per_row)
        spans = [slice(start, start + step) for start in range(0, max(1, len(inputs.embeddings)), step)]
        blocks = [self._rank(inputs, span) for span in spans]
        fields = [np.concatenate(field_blocks) for field_blocks in zip(*blocks, strict=True)]
        return Ranking(*fields)

    def answers(
        self,
        vectors: GroupVectors,
        layers: LayerColumn | None = None,
        starts: Indices | None = None,
        durations: Vectors | None = None,
    ) -> pa.Table:
        """Returns a row of answer columns for each image or, given `starts`, for each group."""
        ranking = self(vectors, layers, starts, durations)
        best_classes = ranking.classes[:, 0]
        best_probabilities = ranking.probabilities[:, 0]
        candidates = candidate_lists(self._ids, ranking.classes, ranking.scores, ranking.probabilities)
        accepted = (best_probabilities >= ranking.thresholds) & ~ranking.is_none
        columns = [self._ids.take(best_classes), ranking.scores[:, 0], best_probabilities, candidates, accepted]
        answers = pa.table(columns, schema=PREDICTIONS.answers)

        if self._open_set or self.index.background.any():
            reason_numbers = pa.array(ranking.is_none.astype(np.int8), mask=accepted)
            answers = with_columns(answers, reason=pa.array([NOT_SURE, NONE]).take(reason_numbers))
        if self._hierarchy:
            thresholds = ranking.thresholds[:, None]
            ancestors = self._hierarchy.first_confident(best_classes, ranking.lineage_probabilities, thresholds)
            positions = pa.array(ancestors, mask=(ancestors == NOWHERE) | ranking.is_none)
            answers = with_columns(answers, ancestor=pa.array(self._hierarchy.ids).take(positions))
        return answers

    def rows(self, stored: pa.Table, vectors: GroupVectors, starts: Indices | None = None) -> pa.Table:
        """Returns `stored` with the answer columns. Each row has one vector or, given `starts`, several."""
        if not self._has_hinted:
            self._has_hinted = True
            suggest_allow_none(self.index, vectors[:ROWS_FOR_HINT])
        example_positions = pc.index_in(stored["content_hash"], self._examples.content_hashes)
        user_labels = self._user_labels(stored)
        layers = per_image(stored, LAYERS.column)
        answers = self.answers(vectors, layers, starts, durations_of(stored))
        if layers is not None:
            stored = stored.drop_columns(LAYERS.column)
        return with_columns(
            stored,
            **dict(zip(answers.column_names, answers.columns, strict=True)),
            used_for_fit=pc.is_in(stored["content_hash"], self.fitted),
            user_label=user_labels,
            held_out=self._examples.held_out.take(example_positions),
        )

    def _pooled(self, images: _Inputs, starts: Indices, durations: Vectors | None) -> _Inputs:
        """Returns each group's weighted mean.

        An image counts for less the further its best class is behind that of its group's clearest image, so that a
        size chart among product photos has little say. A group has a layer vector if most of its weight has one.
        A video's frame counts instead for the seconds that it lasts, which `durations` gives.
        """
        best_scores = np.concatenate([self(block).scores[:, 0] for _, block in blocks_of(images.embeddings)])
        sizes = np.diff(starts, append=len(images.embeddings))
        best_in_group = np.maximum.reduceat(best_scores, starts).repeat(sizes)
        weights = np.exp((best_scores - best_in_group) / np.float32(POOLING_SCALE * self.index.temperature))
        if durations is not None:
            weights = np.where(np.isnan(durations), weights, durations).astype(np.float32)
        totals: Vectors = np.add.reduceat(weights, starts)
        embeddings = np.asarray(group_sums(images.embeddings, starts, weights) / totals[:, None], np.float32)

        layer_totals = np.add.reduceat(weights * images.has_layer, starts)
        directions = None
        if images.directions is not None:
            directions = group_sums(images.directions, starts, weights) / layer_totals.clip(min=1e-9)[:, None]
        return _Inputs(embeddings, directions, layer_totals >= totals / 2)

    def _user_labels(self, stored: pa.Table) -> pa.ChunkedArray:
        """Returns the label that a user gave each row in the store, or else when fitting the index."""
        labels = pc.if_else(is_set_by_user(stored["origin"]), stored["label"], None)
        examples = self._examples
        if not len(examples.content_hashes):
            return labels

        def example_labels(images: pa.Table) -> pa.Array:
            return examples.user_labels.take(pc.index_in(images["content_hash"], examples.content_hashes))

        return pc.coalesce(labels, match_per_group(stored, example_labels))

    @cached_property
    def _examples(self) -> _ExampleColumns:
        examples = self.index.examples
        user_labels = [example.label if example.by_user else None for example in examples.values()]
        return _ExampleColumns(
            content_hashes=pa.array(list(examples), pa.string()),
            held_out=pa.array([example._asdict() for example in examples.values()], HELD_OUT),
            user_labels=pa.array(user_labels, pa.string()),
        )

    def _rank(self, inputs: _Inputs, span: slice) -> Ranking:
        """Ranks one block of rows."""
        vectors = inputs.embeddings[span]
        directions = None if inputs.directions is None else inputs.directions[span]
        all_scores, temperatures, thresholds = self._scorer(vectors, directions, inputs.has_layer[span])
        if self._min_probability is not None:
            thresholds[:] = self._min_probability
        scores, background_scores = np.hsplit(all_scores, [len(self._ids)])
        top_scores, top_classes = top_k(scores, self.k)

        # The softmax is computed in place, because the scores are large.
        scores -= top_scores[:, :1]
        scores /= temperatures
        exponentials = np.exp(scores, out=scores)
        totals = exponentials.sum(1, keepdims=True)
        probabilities = np.exp((top_scores - top_scores[:, :1]) / temperatures) / totals

        if self._hierarchy:
            lineage_probabilities = self._hierarchy.lineage_probabilities(exponentials / totals)
        else:
            lineage_probabilities = probabilities[:, :1]
        is_none = background_scores.max(1, initial=-np.inf) > top_scores[:, 0]
        if self._open_set:
            is_none |= self._open_set.is_none(vectors)
        return Ranking(top_classes, top_scores, probabilities, is_none, lineage_probabilities, thresholds)
