"""Moves prototypes toward a collection's own structure, with no labels.

Some names are near every image of a collection, so most of that constant lead is taken away first. Each round then
takes the present answers as labels, and fits a Gaussian to each class. The text's logits stay in the sum, so the
clusters cannot drift away from their names. Class sizes are estimated and never assumed equal, so an absent class is
not handed a share of the images. The whole correction is scaled by how far the names and the data can be trusted.
"""

import numpy as np
from scipy.sparse import csr_array

from embedstore.learning.linear import Linear, discriminant, probabilities_of, whitening
from embedstore.learning.pca import principal_axes
from embedstore.vectors import Indices, Vectors

# The constants were chosen on the sets that `pipelines.public_sets.CHOSEN_ON` names.
MIN_ROWS = 100  # with fewer it still gains on average, but too often loses several points
ROUNDS = 6  # of answering and fitting

NEIGHBOUR_WEIGHT = 0.014  # of each mutual neighbour in a row's logits. With much more, large classes absorb small ones.
SHARPNESS = 3  # logits are multiplied by this when the answers are taken as labels
HELD_OUT_SHARE = 0.27  # of a row's next label that comes from Gaussians without it, so that it can leave a small class

# The Gaussians have few dimensions. With more, they would just memorise the answers.
BASE_DIMENSIONS = 18
DIMENSIONS_PER_CLASS = 1.5
MAX_DIMENSIONS = 128
ROWS_PER_DIMENSION = 3.3  # at least
SHRINKAGE = 0.1  # of the covariance: see `whitening`
PRIOR_ROWS = 0.38  # a class's mean starts at the collection's, with the weight of this many rows

GAUSSIAN_WEIGHT = 0.4  # of the Gaussians' logits, where the text's have a weight of 1
SIZE_WEIGHT = 1.15  # of the logarithm of a class's size
LEAD_WEIGHT = 0.72  # the share of a name's constant lead that is taken away

TRUST_NEIGHBOURS = 3  # trust depends on how often a row's answer agrees with those of so many closest neighbours
AGREEMENT_RANGE = (0.02, 0.23)  # trust grows from 0 to 1 over this range of agreement
CLASS_SIZE_RANGE = (2, 5)  # and over this range of the size of a typical row's class
RESPONSE_RANGE = (0.5, 1.0)  # and over this range of `_response`
HALF_TRUSTED_ROWS = 17  # a collection of this size would get half of that trust


def refine_unlabelled(text: Linear, vectors: Vectors, neighbours: Indices) -> Linear:
    """Returns the model `text`, corrected by a sample of the collection and its `nearest_neighbours`.

    Where the collection is too small or too scattered, or the names say too little about it, that is `text` itself.
    """
    if len(vectors) < MIN_ROWS:
        return text
    centre = vectors.mean(0)
    centred = vectors - centre
    text_logits = text(vectors)
    trust = _trust(text_logits, neighbours[:, :TRUST_NEIGHBOURS])
    if trust == 0:
        return text

    rows, class_count = text_logits.shape
    dimensions = min(BASE_DIMENSIONS + DIMENSIONS_PER_CLASS * class_count, rows / ROWS_PER_DIMENSION, MAX_DIMENSIONS)
    axes = principal_axes(centred, int(dimensions))
    reduced = centred @ axes
    graph = _neighbour_graph(neighbours)
    name_leads = text_logits.mean(0) - text_logits.mean()  # [classes]
    logits = text_logits
    for _ in range(ROUNDS):
        soft_labels = _soft_labels(logits, graph)  # [rows, classes]
        sizes = soft_labels.sum(0)
        means = soft_labels.T @ reduced / (sizes[:, None] + PRIOR_ROWS)
        within_class_covariance = (reduced.T @ reduced - (means.T * sizes) @ means) / rows
        whiten = whitening(within_class_covariance, SHRINKAGE)
        gaussians = discriminant(means @ whiten, axes @ whiten, centre) * GAUSSIAN_WEIGHT
        offsets = SIZE_WEIGHT * np.log((sizes + 0.5) / sizes.mean()) - LEAD_WEIGHT * name_leads
        model = text + Linear(gaussians.weights, gaussians.bias + offsets) * trust

        own_pull = _own_pull(reduced @ whiten, means @ whiten, soft_labels)
        logits = model(vectors) - own_pull * np.float32(HELD_OUT_SHARE * GAUSSIAN_WEIGHT * trust)
    return model


def _own_pull(whitened: Vectors, means: Vectors, soft_labels: Vectors) -> Vectors:
    """Returns how much higher each row's log-likelihood is for having pulled the class's mean toward itself."""
    squared_distances = np.square(whitened).sum(1)[:, None] - 2 * whitened @ means.T + np.square(means).sum(1)
    weights = soft_labels.sum(0) + PRIOR_ROWS
    stretch = weights / (weights - soft_labels)  # without the row, the mean would be this many times as far from it
    return np.asarray((np.square(stretch) - 1) * squared_distances / 2)


def _soft_labels(logits: Vectors, graph: csr_array) -> Vectors:
    """Averages each row's logits with its neighbours', and turns them into sharp probabilities."""
    total_weights = 1 + graph.sum(1)[:, None]
    return probabilities_of(SHARPNESS * (logits + graph @ logits) / total_weights)


def _trust(text_logits: Vectors, neighbours: Indices) -> float:
    """Returns a trust from 0 to 1 in the structure that the names see in the collection."""
    answers = text_logits.argmax(1)
    agreement = np.interp(_agreement(answers, neighbours), AGREEMENT_RANGE, (0, 1))
    support = np.interp(np.bincount(answers)[answers].mean(), CLASS_SIZE_RANGE, (0, 1))
    response = np.interp(_response(text_logits), RESPONSE_RANGE, (0, 1))
    return float(agreement * support * response) * len(neighbours) / (len(neighbours) + HALF_TRUSTED_ROWS)


def _agreement(answers: Indices, neighbours: Indices) -> float:
    """Returns the share of neighbours that have the same answer, beyond chance."""
    chance = ((np.bincount(answers) / len(answers)) ** 2).sum()
    observed = (answers[neighbours] == answers[:, None]).mean()
    return float((observed - chance) / max(1 - chance, 1e-9))


def _response(logits: Vectors) -> float:
    """Returns how much the names' logits vary with the image, as a multiple of the spread of their constant leads.

    It is low if the model cannot see what the names mean, as for defects in steel, or if one class is nearly all.
    """
    leads = logits.mean(0)
    varying = logits - leads
    varying -= varying.mean(1, keepdims=True)
    return float(varying.std() / (leads.std() + 1e-9))


def _neighbour_graph(neighbours: Indices) -> csr_array:
    """Returns [rows, rows], with NEIGHBOUR_WEIGHT where each of two rows is a neighbour of the other."""
    rows, count = neighbours.shape
    weights = np.full(neighbours.size, NEIGHBOUR_WEIGHT, np.float32)
    row_starts = np.arange(rows + 1) * count
    graph = csr_array((weights, neighbours.ravel(), row_starts), shape=(rows, rows))
    return graph.minimum(graph.T)
