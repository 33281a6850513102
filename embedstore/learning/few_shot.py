"""Correcting prototypes by a few labels.

One ridge regression learns where the prototypes go wrong: each label minus the probabilities that its image was given.
An image that was answered rightly and surely teaches it nothing, so a class without labels keeps its prototype. A
second one learns the labels themselves, and takes over where they are many and the prototypes poor. Ridge regression
has its leave-one-out answers in closed form. They set the blend of the three, and accuracy is estimated from them.

A few labels, or labels of images that are much alike, vouch for each other and look better than they are. So the
prototypes keep a share that no label can take away, and that fades as labels of different images come in. It
is smaller where the names get most of the labels wrong, and so have little to lose.
"""

from functools import reduce
from operator import add, mul

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from embedstore.learning.linear import Linear, whitening
from embedstore.learning.neighbours import nearest_neighbours
from embedstore.vectors import Indices, Vectors

SHRINKAGE, CLUSTER_POWER = 0.3, 0.2
RIDGE = 0.1
INTERCEPT = 0.1
USUAL_WEIGHTS = np.array([1.0, 8.0, 3.0])  # of the prototypes, and of the two regressions
LABELS_PER_FACTOR = 12  # each weight may move by a factor of e for every so many labels
KEPT_OF_TEXT, KEPT_OF_START, FEW, ALIKE = 0.5, 0.25, 3, 0.95  # in full up to FEW labels a class. ALIKE is a cosine.
GOOD_NAMES = 0.6  # their accuracy on the labels, from which on they keep all of that share
HOPELESS = 0.001  # no label counts as less likely, or one confident mistake among five would discredit the prototypes
MOST_LOGITS = 1_000_000  # that the weights are chosen on


def features_of(vectors: Vectors) -> Linear:
    """Vectors -> features, from a sample of the collection and no labels.

    Directions in which neighbours differ are noise, and shrink. Those in which neighbourhoods differ grow.
    """
    centred = vectors - (centre := vectors.mean(0))
    neighbours = nearest_neighbours(centred)
    around = np.zeros_like(centred)
    for column in neighbours.T:
        around += centred[column] / neighbours.shape[1]
    whiten = whitening((centred - around).T @ (centred - around) / len(centred), SHRINKAGE)
    spreads, axes = np.linalg.eigh(whiten.T @ (around.T @ around) @ whiten)
    project = whiten @ axes * (spreads.clip(min=0) + 0.1 * spreads.mean() + 1e-9) ** CLUSTER_POWER
    project /= np.sqrt(((centred.T @ centred) @ project * project).sum() / len(centred)) + 1e-9
    weights = np.vstack([project.T, np.zeros_like(centre)])
    return Linear(weights, np.append(-centre @ project, np.float32(INTERCEPT)))


def refine_labelled(
    text: Linear, start: Linear, features: Linear, vectors: Vectors, classes: Indices
) -> tuple[Linear, Vectors]:
    """The corrected model, and each labelled row's logits [rows, classes] from a fit without that row."""
    logits, inputs = start(vectors), features(vectors)
    labels = np.zeros_like(logits)
    labels[np.arange(len(classes)), classes] = 1
    gram = (inputs.T @ inputs).astype(np.float64) + RIDGE * np.eye(inputs.shape[1])
    solved = inputs @ np.linalg.inv(gram).astype(np.float32)
    leverage, models, held_out = (solved * inputs).sum(1, keepdims=True), [start], [logits]
    for targets in (labels - softmax(logits, axis=1), labels):
        coefficients = targets.T @ solved
        models.append(Linear(coefficients @ features.weights, coefficients @ features.bias))
        held_out.append((inputs @ coefficients.T - leverage * targets) / (1 - leverage))

    weights = _weights(terms := np.stack(held_out, -1), classes)
    worth = min(1, (text(vectors).argmax(1) == classes).mean() / GOOD_NAMES)
    kept = (text * KEPT_OF_TEXT + start * KEPT_OF_START) * float(worth * min(1, FEW / _distinct(vectors, classes))) ** 2
    return reduce(add, map(mul, models, weights), kept), terms @ weights + kept(vectors)


def _distinct(vectors: Vectors, classes: Indices) -> float:
    """The mean number of labels of a labelled class, where those that are alike count as one."""
    groups = (vectors[classes == each][:256] for each in np.unique(classes))
    return float(np.mean([(1 / (own @ own.T >= ALIKE).sum(1)).sum() for own in groups]))


def _weights(terms: Vectors, classes: Indices) -> Vectors:
    """The blend of terms [rows, classes, 3] under which the labels are likeliest."""
    rows = np.random.default_rng(0).permutation(len(classes))[: MOST_LOGITS // terms.shape[1]]
    terms, truth = terms[rows], (np.arange(len(rows)), classes[rows])

    def weights_after(change: Vectors) -> Vectors:
        return np.asarray(USUAL_WEIGHTS * np.exp(change), np.float32)

    def loss(change: Vectors) -> tuple[float, Vectors]:
        shares = softmax(terms @ (weights := weights_after(change)), axis=1)
        likelihoods = shares[truth] + HOPELESS
        slopes = (shares[truth] / likelihoods) @ ((shares[:, None] @ terms)[:, 0] - terms[truth])
        return change @ change - np.log(likelihoods).sum(), slopes * weights + 2 * change

    reach = len(classes) / LABELS_PER_FACTOR
    bounds = [(-min(reach, 4), min(reach, 2))] * len(USUAL_WEIGHTS)
    return weights_after(minimize(loss, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-4).x)
