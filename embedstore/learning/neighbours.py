"""Finds each vector's nearest neighbours. In a collection of any size, most of them are of its class."""

import numpy as np

from embedstore.classification.ranker import top_k
from embedstore.learning.pca import directions_of
from embedstore.vectors import Indices, Vectors

NEIGHBOURS = 10  # for each row
BLOCK_ROWS = 512  # that are compared with all rows at a time


def nearest_neighbours(vectors: Vectors) -> Indices:
    """Returns [rows, NEIGHBOURS] by the cosine about the collection's centre, or fewer if there are too few rows."""
    if len(vectors) == 1:
        return np.zeros((1, 1), np.int64)  # a single row is its own neighbour
    directions = directions_of(vectors - vectors.mean(0))
    count = min(NEIGHBOURS, len(vectors) - 1)
    blocks = []
    for start in range(0, len(vectors), BLOCK_ROWS):
        cosines = directions[start : start + BLOCK_ROWS] @ directions.T  # NumPy does this faster than `faiss.knn`
        np.fill_diagonal(cosines[:, start:], -np.inf)
        _, nearest = top_k(cosines, count)
        blocks.append(nearest)
    return np.concatenate(blocks)
