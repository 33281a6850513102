"""Groups the vectors that are joined by a high cosine, without comparing every pair.

The groups are a union-find forest: in `parents`, each row points to an earlier row of its group, or to itself.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from embedstore.faiss_library import faiss
from embedstore.vectors import Indices, Vectors

MAX_EXACT_ROWS = 30_000  # up to so many rows, every pair is compared
PROBES = 4  # clusters that each row is looked for in
BLOCK_ROWS = 1024  # on each side of one comparison
TRAINING_ROWS_PER_CLUSTER = 24  # that k-means is run on
KMEANS_ROUNDS = 4


def near_groups(vectors: NDArray[np.floating], rows: Indices, threshold: float) -> tuple[Indices, Indices]:
    """Returns a group number for each vector. Those among `rows` share one if a chain of close pairs joins them.

    Also returns [pairs, 2]: each row that is in a close pair, with its closest partner.
    Past MAX_EXACT_ROWS, rows are divided among 2√n clusters, and each is compared only with those in its nearest few:
    n^1.5 in all. `vectors` may be half precision, and mapped from disk. No other pair outlives its block.
    """
    parents = np.arange(len(vectors))
    partners = np.full(len(vectors), -1)
    best_cosines = np.full(len(vectors), -np.inf, np.float32)
    for block, other_block, cosines in _comparisons(vectors, rows):
        is_close = (cosines >= threshold) & (block[:, None] != other_block)
        if not is_close.any():
            continue
        left = _roots(parents, block)
        right = _roots(parents, other_block)
        left_positions, right_positions = np.nonzero(is_close & (left[:, None] != right))
        _join(parents, left[left_positions], right[right_positions])

        cosines[~is_close] = -np.inf
        for these, those, matrix in ((block, other_block, cosines), (other_block, block, cosines.T)):
            is_closer = matrix.max(axis=1) > best_cosines[these]
            partners[these[is_closer]] = those[matrix[is_closer].argmax(axis=1)]
            best_cosines[these[is_closer]] = matrix[is_closer].max(axis=1)
    paired = np.flatnonzero(partners >= 0)
    return _roots(parents, np.arange(len(parents))), np.column_stack([paired, partners[paired]])


def connected_groups(count: int, pairs: Indices) -> Indices:
    """Returns for each of `count` rows the first row that a chain of these [pairs, 2] joins it to."""
    parents = np.arange(count)
    _join(parents, pairs[:, 0], pairs[:, 1])
    return _roots(parents, np.arange(count))


def _comparisons(vectors: NDArray[np.floating], rows: Indices) -> Iterator[tuple[Indices, Indices, Vectors]]:
    """Yields two blocks of rows at a time, with their cosines."""
    if len(rows) <= MAX_EXACT_ROWS:
        plan = ((block, rows[rows >= block[0]]) for block in _blocks(rows))  # earlier rows are done
    else:
        plan = ((block, probing) for members, probing in _clusters(vectors, rows) for block in _blocks(members))
    for block, others in plan:
        block_vectors = vectors[block].astype(np.float32)
        for other_block in _blocks(others):
            yield block, other_block, block_vectors @ vectors[other_block].astype(np.float32).T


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
