"""Groups the vectors that are joined by a high cosine, without comparing every pair.

The groups are a union-find forest: in `parents`, each row points to an earlier row of its group, or to itself.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from embedstore.faiss_library import faiss
from embedstore.vectors import Indices

MAX_EXACT_ROWS = 30_000  # up to so many rows, every pair is compared
PROBES = 4  # clusters that each row is looked for in
BLOCK_ROWS = 1024  # on each side of one comparison
TRAINING_ROWS_PER_CLUSTER = 24  # that k-means is run on
KMEANS_ROUNDS = 4


def near_groups(vectors: NDArray[np.floating], rows: Indices, threshold: float) -> Indices:
    """Returns a group number for each vector. Those among `rows` share one if a chain of close pairs joins them.

    Past MAX_EXACT_ROWS, rows are divided among 2√n clusters, and each is compared only with those in its nearest few:
    n^1.5 in all. `vectors` may be half precision, and mapped from disk. No pair outlives its block.
    """
    parents = np.arange(len(vectors))
    if len(rows) <= MAX_EXACT_ROWS:
        for block in _blocks(rows):
            _join_close_pairs(parents, vectors, block, rows[rows >= block[0]], threshold)  # earlier rows are done
    else:
        for members, probing_rows in _clusters(vectors, rows):
            for block in _blocks(members):
                _join_close_pairs(parents, vectors, block, probing_rows, threshold)
    return _roots(parents, np.arange(len(parents)))


def _join_close_pairs(
    parents: Indices, vectors: NDArray[np.floating], block: Indices, others: Indices, threshold: float
) -> None:
    """Joins the group of each row in `block` with those of the `others` that are close to it."""
    block_vectors = vectors[block].astype(np.float32)
    for other_block in _blocks(others):
        left = _roots(parents, block)
        right = _roots(parents, other_block)
        is_close = block_vectors @ vectors[other_block].astype(np.float32).T >= threshold
        left_positions, right_positions = np.nonzero(is_close & (left[:, None] != right))
        _join(parents, left[left_positions], right[right_positions])


def _clusters(vectors: NDArray[np.floating], rows: Indices) -> Iterator[tuple[Indices, Indices]]:
    """Yields for each cluster the rows that are nearest to it, and those that have it among their PROBES nearest."""
    count = 2 * math.isqrt(len(rows))
    kmeans = faiss.Kmeans(vectors.shape[1], count, niter=KMEANS_ROUNDS, spherical=True, min_points_per_centroid=1)
    training_size = min(len(rows), count * TRAINING_ROWS_PER_CLUSTER)
    training_rows = np.random.default_rng(0).choice(rows, training_size, replace=False)
    kmeans.train(vectors[np.sort(training_rows)].astype(np.float32))

    # [rows * PROBES]: each row's clusters, the nearest first.
    probed = np.concatenate([kmeans.index.search(vectors[block], PROBES)[1] for block in _blocks(rows)]).ravel()
    cluster_ends = np.bincount(probed).cumsum()
    for positions in np.split(np.argsort(probed, kind="stable"), cluster_ends[:-1]):
        probing_rows = rows[positions // PROBES]
        is_nearest = positions % PROBES == 0
        yield probing_rows[is_nearest], probing_rows


def _blocks(rows: Indices) -> list[Indices]:
    return [rows[start : start + BLOCK_ROWS] for start in range(0, len(rows), BLOCK_ROWS)]


def _roots(parents: Indices, rows: Indices) -> Indices:
    """Returns the first row of each row's group, and points the rows straight at it."""
    roots = parents[rows]
    while (roots != (above := parents[roots])).any():
        roots = above
    parents[rows] = roots
    return roots


def _join(parents: Indices, left: Indices, right: Indices) -> None:
    """Merges the groups of pairs of roots. Each round hangs every root that has a lower partner below the lowest."""
    while len(left):
        np.minimum.at(parents, np.maximum(left, right), np.minimum(left, right))
        left, right = _roots(parents, left), _roots(parents, right)
        is_apart = left != right
        left, right = left[is_apart], right[is_apart]
