"""Groups of vectors joined by a high cosine, without comparing every pair."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from embedstore.faiss_library import faiss
from embedstore.vectors import Indices

EXACT_UP_TO = 30_000  # rows, among which every pair is compared
PROBES = 4  # clusters that each row is looked for in
BLOCK = 1024  # rows on each side of one comparison
TRAINING_ROWS_PER_CLUSTER, ROUNDS = 24, 4


def near_groups(vectors: NDArray[np.floating], rows: Indices, threshold: float) -> Indices:
    """For each vector a number, which those among `rows` share if a chain of close pairs joins them.

    Past EXACT_UP_TO, rows are divided among 2√n clusters, and each is compared only with those in its nearest few:
    n^1.5 in all. `vectors` may be half precision, and mapped from disk. No pair outlives its block.
    """
    groups = np.arange(len(vectors))  # each row points to an earlier one of its group, or to itself
    for members, visitors in [(rows, rows)] if len(rows) <= EXACT_UP_TO else _clusters(vectors, rows):
        for own in _blocks(members):
            ours = vectors[own].astype(np.float32)
            for others in _blocks(visitors[visitors >= own[0]] if members is visitors else visitors):
                left, right = _roots(groups, own), _roots(groups, others)
                is_new = (ours @ vectors[others].astype(np.float32).T >= threshold) & (left[:, None] != right)
                _join(groups, *(side[found] for side, found in zip((left, right), np.nonzero(is_new), strict=True)))
    return _roots(groups, np.arange(len(groups)))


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


def _roots(groups: Indices, rows: Indices) -> Indices:
    roots = groups[rows]
    while (roots != (above := groups[roots])).any():
        roots = above
    groups[rows] = roots
    return roots


def _join(groups: Indices, left: Indices, right: Indices) -> None:
    """Each round hangs every root that has a lower partner below the lowest."""
    while len(left):
        np.minimum.at(groups, np.maximum(left, right), np.minimum(left, right))
        left, right = _roots(groups, left), _roots(groups, right)
        left, right = left[left != right], right[left != right]
