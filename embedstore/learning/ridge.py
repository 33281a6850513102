"""Ridge regression, and its leave-one-out answers in closed form."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Float = TypeVar("Float", np.float32, np.float64)


def ridge_solution(inputs: NDArray[Float], penalty: float) -> NDArray[Float]:
    """Returns S [rows, features], such that `targets.T @ S` are the coefficients of a ridge regression."""
    rows, features = inputs.shape
    if rows < features:  # the same result, from the smaller of the two Gram matrices
        gram = (inputs @ inputs.T).astype(np.float64) + penalty * np.eye(rows)
        return np.asarray(np.linalg.inv(gram).astype(inputs.dtype) @ inputs)
    gram = (inputs.T @ inputs).astype(np.float64) + penalty * np.eye(features)
    return np.asarray(inputs @ np.linalg.inv(gram).astype(inputs.dtype))


def held_out_answers(
    answers: NDArray[Float], targets: NDArray[np.floating], leverage: NDArray[np.floating]
) -> NDArray[Float]:
    """Turns a regression's answers [rows, classes] to its own rows into those of a fit without each row.

    `leverage` [rows, 1] is the weight of a row's own target in its answer: the row's input times its row of S.
    """
    return np.asarray((answers - leverage * targets) / (1 - leverage))
