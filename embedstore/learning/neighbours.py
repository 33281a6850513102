"""Each vector's nearest others. In a collection of any size, most are of its own class."""

import numpy as np

from embedstore.faiss_library import faiss
from embedstore.vectors import Indices, Vectors

NEIGHBOURS = 10


def nearest_neighbours(centred: Vectors) -> Indices:
    """[rows, NEIGHBOURS], by the cosine about the collection's centre. Fewer if there are not so many rows."""
    directions = centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(min=1e-9)
    count = min(NEIGHBOURS, len(centred) - 1)
    found: Indices = faiss.knn(directions, directions, count + 1, faiss.METRIC_INNER_PRODUCT)[1]
    if not count:
        return found
    is_self = found == np.arange(len(found))[:, None]  # which is not always first, among copies
    return np.take_along_axis(found, is_self.argsort(1, kind="stable")[:, :count], 1)
