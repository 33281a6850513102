"""Nearest-prototype search."""

from dataclasses import dataclass

import faiss
import numpy as np
from numpy.typing import NDArray

from embedstore.formats.index import Index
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
    heap = faiss.ResultHeap(len(scores), k, keep_max=True)
    heap.heaps.addn(scores.shape[1], faiss.swig_ptr(contiguous := np.ascontiguousarray(scores, np.float32)))
    heap.finalize()
    del contiguous  # FAISS had only a pointer to it
    return heap.D, heap.I


class Ranker:
    """A softmax needs every score, and a FAISS index gives only the best. So there is one matrix multiplication,
    and FAISS's heaps pick from it."""

    def __init__(self, index: Index, k: int) -> None:
        order = np.argsort(index.background, kind="stable")  # the classes first
        self._prototypes, self._bias, self._classes = index.prototypes[order], index.bias[order], len(index.class_ids)
        self._temperature = np.float32(index.temperature)
        self.k = min(k, self._classes)

    def __call__(self, vectors: Vectors) -> Ranking:
        step = max(1, BLOCK // len(self._bias))
        blocks = [self._rank(vectors[start : start + step]) for start in range(0, max(1, len(vectors)), step)]
        return Ranking(
            *(np.concatenate(each) for each in zip(*(vars(block).values() for block in blocks), strict=True))
        )

    def _rank(self, vectors: Vectors) -> Ranking:
        everything = vectors @ self._prototypes.T
        everything += self._bias
        scores, backgrounds = np.hsplit(everything, [self._classes])
        best, classes = top_k(scores, self.k)
        scores -= best[:, :1]
        totals = np.exp(np.divide(scores, self._temperature, out=scores), out=scores).sum(1, keepdims=True)
        probabilities = np.exp((best - best[:, :1]) / self._temperature) / totals
        return Ranking(classes, best, probabilities, backgrounds.max(1, initial=-np.inf) > best[:, 0])
