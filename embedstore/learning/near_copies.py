"""Groups of vectors joined by a high cosine, without comparing every pair."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from embedstore.vectors import Indices, Vectors, unit

EXACT_UP_TO = 30_000  # rows, among which every pair is compared
PROBES = 4  # cells that each row is looked for in
BLOCK = 4096
TRAINING_ROWS_PER_CELL, ROUNDS = 24, 4


def near_groups(vectors: NDArray[np.floating], rows: Indices, threshold: float) -> Indices:
    """For each vector a number, which those among `rows` share if a chain of close pairs joins them.

    Past EXACT_UP_TO, rows are divided among √n cells by k-means, and each is compared only with those in its nearest
    few: n^1.5 in all. `vectors` may be half precision, and mapped from disk.
    """
    nearest = _nearest_cells(vectors, rows) if len(rows) > EXACT_UP_TO else np.zeros((len(rows), 1), np.int64)
    homes, visits = _members(nearest[:, 0]), _members(nearest.ravel())
    links = [np.empty((2, 0), np.int64)]
    for cell, residents in homes.items():
        for ours in _blocks(rows[residents]):
            matrix = vectors[ours].astype(np.float32)
            for theirs in _blocks(rows[visits[cell] // nearest.shape[1]]):
                i, j = np.nonzero(matrix @ vectors[theirs].astype(np.float32).T >= threshold)
                links.append(_thinned(np.stack([ours[i], theirs[j]])[:, ours[i] != theirs[j]]))
    return _components(np.concatenate(links, axis=1), len(vectors))


def _nearest_cells(vectors: NDArray[np.floating], rows: Indices) -> Indices:
    """[rows, PROBES], nearest first."""
    random, cells = np.random.default_rng(0), math.isqrt(len(rows))
    chosen = random.choice(rows, min(len(rows), cells * TRAINING_ROWS_PER_CELL), replace=False)
    sample: Vectors = vectors[np.sort(chosen)].astype(np.float32)
    centres = sample[random.choice(len(sample), cells, replace=False)]
    for _ in range(ROUNDS):
        for cell, members in _members((sample @ centres.T).argmax(1)).items():
            centres[cell] = unit(sample[members].sum(0))

    nearest = np.empty((len(rows), PROBES), np.int64)
    for start in range(0, len(rows), BLOCK):
        scores = vectors[rows[start : start + BLOCK]].astype(np.float32) @ centres.T
        for probe in range(PROBES):
            best = nearest[start : start + BLOCK, probe] = scores.argmax(1)
            scores[np.arange(len(scores)), best] = -np.inf
    return nearest


def _members(cells: Indices) -> dict[int, Indices]:
    order = np.argsort(cells, kind="stable")
    names, firsts = np.unique(cells[order], return_index=True)
    return dict(zip(names.tolist(), np.split(order, firsts[1:]), strict=True))


def _blocks(rows: Indices) -> Iterator[Indices]:
    return (rows[start : start + BLOCK] for start in range(0, len(rows), BLOCK))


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
