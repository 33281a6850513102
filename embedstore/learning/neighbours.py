"""Finds each vector's nearest neighbours. In a collection of any size, most of them are of its class."""

import numpy as np

from embedstore.faiss_library import faiss
from embedstore.learning.pca import directions_of
from embedstore.vectors import Indices, Vectors

NEIGHBOURS = 10  # for each row


def nearest_neighbours(centred: Vectors) -> Indices:
    """Returns [rows, NEIGHBOURS] by the cosine about the collection's centre, or fewer if there are too few rows."""
    directions = directions_of(centred)
    count = min(NEIGHBOURS, len(centred) - 1)
    nearest: Indices = faiss.knn(directions, directions, count + 1, faiss.METRIC_INNER_PRODUCT)[1]
    if count == 0:
        return nearest  # a single row is its own neighbour
    # Among copies, a row is not always its own first result.
    is_self = nearest == np.arange(len(nearest))[:, None]
    self_last = is_self.argsort(1, kind="stable")
    return np.take_along_axis(nearest, self_last[:, :count], 1)
