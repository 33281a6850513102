"""Nearest-prototype search."""

from functools import cached_property
from typing import NamedTuple

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedstore.errors import check_count, check_share
from embedstore.formats.answers import CANDIDATE, HELD_OUT, PREDICTIONS
from embedstore.formats.index import Index
from embedstore.formats.store.labels import is_users
from embedstore.vectors import Indices, Vectors, from_column, with_columns

BLOCK = 1 << 21  # scores in memory at once


class Ranking(NamedTuple):
    classes: Indices  # [rows, k] positions in `Index.class_ids`, best first
    scores: Vectors  # [rows, k]
    probabilities: Vectors  # [rows, k]
    in_background: NDArray[np.bool_]  # [rows]: some background is nearer than every class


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
        self.index = index
        order = np.argsort(index.background, kind="stable")  # the classes first
        self._prototypes, self._bias = index.prototypes[order], index.bias[order]
        self._ids, self._temperature = pa.array(index.class_ids, pa.string()), np.float32(index.temperature)
        self._threshold = index.min_probability if min_probability is None else min_probability
        self.k = min(k, len(self._ids))

    def answers(self, vectors: Vectors) -> pa.Table:
        found = self(vectors)
        best = [self._ids.take(found.classes[:, 0]), found.scores[:, 0], found.probabilities[:, 0]]
        candidates = candidate_lists(self._ids, found.classes, found.scores, found.probabilities)
        accepted = (found.probabilities[:, 0] >= self._threshold) & ~found.in_background
        return pa.table([*best, candidates, accepted], schema=PREDICTIONS.answers)

    def rows(self, stored: pa.Table) -> pa.Table:
        """The store's rows, with the columns of PREDICTIONS."""
        fitted, contents, held_out, taught = self._examples
        example, own = (
            pc.index_in(stored["content_hash"], contents),
            pc.if_else(is_users(stored["origin"]), stored["label"], None),
        )
        answers = self.answers(from_column(stored["embedding"]))
        return with_columns(
            stored,
            **dict(zip(answers.column_names, answers.columns, strict=True)),
            used_for_fit=pc.is_in(stored["content_hash"], fitted),
            user_label=pc.coalesce(own, taught.take(example)),
            held_out=held_out.take(example),
        )

    @cached_property
    def _examples(self) -> list[pa.Array]:
        examples = self.index.examples
        taught = pa.array([each.label if each.by_user else None for each in examples.values()], pa.string())
        contents = [pa.array(list(each), pa.string()) for each in (self.index.fitted_on, examples)]
        return [*contents, pa.array([each._asdict() for each in examples.values()], HELD_OUT), taught]

    def __call__(self, vectors: Vectors) -> Ranking:
        step = max(1, BLOCK // len(self._bias))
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
        return Ranking(classes, best, probabilities, backgrounds.max(1, initial=-np.inf) > best[:, 0])
