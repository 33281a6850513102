"""Moving prototypes toward a collection's own structure, with no labels.

Each round takes the present answers as labels, and fits a Gaussian to each class. The text's logits stay in the sum as
they are, so the clusters cannot drift away from their names. Class sizes are estimated and never assumed equal, so an
absent class is not handed a share of the images. The whole correction is scaled by how far the data can be trusted.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.special import softmax

from embedstore.learning.linear import Linear, discriminant, whitening
from embedstore.learning.neighbours import nearest_neighbours
from embedstore.vectors import Indices, Vectors

ROUNDS = 4
PULL = 0.02  # of each neighbour on a row's logits. With much more, large classes swallow small ones.
SHARPNESS = 8  # of the answers, as labels
MOST_DIMENSIONS, ROWS_PER_DIMENSION = 85, 3.3  # with more dimensions, the Gaussians would just memorise the answers
SHRINKAGE = 0.3
PRIOR_ROWS = 0.4  # a class's mean starts at the collection's, with the weight of this many rows
GAUSSIAN_WEIGHT = 0.73
SIZE_WEIGHT = 0.24  # the sizes come from the answers, so their full weight would feed on itself
OFFSET_WEIGHT = 0.29  # some names are near every image of a collection, and this much of that lead is taken away
CLOSEST, AGREEMENT = 3, (0.02, 0.6)  # trust grows from 0 to 1 over this range of agreement with the closest neighbours
HALF_TRUSTED_ROWS = 17
FEWEST_ROWS = 100  # with fewer it still gains on average, but too often loses several points


def refine_unlabelled(text: Linear, vectors: Vectors) -> Linear:
    """Gives `text` itself where the collection is too small, or too scattered, to say anything."""
    if len(vectors) < FEWEST_ROWS:
        return text
    centred, logits = vectors - (centre := vectors.mean(0)), text(vectors)
    neighbours = nearest_neighbours(centred)
    if not (trust := _trust(logits.argmax(1), neighbours[:, :CLOSEST])):
        return text
    dimensions = min(MOST_DIMENSIONS, int(len(vectors) / ROWS_PER_DIMENSION))
    axes = np.linalg.eigh(centred.T @ centred)[1][:, -dimensions:]
    reduced, links, model = centred @ axes, _links(neighbours), text
    for _ in range(ROUNDS):
        own = model(vectors)
        shares = softmax(SHARPNESS * (own + links @ own) / (1 + links.sum(1)[:, None]), axis=1)  # [rows, classes]
        shares[shares < 1e-6] = 0  # a CPU is very slow on the tiniest floats
        sizes = shares.sum(0)
        means = shares.T @ reduced / (sizes[:, None] + PRIOR_ROWS)
        whiten = whitening((reduced.T @ reduced - (means.T * sizes) @ means) / len(reduced), SHRINKAGE)
        gaussians = discriminant(means @ whiten, axes @ whiten, centre) * GAUSSIAN_WEIGHT
        offsets = SIZE_WEIGHT * np.log((sizes + 0.5) / sizes.mean()) - OFFSET_WEIGHT * (logits.mean(0) - logits.mean())
        model = text + Linear(gaussians.weights, gaussians.bias + offsets) * trust
    return model


def _trust(answers: Indices, neighbours: Indices) -> float:
    """From the share of neighbours that the text already puts in one class, beyond what chance would give."""
    chance = ((np.bincount(answers) / len(answers)) ** 2).sum()
    agreement = ((answers[neighbours] == answers[:, None]).mean() - chance) / max(1 - chance, 1e-9)
    return float(np.interp(agreement, AGREEMENT, (0, 1))) * len(answers) / (len(answers) + HALF_TRUSTED_ROWS)


def _links(neighbours: Indices) -> csr_array:
    """[rows, rows]: PULL where either row is a neighbour of the other."""
    rows, count = neighbours.shape
    pulls, starts = np.full(neighbours.size, PULL, np.float32), np.arange(rows + 1) * count
    links = csr_array((pulls, neighbours.ravel(), starts), shape=(rows, rows))
    return links.maximum(links.T)
