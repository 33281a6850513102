"""Nearest-prototype search."""

from dataclasses import dataclass

import faiss
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from embedstore.errors import EmbedstoreError, check_count
from embedstore.formats.index import Index
from embedstore.formats.predictions import CANDIDATE, ONE_CLASS
from embedstore.vectors import Indices, Vectors

BLOCK = 1 << 21  # scores in memory at once


@dataclass(frozen=True)
class Ranking:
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

    schema = ONE_CLASS

    def __init__(self, index: Index, k: int, min_probability: float | None = None) -> None:
        check_count("top-k", k)
        if min_probability is not None and not 0 <= min_probability <= 1:
            raise EmbedstoreError(f"min-probability is {min_probability}. Expected a number from 0 to 1.")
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
        return pa.table([*best, candidates, accepted], schema=ONE_CLASS)

    def __call__(self, vectors: Vectors) -> Ranking:
        step = max(1, BLOCK // len(self._bias))
        blocks = [self._rank(vectors[start : start + step]) for start in range(0, max(1, len(vectors)), step)]
        return Ranking(
            *(np.concatenate(each) for each in zip(*(vars(block).values() for block in blocks), strict=True))
        )

    def _rank(self, vectors: Vectors) -> Ranking:
        everything = vectors @ self._prototypes.T
        everything += self._bias
        scores, backgrounds = np.hsplit(everything, [len(self._ids)])
        best, classes = top_k(scores, self.k)
        scores -= best[:, :1]
        totals = np.exp(np.divide(scores, self._temperature, out=scores), out=scores).sum(1, keepdims=True)
        probabilities = np.exp((best - best[:, :1]) / self._temperature) / totals
        return Ranking(classes, best, probabilities, backgrounds.max(1, initial=-np.inf) > best[:, 0])
