"""Groups of vectors joined by a high cosine, without comparing every pair."""

import math
from typing import Any

import faiss
import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from embedstore.vectors import Indices

EXACT_UP_TO = 30_000  # rows, among which every pair is compared
PROBES = 4  # lists that each row is looked for in
BLOCK = 4096
TRAINING_ROWS_PER_LIST, ROUNDS = 24, 4


def near_groups(vectors: NDArray[np.floating], rows: Indices, threshold: float) -> Indices:
    """For each vector a number, which those among `rows` share if a chain of close pairs joins them.

    Past EXACT_UP_TO, rows are divided among 2√n inverted lists, and each is compared only with those in its nearest
    few: n^1.5 in all. `vectors` may be half precision, and mapped from disk.
    """
    index, blocks = _empty_index(vectors, rows), [rows[start : start + BLOCK] for start in range(0, len(rows), BLOCK)]
    links = [np.empty((2, 0), np.int64)]
    for block in blocks:  # each is looked for among those before it and itself, so a pair is met once
        matrix = vectors[block].astype(np.float32)
        index.add(matrix)
        limits, _, found = index.range_search(matrix, float(np.nextafter(np.float32(threshold), np.float32(0))))
        pairs = np.stack([np.repeat(block, np.diff(limits).astype(np.int64)), rows[found]])
        links.append(_thinned(pairs[:, pairs[0] != pairs[1]]))
    return _components(np.concatenate(links, axis=1), len(vectors))


def _empty_index(vectors: NDArray[np.floating], rows: Indices) -> Any:
    if len(rows) <= EXACT_UP_TO:
        return faiss.IndexFlatIP(vectors.shape[1])
    lists = 2 * math.isqrt(len(rows))
    index = faiss.index_factory(vectors.shape[1], f"IVF{lists},SQfp16", faiss.METRIC_INNER_PRODUCT)
    index.nprobe, index.by_residual, index.cp.niter, index.cp.min_points_per_centroid = PROBES, False, ROUNDS, 1
    chosen = np.random.default_rng(0).choice(rows, min(len(rows), lists * TRAINING_ROWS_PER_LIST), replace=False)
    index.train(vectors[np.sort(chosen)].astype(np.float32))
    return index


def _components(links: Indices, count: int) -> Indices:
    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


def _thinned(links: Indices) -> Indices:
    """The same groups with a link a row, since a thousand blank frames have a million among them."""
    if links.shape[1] <= BLOCK:
        return links
    rows, local = np.unique(links, return_inverse=True)
    groups = _components(local.reshape(links.shape), len(rows))
    return np.stack([rows, rows[np.unique(groups, return_index=True)[1]][groups]])
