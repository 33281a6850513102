"""Nearest-prototype search."""

from dataclasses import dataclass
from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray

from embedstore.index.prototypes import Index
from embedstore.vectors import Indices, Vectors

GPU_MAX_K = 2048
BLOCK = 1 << 22  # scores in memory at once


@dataclass(frozen=True)
class Ranking:
    classes: Indices  # [rows, k] positions in `Index.class_ids`, best first
    scores: Vectors  # [rows, k]
    probabilities: Vectors  # [rows, k]
    in_background: NDArray[np.bool_]  # [rows]: some background is nearer than every class


def flat_index(vectors: Vectors, k: int) -> Any:
    """Exact inner-product search, on a GPU wherever this FAISS build has one."""
    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors)
    return faiss.index_cpu_to_all_gpus(index, ngpu=1) if faiss.get_num_gpus() and k <= GPU_MAX_K else index


class Ranker:
    def __init__(self, index: Index, k: int) -> None:
        # A bias is one more dimension, in which every image has a 1.
        self._biased = bool(index.bias.any())
        rows = np.column_stack([index.prototypes, index.bias]) if self._biased else index.prototypes
        self._classes, self._backgrounds = rows[~index.background], rows[index.background]
        self._temperature = np.float32(index.temperature)
        self.k = min(k, len(self._classes))
        self._index = flat_index(self._classes, self.k)

    def __call__(self, vectors: Vectors) -> Ranking:
        if self._biased:
            vectors = np.column_stack([vectors, np.ones(len(vectors), np.float32)])
        scores, classes = self._index.search(vectors, self.k)
        weights = np.exp((scores - scores[:, :1]) / self._temperature)
        totals = weights.sum(1) if self.k == len(self._classes) else self._denominators(vectors)
        in_background = (vectors @ self._backgrounds.T).max(1, initial=-np.inf) > scores[:, 0]
        return Ranking(classes, scores, weights / totals[:, None], in_background)

    def _denominators(self, vectors: Vectors) -> Vectors:
        """The softmax's sum over every class, relative to the best one. Asking FAISS for all of them is far slower."""
        step, totals = max(1, BLOCK // len(self._classes)), []
        scaled = (self._classes / self._temperature).T
        for start in range(0, len(vectors), step):
            logits = vectors[start : start + step] @ scaled
            logits -= logits.max(1, keepdims=True)
            totals.append(np.exp(logits, out=logits).sum(1))
        return np.concatenate(totals)
