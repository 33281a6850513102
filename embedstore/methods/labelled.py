"""Correcting prototypes by a few labels.

A ridge regression learns where the prototypes go wrong: each label minus the probabilities that its image was given.
An image that was answered rightly and surely teaches nothing, so a class without labels keeps its prototype, and
labels that were picked for being hard do no harm. Ridge regression has its leave-one-out answers in closed form. They
say how far to trust the correction, and they are what accuracy is estimated from.
"""

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from embedstore.methods.linear import Linear, whitening
from embedstore.methods.neighbours import nearest_neighbours
from embedstore.vectors import Indices, Vectors

SHRINKAGE, CLUSTER_POWER = 0.3, 0.2
RIDGE = 0.1
INTERCEPT = 0.1
USUAL_WEIGHTS = np.array([1.0, 8.0])  # of the prototypes, and of the correction
HOPELESS = 0.001  # no label counts as less likely, or one confident mistake among five would discredit the prototypes
MOST_LOGITS = 1_000_000  # that the weights are chosen on


def features_of(vectors: Vectors) -> Linear:
    """Vectors -> features, from a sample of the collection and no labels.

    Directions in which neighbours differ are noise, and shrink. Those in which neighbourhoods differ grow.
    """
    centred = vectors - (centre := vectors.mean(0))
    neighbours = nearest_neighbours(centred)
    around = sum(centred[column] for column in neighbours.T) / np.float32(neighbours.shape[1])
    whiten = whitening((centred - around).T @ (centred - around) / len(centred), SHRINKAGE)
    spreads, axes = np.linalg.eigh(whiten.T @ (around.T @ around) @ whiten)
    project = whiten @ axes * (spreads.clip(min=0) + 0.1 * spreads.mean() + 1e-9) ** CLUSTER_POWER
    project /= np.sqrt(((centred.T @ centred) @ project * project).sum() / len(centred)) + 1e-9
    weights = np.vstack([project.T, np.zeros_like(centre)])
    return Linear(weights, np.append(-centre @ project, np.float32(INTERCEPT)))


def refine_labelled(start: Linear, features: Linear, vectors: Vectors, classes: Indices) -> tuple[Linear, Vectors]:
    """The corrected model, and each labelled row's logits [rows, classes] from a fit without that row."""
    logits, inputs = start(vectors), features(vectors)
    errors = -softmax(logits, axis=1)
    errors[np.arange(len(classes)), classes] += 1
    gram = (inputs.T @ inputs).astype(np.float64) + RIDGE * np.eye(inputs.shape[1])
    solved = inputs @ np.linalg.inv(gram).astype(np.float32)
    coefficients, leverage = errors.T @ solved, (solved * inputs).sum(1, keepdims=True)
    held_out = (inputs @ coefficients.T - leverage * errors) / (1 - leverage)

    keep, add = _weights(logits, held_out, classes)
    correction = Linear(coefficients @ features.weights, coefficients @ features.bias)
    return start * keep + correction * add, keep * logits + add * held_out


def _weights(logits: Vectors, corrections: Vectors, classes: Indices) -> list[float]:
    """The blend of the two under which the labels are likeliest. With few labels it stays near the usual one."""
    rows = np.random.default_rng(0).permutation(len(classes))[: MOST_LOGITS // logits.shape[1]]
    terms, truth = np.stack([logits[rows], corrections[rows]], -1), (np.arange(len(rows)), classes[rows])

    def loss(change: Vectors) -> tuple[float, Vectors]:
        weights = (USUAL_WEIGHTS * np.exp(change)).astype(np.float32)
        shares = softmax(terms @ weights, axis=1)
        likelihoods = shares[truth] + HOPELESS
        slopes = (shares[truth] / likelihoods) @ (np.einsum("rc,rct->rt", shares, terms) - terms[truth])
        return change @ change - np.log(likelihoods).sum(), slopes * weights + 2 * change

    change = minimize(loss, np.zeros(2), jac=True, method="L-BFGS-B", bounds=[(-4, 2)] * 2, tol=1e-4).x
    return [float(each) for each in USUAL_WEIGHTS * np.exp(change)]
