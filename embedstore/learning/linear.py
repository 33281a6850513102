"""Linear classifiers, which are all that an index can hold, and linear discriminant analysis."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from embedstore.vectors import Vectors

MIN_PROBABILITY = 1e-6


@dataclass(frozen=True)
class Linear:
    """An affine map from vectors to logits. Adding or scaling such maps adds or scales their logits."""

    weights: Vectors  # [classes, dim]
    bias: Vectors  # [classes]

    def __call__(self, vectors: Vectors) -> Vectors:
        """Returns logits [rows, classes]."""
        return vectors @ self.weights.T + self.bias

    def __add__(self, other: "Linear") -> "Linear":
        return Linear(self.weights + other.weights, self.bias + other.bias)

    def __mul__(self, factor: float) -> "Linear":
        return Linear(self.weights * np.float32(factor), self.bias * np.float32(factor))

    def cosine_scale(self) -> float:
        """Returns the factor that gives the weights a mean length of 1, and so brings the logits near cosines."""
        return 1 / float(np.linalg.norm(self.weights, axis=1).mean())


def probabilities_of(logits: Vectors) -> Vectors:
    """Returns the softmax of each row. The tiniest values become 0, because a CPU multiplies those very slowly."""
    probabilities: Vectors = softmax(logits, axis=1)
    probabilities[probabilities < MIN_PROBABILITY] = 0
    return probabilities


def whitening(covariance: Vectors, shrinkage: float) -> Vectors:
    """Returns a whitening matrix [dim, dim], after adding `shrinkage` times the mean variance to every direction."""
    variances, axes = np.linalg.eigh(covariance)
    variances = variances.clip(min=0)
    return np.asarray(axes / np.sqrt(variances + shrinkage * variances.mean() + 1e-9), np.float32)


def discriminant(means: Vectors, whiten: Vectors, centre: Vectors) -> Linear:
    """Returns the log of how much likelier a vector is under each class's Gaussian than under one at `centre`.

    `means` [classes, k] are already centred and whitened, by `whiten` [dim, k]. A class that nothing is known of has a
    mean of zero, and so a logit of zero: it is left as it was.
    """
    weights = means @ whiten.T
    bias = -weights @ centre - (means**2).sum(1) / 2
    return Linear(weights, bias)
