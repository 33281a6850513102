"""Nearest-prototype search."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedstore.classification.group_by import GroupVectors, blocks_of, group_sums, matched_per_group
from embedstore.classification.hierarchy import NOWHERE, Hierarchy
from embedstore.classification.open_set import OpenSetRule, hint_at_none
from embedstore.errors import check_count, check_share
from embedstore.faiss_library import faiss
from embedstore.formats.answers import CANDIDATE, HELD_OUT, NONE, NOT_SURE, PREDICTIONS
from embedstore.formats.index import Index
from embedstore.formats.store.labels import is_users
from embedstore.vectors import Indices, Vectors, with_columns

BLOCK = 1 << 21  # scores in memory at once
ROWS_FOR_HINT = 16_384
DOUBT = 4  # logits by which an image is behind when its weight in a group has fallen to 1 / e


class Ranking(NamedTuple):
    classes: Indices  # [rows, k] positions in `Index.class_ids`, best first
    scores: Vectors  # [rows, k]
    probabilities: Vectors  # [rows, k]
    is_none: NDArray[np.bool_]  # [rows]: some background is nearer than every class, or --allow-none turns it away
    sums: Vectors  # [rows, depth] as for `Hierarchy`. Without a tree, the depth is 1.


def top_k(scores: Vectors, k: int) -> tuple[Vectors, Indices]:
    """Each row's k highest scores, best first, and their columns."""
    contiguous, threads = np.ascontiguousarray(scores, np.float32), faiss.omp_get_max_threads()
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
    """The column `top_k`, from three [rows, k]."""
    flat = [ids.take(classes.ravel()), pa.array(scores.ravel()), pa.array(probabilities.ravel())]
    starts = np.arange(len(classes) + 1, dtype=np.int32) * classes.shape[1]
    return pa.ListArray.from_arrays(starts, pa.StructArray.from_arrays(flat, fields=list(CANDIDATE)))


class Ranker:
    """A softmax needs every score, and a FAISS index gives only the best. So there is one matrix multiplication,
    and FAISS's heaps pick from it."""

    kind = PREDICTIONS

    def __init__(self, index: Index, k: int, min_probability: float | None = None) -> None:
        check_count("top-k", k)
        check_share("min-probability", min_probability)
        self.index, self.fitted = index, pa.array(index.fitted_on, pa.string())
        order = np.argsort(index.background, kind="stable")  # the classes first
        self._prototypes, self._bias = index.prototypes[order], index.bias[order]
        self._ids, self._temperature = pa.array(index.class_ids, pa.string()), np.float32(index.temperature)
        self._threshold = index.min_probability if min_probability is None else min_probability
        self._climber = Hierarchy(index) if index.tree else None
        self._belonging, self._has_hinted = OpenSetRule(index) if index.allow_none else None, False
        self.k = min(k, len(self._ids))

    def answers(self, vectors: Vectors) -> pa.Table:
        found = self(vectors)
        best = [self._ids.take(found.classes[:, 0]), found.scores[:, 0], found.probabilities[:, 0]]
        candidates = candidate_lists(self._ids, found.classes, found.scores, found.probabilities)
        accepted = (found.probabilities[:, 0] >= self._threshold) & ~found.is_none
        answers = pa.table([*best, candidates, accepted], schema=PREDICTIONS.answers)
        if self._belonging or self.index.background.any():
            reasons = pa.array([NOT_SURE, NONE]).take(pa.array(found.is_none.astype(np.int8), mask=accepted))
            answers = with_columns(answers, reason=reasons)
        if not self._climber:
            return answers
        reached = self._climber.reached(found.classes[:, 0], found.sums, self._threshold)
        ancestors = pa.array(self._climber.ids).take(pa.array(reached, mask=(reached == NOWHERE) | found.is_none))
        return with_columns(answers, ancestor=ancestors)

    def rows(self, stored: pa.Table, vectors: GroupVectors, starts: Indices | None = None) -> pa.Table:
        if not self._has_hinted:
            self._has_hinted = True
            hint_at_none(self.index, vectors[:ROWS_FOR_HINT])
        contents, held_out, taught = self._examples
        example = pc.index_in(stored["content_hash"], contents)
        own = pc.if_else(is_users(stored["origin"]), stored["label"], None)
        if len(contents):
            fitted_on = matched_per_group(
                stored, lambda images: taught.take(pc.index_in(images["content_hash"], contents))
            )
            own = pc.coalesce(own, fitted_on)
        answers = self.answers(vectors[:] if starts is None else self.pooled(vectors, starts))
        return with_columns(
            stored,
            **dict(zip(answers.column_names, answers.columns, strict=True)),
            used_for_fit=pc.is_in(stored["content_hash"], self.fitted),
            user_label=own,
            held_out=held_out.take(example),
        )

    def pooled(self, vectors: GroupVectors, starts: Indices) -> Vectors:
        """Each group's mean. An image counts for less the further its best class is behind that of its group's
        clearest image, so that a size chart among product photos has little say."""
        best = np.concatenate([self(block).scores[:, 0] for _, block in blocks_of(vectors)])
        sizes = np.diff(starts, append=len(vectors))
        weights = np.exp((best - np.maximum.reduceat(best, starts).repeat(sizes)) / (DOUBT * self._temperature))
        return np.asarray(group_sums(vectors, starts, weights) / np.add.reduceat(weights, starts)[:, None])

    @cached_property
    def _examples(self) -> list[pa.Array]:
        examples = self.index.examples
        taught = pa.array([each.label if each.by_user else None for each in examples.values()], pa.string())
        held_out = pa.array([each._asdict() for each in examples.values()], HELD_OUT)
        return [pa.array(list(examples), pa.string()), held_out, taught]

    def __call__(self, vectors: Vectors) -> Ranking:
        step = max(1, BLOCK // (len(self._bias) + 512 * self.index.allow_none))
        blocks = [self._rank(vectors[start : start + step]) for start in range(0, max(1, len(vectors)), step)]
        return Ranking(*map(np.concatenate, zip(*blocks, strict=True)))

    def _rank(self, vectors: Vectors) -> Ranking:
        everything = vectors @ self._prototypes.T
        everything += self._bias
        scores, backgrounds = np.hsplit(everything, [len(self._ids)])
        best, classes = top_k(scores, self.k)
        scores -= best[:, :1]
        totals = np.exp(np.divide(scores, self._temperature, out=scores), out=scores).sum(1, keepdims=True)
        probabilities = np.exp((best - best[:, :1]) / self._temperature) / totals
        sums = self._climber.sums(scores / totals) if self._climber else probabilities[:, :1]
        is_none = backgrounds.max(1, initial=-np.inf) > best[:, 0]
        if self._belonging:
            is_none |= self._belonging.is_none(vectors)
        return Ranking(classes, best, probabilities, is_none, sums)
