"""Blending text prototypes with what a few labels show.

Each class gets a Gaussian around the mean of its labelled rows, all with one covariance. A few labels say little
of that, so it starts from how the collection's rows differ from their neighbours. How much the Gaussians count
beside the text is chosen by cross-validation on the labels.
"""

import itertools

import numpy as np
from scipy.special import logsumexp, softmax

from embedstore.methods.linear import Linear, discriminant, whitening
from embedstore.methods.neighbours import nearest_neighbours
from embedstore.vectors import Indices, Vectors

NEIGHBOURS_WEIGHT = 100  # in labelled rows
SHRINKAGE = 0.3
FOLDS, JUDGES = 4, 2000  # the second: labelled rows that each blend is scored on
TEXT_WEIGHTS = (1.0, 0.5, 0.25, 0.125)
GAUSSIAN_WEIGHTS = tuple(2.0**power for power in range(-8, 3))


class Gaussians:
    """What does not depend on the labels is worked out once, for all the folds."""

    def __init__(self, text: Linear, vectors: Vectors) -> None:
        self._centre = vectors.mean(0)
        centred = vectors - self._centre
        neighbours = nearest_neighbours(centred)
        scatter = centred - sum(centred[column] for column in neighbours.T) / neighbours.shape[1]
        self._local_covariance = scatter.T @ scatter / len(scatter)
        shares = softmax(text(vectors), axis=1)
        self._text_sums, self._text_counts = shares.T @ centred, shares.sum(0)

    def fit(self, labelled: Vectors, classes: Indices) -> Linear:
        """A class with no label takes the rows that the text gives it, so that it can still compete."""
        centred, sums, counts = labelled - self._centre, self._text_sums.copy(), self._text_counts.copy()
        sums[classes], counts[classes] = 0, 0
        np.add.at(sums, classes, centred)
        np.add.at(counts, classes, 1)
        within = centred - sums[classes] / counts[classes, None]
        weight = len(classes) - len(np.unique(classes)) + NEIGHBOURS_WEIGHT
        whiten = whitening((within.T @ within + NEIGHBOURS_WEIGHT * self._local_covariance) / weight, SHRINKAGE)
        return discriminant(sums / (counts[:, None] + 0.5) @ whiten, whiten, self._centre)


def refine_labelled(text: Linear, vectors: Vectors, labelled: Vectors, classes: Indices) -> Linear:
    """`vectors` are a sample of the collection; `labelled` [rows, dim] have the true `classes` [rows].

    Gives `text` itself unless the labels show, beyond their own noise, that a blend does better.
    """
    if len(classes) < FOLDS:
        return text
    gaussians, folds = Gaussians(text, vectors), np.argsort(np.argsort(classes, kind="stable")) % FOLDS
    judges = np.random.default_rng(0).permutation(len(classes))[:JUDGES]
    text_logits = text(labelled[judges])
    held_out_logits = np.empty_like(text_logits)
    for fold in range(FOLDS):
        theirs = folds[judges] == fold
        held_out_logits[theirs] = gaussians.fit(labelled[folds != fold], classes[folds != fold])(
            labelled[judges[theirs]]
        )

    def losses(weights: tuple[float, float]) -> Vectors:
        logits = weights[0] * text_logits + weights[1] * held_out_logits
        return np.asarray(logsumexp(logits, axis=1) - logits[np.arange(len(judges)), classes[judges]])

    best = min(itertools.product(TEXT_WEIGHTS, GAUSSIAN_WEIGHTS), key=lambda weights: float(losses(weights).mean()))
    gains = losses((1, 0)) - losses(best)
    if gains.mean() <= gains.std(ddof=1) / np.sqrt(len(gains)):
        return text
    return text * best[0] + gaussians.fit(labelled, classes) * best[1]
