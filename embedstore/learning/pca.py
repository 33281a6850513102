"""Compares vectors by their direction from a collection's centre, in fewer dimensions if need be."""

import numpy as np

from embedstore.vectors import Vectors


def directions_of(centred: Vectors) -> Vectors:
    """Scales each row to length 1. Unlike `unit`, it accepts a row of zeros, which is a vector at the centre."""
    return np.asarray(centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(min=1e-9))


def principal_axes(centred: Vectors, dimensions: int) -> Vectors:
    """Returns the axes along which the rows vary most, as [dim, dimensions]."""
    _, axes = np.linalg.eigh(centred.T @ centred)  # by ascending variance
    return np.asarray(axes[:, -dimensions:])


def reduced_directions(vectors: Vectors, centre: Vectors, dimensions: int) -> Vectors:
    """Centres the vectors, reduces them by PCA and normalises them: [rows, dim] -> [rows, dimensions]."""
    centred = vectors - centre
    return directions_of(centred @ principal_axes(centred, dimensions))
