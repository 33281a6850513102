"""Groups of vectors joined by a high cosine, without comparing every pair."""

import math
from collections.abc import Iterator

import faiss
import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from embedstore.vectors import Indices

EXACT_UP_TO = 30_000  # rows, among which every pair is compared
PROBES = 4  # clusters that each row is looked for in
BLOCK = 4096
TRAINING_ROWS_PER_CLUSTER, ROUNDS = 24, 4


def near_groups(vectors: NDArray[np.floating], rows: Indices, threshold: float) -> Indices:
    """For each vector a number, which those among `rows` share if a chain of close pairs joins them.

    Past EXACT_UP_TO, rows are divided among 2√n clusters, and each is compared only with those in its nearest few:
    n^1.5 in all. `vectors` may be half precision, and mapped from disk. One cluster at a time is in memory.
    """
    links, bar = [np.empty((2, 0), np.int64)], float(np.nextafter(np.float32(threshold), np.float32(0)))
    for members, visitors in [(rows, rows)] if len(rows) <= EXACT_UP_TO else _clusters(vectors, rows):
        index = faiss.IndexFlatIP(vectors.shape[1])
        index.add(vectors[members].astype(np.float32))
        for block in _blocks(visitors):
            limits, _, found = index.range_search(vectors[block].astype(np.float32), bar)
            pairs = np.stack([np.repeat(block, np.diff(limits).astype(np.int64)), members[found]])
            links.append(_thinned(pairs[:, pairs[0] != pairs[1]]))
    return _components(np.concatenate(links, axis=1), len(vectors))


def _clusters(vectors: NDArray[np.floating], rows: Indices) -> Iterator[tuple[Indices, Indices]]:
    """For each, the rows that are nearest to it, and those that have it among their PROBES nearest."""
    count = 2 * math.isqrt(len(rows))
    means = faiss.Kmeans(vectors.shape[1], count, niter=ROUNDS, spherical=True, min_points_per_centroid=1)
    chosen = np.random.default_rng(0).choice(rows, min(len(rows), count * TRAINING_ROWS_PER_CLUSTER), replace=False)
    means.train(vectors[np.sort(chosen)].astype(np.float32))
    nearest = np.concatenate([means.index.search(vectors[block], PROBES)[1] for block in _blocks(rows)]).ravel()
    for places in np.split(np.argsort(nearest, kind="stable"), np.bincount(nearest).cumsum()[:-1]):
        visitors, rank = rows[places // PROBES], places % PROBES
        yield visitors[rank == 0], visitors


def _blocks(rows: Indices) -> list[Indices]:
    return [rows[start : start + BLOCK] for start in range(0, len(rows), BLOCK)]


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
