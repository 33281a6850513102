"""Moving prototypes toward a collection's own structure, with no labels.

Each round lets neighbours pool their logits, takes the result as soft labels, and fits a Gaussian to each class.
The text's logits stay in the sum as they are, so the clusters can never drift away from their names. Class sizes
are estimated and never assumed equal: an absent class fades instead of being handed a share of the images.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.special import softmax

from embedstore.methods.linear import Linear, discriminant, whitening
from embedstore.methods.neighbours import NEIGHBOURS, nearest_neighbours
from embedstore.vectors import Indices, Vectors

POOLING, POOLING_STEPS = 0.8, 10
ROUNDS = 3
ROWS_PER_DIMENSION = 10  # with more dimensions than that, the Gaussians would just memorise the soft labels
SHRINKAGE = 0.5
PRIOR_ROWS = 5  # a class's mean starts at the collection's, with the weight of this many rows
SIZE_WEIGHT = 0.75  # the sizes come from the answers, so their full weight would feed on itself
# The share of neighbours that the text already puts in one class, beyond chance: below the first, neighbours say
# nothing of a class and nothing is changed; from the second on they are trusted in full.
AGREEMENT = (0.25, 0.45)
FEWEST_ROWS = 150


def refine_unlabelled(text: Linear, vectors: Vectors) -> Linear:
    """Gives `text` itself where the collection is too small, or too scattered, to say anything."""
    if len(vectors) < FEWEST_ROWS:
        return text
    centre = vectors.mean(0)
    centred, logits = vectors - centre, text(vectors)
    neighbours = nearest_neighbours(centred)
    if not (trust := _trust(logits.argmax(1), neighbours)):
        return text
    graph = _graph(neighbours)
    axes = np.linalg.eigh(centred.T @ centred)[1][:, -(len(vectors) // ROWS_PER_DIMENSION) :]
    reduced, correction = centred @ axes, text * 0
    for _ in range(ROUNDS):
        shares = softmax(_pooled(logits + correction(vectors), graph), axis=1)  # [rows, classes]
        sizes = shares.sum(0)
        means = shares.T @ reduced / (sizes[:, None] + PRIOR_ROWS)
        whiten = whitening((reduced.T @ reduced - (means.T * sizes) @ means) / len(reduced), SHRINKAGE)
        gaussians = discriminant(means @ whiten, axes @ whiten, centre)
        log_sizes = np.log((sizes + 0.1) / sizes.mean())
        correction = Linear(gaussians.weights, gaussians.bias + SIZE_WEIGHT * log_sizes) * trust
    return text + correction


def _trust(answers: Indices, neighbours: Indices) -> float:
    chance = ((np.bincount(answers) / len(answers)) ** 2).sum()
    agreement = ((answers[neighbours] == answers[:, None]).mean() - chance) / max(1 - chance, 1e-9)
    return float(np.interp(agreement, AGREEMENT, (0, 1)))


def _graph(neighbours: Indices) -> csr_array:
    """Links in both directions, each row's summing to 1."""
    rows, starts = len(neighbours), np.arange(len(neighbours) + 1) * NEIGHBOURS
    links = csr_array((np.ones(neighbours.size, np.float32), neighbours.ravel(), starts), shape=(rows, rows))
    links = links + links.T
    return csr_array(links / links.sum(1)[:, None])


def _pooled(logits: Vectors, graph: csr_array) -> Vectors:
    pooled, own = logits, (1 - POOLING) * logits
    for _ in range(POOLING_STEPS):
        pooled = own + POOLING * (graph @ pooled)
    return pooled
