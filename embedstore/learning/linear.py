"""Linear classifiers, which is all that an index can hold, and the one that Gaussian classes imply."""

from dataclasses import dataclass

import numpy as np

from embedstore.vectors import Vectors


@dataclass(frozen=True)
class Linear:
    weights: Vectors  # [classes, dim]
    bias: Vectors  # [classes]

    def __call__(self, vectors: Vectors) -> Vectors:
        """Logits [rows, classes]."""
        return vectors @ self.weights.T + self.bias

    def __add__(self, other: "Linear") -> "Linear":
        return Linear(self.weights + other.weights, self.bias + other.bias)

    def __mul__(self, factor: float) -> "Linear":
        return Linear(self.weights * np.float32(factor), self.bias * np.float32(factor))


def whitening(covariance: Vectors, shrinkage: float) -> Vectors:
    """[dim, dim], with `shrinkage` times the mean variance added to every direction first."""
    variances, axes = np.linalg.eigh(covariance)
    variances = variances.clip(min=0)
    return np.asarray(axes / np.sqrt(variances + shrinkage * variances.mean() + 1e-9), np.float32)


def discriminant(means: Vectors, whiten: Vectors, centre: Vectors) -> Linear:
    """The log of how much likelier a vector is under each class's Gaussian than under one at `centre`.

    `means` [classes, k] are already centred and whitened, by `whiten` [dim, k]. A class that nothing is known of has a
    mean of zero, and so a logit of zero: it is left as it was.
    """
    weights = means @ whiten.T
    return Linear(weights, -weights @ centre - (means**2).sum(1) / 2)
