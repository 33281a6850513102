"""Each vector's nearest others. In a collection of any size, most are of its own class."""

import numpy as np

from embedstore.vectors import Indices, Vectors

NEIGHBOURS = 10
BLOCK = 1024


def nearest_neighbours(centred: Vectors) -> Indices:
    """[rows, NEIGHBOURS], by the cosine about the collection's centre. Fewer if there are not so many rows."""
    directions = centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(min=1e-9)
    count, found = max(1, min(NEIGHBOURS, len(centred) - 1)), []
    for start in range(0, len(directions), BLOCK):
        likeness = directions[start : start + BLOCK] @ directions.T
        np.fill_diagonal(likeness[:, start:], -np.inf)
        found.append(np.argpartition(likeness, -count)[:, -count:].copy())
    return np.concatenate(found)
