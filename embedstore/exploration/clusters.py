"""The groups that a sample of vectors falls into, without being told how many."""

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from embedstore.vectors import Indices, Vectors, unit

LINKED, DIMENSIONS, ROUNDS = 4000, 128, 8  # rows whose every pair is compared; of those; of k-means on all rows
MOST_GROUPS, ROWS_PER_GROUP = 250, 12
# Most collections split into two or three best, which tells nobody anything. So few must stand well apart.
FEW, WELL_APART, COST = 8, 0.25, 0.03  # the last two are silhouettes, and COST is for each factor of e in the count
ODD = 0.3  # an image fits no group if its cosine to its own, about the sample's centre, is below this


def centres_of(vectors: Vectors, count: int | None) -> Vectors:
    """Unit-length [groups, dim], largest group first. Ward's tree is cut where the silhouette is best."""
    some = vectors[:LINKED] - vectors.mean(0)
    some = _directions(some @ np.linalg.eigh(some.T @ some)[1][:, -DIMENSIONS:])
    distances = np.sqrt((2 - 2 * some @ some.T).clip(min=0))
    np.fill_diagonal(distances, 0)
    tree = linkage(squareform(distances, checks=False), "ward")

    def cut(count: int) -> Indices:
        return np.asarray(fcluster(tree, count, "maxclust") - 1)

    def merit(count: int) -> float:
        groups = cut(count)
        silhouette, found = _silhouette(distances, groups), groups.max() + 1
        return float(silhouette - COST * np.log(found) - (found < FEW and silhouette < WELL_APART))

    most = max(min(FEW, len(some) // 3), min(MOST_GROUPS, len(some) // ROWS_PER_GROUP), 2)
    if not count:
        roughly = max(np.unique(np.geomspace(2, most, 40).round().astype(int)), key=merit)
        count = max(range(max(2, roughly - 5), min(most, roughly + 5) + 1), key=merit)
    groups = cut(count)
    for _ in range(ROUNDS):
        centres = unit(sums_of(vectors[: len(groups)], np.unique(groups, return_inverse=True)[1]))
        groups = (vectors @ centres.T).argmax(1)
    sizes = np.bincount(groups, minlength=len(centres))
    return centres[np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]]


def sums_of(rows: Vectors, groups: Indices, count: int = 0) -> Vectors:
    return np.asarray((np.arange(count or groups.max() + 1)[:, None] == groups).astype(np.float32) @ rows)


def fit_of(vectors: Vectors, groups: Indices) -> Vectors:
    """How typical each row is of its group: see ODD."""
    centred = _directions(vectors - vectors.mean(0))
    return np.asarray(np.einsum("rd,rd->r", centred, _directions(sums_of(centred, groups))[groups]))


def _directions(rows: Vectors) -> Vectors:
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-9))


def _silhouette(distances: Vectors, groups: Indices) -> float:
    sizes, totals, own = np.bincount(groups), sums_of(distances, groups), (groups, np.arange(len(groups)))
    if len(sizes) == 1:
        return 0
    within, means = totals[own] / (sizes[groups] - 1).clip(min=1), totals / sizes[:, None]
    means[own] = np.inf
    between = means.min(0)
    return float(((between - within) / np.maximum(between, within).clip(min=1e-9) * (sizes[groups] > 1)).mean())
