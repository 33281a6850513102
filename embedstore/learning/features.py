"""Learns from a collection, without labels, which differences between its vectors are noise."""

from typing import NamedTuple

import numpy as np

from embedstore.learning.linear import Linear, whitening
from embedstore.vectors import Indices, Vectors

INTERCEPT = 0.1  # the value of the constant feature


class FeatureSettings(NamedTuple):
    """How far `fit_features` reshapes the vectors."""

    neighbours: int  # that are taken to be of an image's class
    shrinkage: float  # of the covariance among neighbours: see `whitening`
    cluster_power: float  # a direction is scaled by the variance between neighbourhoods, to this power


def fit_features(vectors: Vectors, neighbours: Indices, settings: FeatureSettings) -> Linear:
    """Returns a map to centred features with a mean square length of 1, and then one constant feature.

    Directions in which neighbours differ are noise, and shrink. Those in which neighbourhoods differ may grow.
    `neighbours` are those of `nearest_neighbours`.
    """
    centre = vectors.mean(0)
    centred = vectors - centre
    neighbours = neighbours[:, : settings.neighbours]
    local_means = np.zeros_like(centred)
    for column in neighbours.T:
        local_means += centred[column] / neighbours.shape[1]

    noise = centred - local_means
    projection = whitening(noise.T @ noise / len(centred), settings.shrinkage)
    if settings.cluster_power:
        variances, axes = np.linalg.eigh(projection.T @ (local_means.T @ local_means) @ projection)
        scales = (variances.clip(min=0) + 0.1 * variances.mean() + 1e-9) ** settings.cluster_power
        projection = projection @ axes * scales
    mean_squared_length = ((centred.T @ centred) @ projection * projection).sum() / len(centred)
    projection /= np.sqrt(mean_squared_length) + 1e-9

    weights = np.vstack([projection.T, np.zeros_like(centre)])
    bias = np.append(-centre @ projection, np.float32(INTERCEPT))
    return Linear(weights, bias)
