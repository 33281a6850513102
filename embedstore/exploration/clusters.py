"""Clusters a sample of vectors, without having to be told the number of groups.

The constants were chosen on steel defects, textures, groceries and small photos, and CLEARER on dog breeds.
`pipelines.piles` measures them on other sets too.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform

from embedstore.learning.pca import directions_of, reduced_directions
from embedstore.vectors import Indices, Vectors, unit

MAX_LINKED_ROWS = 4000  # rows whose every pair is compared, to build Ward's tree
DIMENSIONS = 128  # in which they are compared
KMEANS_ROUNDS = 8  # on all the rows, starting from the tree's groups

# Choosing the number of groups
MAX_GROUPS = 250
ROWS_PER_GROUP = 5  # a small sample gets fewer groups, so that they have at least this mean size
COUNT_PENALTY = 0.02  # is taken from the silhouette for each factor of e in the number of groups
# Most collections split into two or three best, which tells nobody anything. So few groups must stand well apart.
FEW_GROUPS = 8  # fewer than this are few
WELL_APART = 0.25  # the silhouette that they then need
# Two groups are easier to merge than one is to split. So a much finer cut wins if it is nearly as good, and clear.
MUCH_FINER = 1.25  # times as many groups
NEARLY_AS_GOOD = 0.03  # of silhouette may be lost
CLEAR = 0.2  # the silhouette that it needs,
CLEARER = 1.5  # or this many times the best of COARSE_CUTS, as among dog breeds, which all overlap
COARSE_CUTS = (8, 12, 16)


def cluster(vectors: Vectors, count: int | None) -> tuple[Vectors, Indices]:
    """Returns unit-length centres [groups, dim], largest group first, and each row's group. No group is empty.

    Ward's tree is cut into `count` groups, or else where the silhouette is best. Then k-means refines them.
    """
    directions = reduced_directions(vectors[:MAX_LINKED_ROWS], vectors.mean(0), DIMENSIONS)
    distances = np.sqrt((2 - 2 * directions @ directions.T).clip(min=0))
    np.fill_diagonal(distances, 0)
    tree = linkage(squareform(distances, checks=False), "ward")
    groups = _cut(tree, count or _best_count(tree, distances))

    for _ in range(KMEANS_ROUNDS):
        _, renumbered = np.unique(groups, return_inverse=True)  # which leaves out the groups that became empty
        centres = unit(sum_by_group(vectors[: len(groups)], renumbered))  # at first only the linked rows have a group
        groups = (vectors @ centres.T).argmax(1)
    sizes = np.bincount(groups, minlength=len(centres))
    largest_first = np.argsort(-sizes, kind="stable")
    return centres[largest_first[: np.count_nonzero(sizes)]], largest_first.argsort()[groups]


def sum_by_group(rows: Vectors, groups: Indices, count: int = 0) -> Vectors:
    """Returns the sum of each group's rows. `count` is the number of groups, if the last ones may be empty."""
    is_member = np.arange(count or groups.max() + 1)[:, None] == groups  # [groups, rows]
    return np.asarray(is_member.astype(np.float32) @ rows)


def typicality(vectors: Vectors, groups: Indices) -> Vectors:
    """Returns the cosine between each row and its group, about the centre of all the rows."""
    directions = directions_of(vectors - vectors.mean(0))
    group_directions = directions_of(sum_by_group(directions, groups))
    return np.asarray(np.einsum("rd,rd->r", directions, group_directions[groups]))


def _cut(tree: NDArray[np.float64], count: int) -> Indices:
    """Returns each row's group, numbered from 0, when the tree is cut into at most `count`."""
    return np.asarray(fcluster(tree, count, "maxclust") - 1)


def _best_count(tree: NDArray[np.float64], distances: Vectors) -> int:
    """Returns the number of groups with the best silhouette, or a much higher number that is nearly as good."""

    @cache
    def silhouette(count: int) -> float:
        return _silhouette(distances, _cut(tree, count))

    def merit(count: int) -> float:
        group_count = _cut(tree, count).max() + 1
        score = float(silhouette(count) - COUNT_PENALTY * np.log(group_count))
        if group_count < FEW_GROUPS and silhouette(count) < WELL_APART:
            score -= 1
        return score

    rows = len(distances)
    max_count = max(min(FEW_GROUPS, rows // 3), min(MAX_GROUPS, rows // ROWS_PER_GROUP), 2)
    coarse_counts = np.unique(np.geomspace(2, max_count, 40).round().astype(int))
    rough_count = max(coarse_counts, key=merit)
    fine_counts = range(max(2, rough_count - 5), min(max_count, rough_count + 5) + 1)
    best_count = max(fine_counts, key=merit)

    clear = min(CLEAR, CLEARER * max(map(silhouette, COARSE_CUTS)))
    needed = max(clear, silhouette(best_count) - NEARLY_AS_GOOD)
    finer_counts = coarse_counts[coarse_counts >= MUCH_FINER * best_count]
    return max((int(count) for count in finer_counts if silhouette(count) >= needed), default=best_count)


def _silhouette(distances: Vectors, groups: Indices) -> float:
    """Returns the mean silhouette: how much nearer rows are to their group than to the next one, from -1 to 1."""
    sizes = np.bincount(groups)
    if len(sizes) == 1:
        return 0
    totals = sum_by_group(distances, groups)  # [groups, rows]
    member_cells = (groups, np.arange(len(groups)))
    within = totals[member_cells] / (sizes[groups] - 1).clip(min=1)
    means = totals / sizes[:, None]
    means[member_cells] = np.inf
    between = means.min(0)
    silhouettes = (between - within) / np.maximum(between, within).clip(min=1e-9)
    silhouettes[sizes[groups] == 1] = 0
    return float(silhouettes.mean())
