"""Moves prototypes toward a collection's own structure, with no labels.

Each round takes the present answers as labels, and fits a Gaussian to each class. The text's logits stay in the sum as
they are, so the clusters cannot drift away from their names. Class sizes are estimated and never assumed equal, so an
absent class is not handed a share of the images. The whole correction is scaled by how far the data can be trusted.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.special import softmax

from embedstore.learning.linear import Linear, discriminant, whitening
from embedstore.learning.neighbours import nearest_neighbours
from embedstore.learning.pca import principal_axes
from embedstore.vectors import Indices, Vectors

MIN_ROWS = 100  # with fewer it still gains on average, but too often loses several points
ROUNDS = 4  # of answering and fitting

NEIGHBOUR_WEIGHT = 0.02  # of each neighbour in a row's logits. With much more, large classes swallow small ones.
SHARPNESS = 8  # logits are multiplied by this when the answers are taken as labels
MAX_DIMENSIONS = 85  # of the Gaussians. With more, they would just memorise the answers.
ROWS_PER_DIMENSION = 3.3  # a small collection gets fewer dimensions, for the same reason
SHRINKAGE = 0.3  # of the covariance: see `whitening`
PRIOR_ROWS = 0.4  # a class's mean starts at the collection's, with the weight of this many rows

GAUSSIAN_WEIGHT = 0.73  # of the Gaussians' logits, where the text's have a weight of 1
SIZE_WEIGHT = 0.24  # the sizes come from the answers, so their full weight would feed on itself
OFFSET_WEIGHT = 0.29  # some names are near every image of a collection, and this much of that lead is taken away

TRUST_NEIGHBOURS = 3  # trust depends on how often a row's answer agrees with those of so many closest neighbours
AGREEMENT_RANGE = (0.02, 0.6)  # trust grows from 0 to 1 over this range of agreement
HALF_TRUSTED_ROWS = 17  # a collection of this size would get half of that trust


def refine_unlabelled(text: Linear, vectors: Vectors) -> Linear:
    """Returns the model `text`, corrected by a sample of the collection.

    Where the collection is too small or too scattered to say anything, that is `text` itself.
    """
    if len(vectors) < MIN_ROWS:
        return text
    centre = vectors.mean(0)
    centred = vectors - centre
    text_logits = text(vectors)
    neighbours = nearest_neighbours(centred)
    trust = _trust(text_logits.argmax(1), neighbours[:, :TRUST_NEIGHBOURS])
    if trust == 0:
        return text

    axes = principal_axes(centred, min(MAX_DIMENSIONS, int(len(vectors) / ROWS_PER_DIMENSION)))
    reduced = centred @ axes
    graph = _neighbour_graph(neighbours)
    name_leads = text_logits.mean(0) - text_logits.mean()  # [classes]
    model = text
    for _ in range(ROUNDS):
        soft_labels = _soft_labels(model(vectors), graph)  # [rows, classes]
        sizes = soft_labels.sum(0)
        means = soft_labels.T @ reduced / (sizes[:, None] + PRIOR_ROWS)
        within_class_covariance = (reduced.T @ reduced - (means.T * sizes) @ means) / len(reduced)
        whiten = whitening(within_class_covariance, SHRINKAGE)
        gaussians = discriminant(means @ whiten, axes @ whiten, centre) * GAUSSIAN_WEIGHT
        offsets = SIZE_WEIGHT * np.log((sizes + 0.5) / sizes.mean()) - OFFSET_WEIGHT * name_leads
        model = text + Linear(gaussians.weights, gaussians.bias + offsets) * trust
    return model


def _soft_labels(logits: Vectors, graph: csr_array) -> Vectors:
    """Averages each row's logits with its neighbours', and turns them into sharp probabilities."""
    total_weights = 1 + graph.sum(1)[:, None]
    probabilities: Vectors = softmax(SHARPNESS * (logits + graph @ logits) / total_weights, axis=1)
    probabilities[probabilities < 1e-6] = 0  # a CPU is very slow on the tiniest floats
    return probabilities


def _trust(answers: Indices, neighbours: Indices) -> float:
    """Returns a trust from 0 to 1, by the share of neighbours that the text puts in one class, beyond chance."""
    chance = ((np.bincount(answers) / len(answers)) ** 2).sum()
    observed = (answers[neighbours] == answers[:, None]).mean()
    agreement = (observed - chance) / max(1 - chance, 1e-9)
    trust = float(np.interp(agreement, AGREEMENT_RANGE, (0, 1)))
    return trust * len(answers) / (len(answers) + HALF_TRUSTED_ROWS)


def _neighbour_graph(neighbours: Indices) -> csr_array:
    """Returns [rows, rows], with NEIGHBOUR_WEIGHT where either row is a neighbour of the other."""
    rows, count = neighbours.shape
    weights = np.full(neighbours.size, NEIGHBOUR_WEIGHT, np.float32)
    row_starts = np.arange(rows + 1) * count
    graph = csr_array((weights, neighbours.ravel(), row_starts), shape=(rows, rows))
    return graph.maximum(graph.T)
