"""Ridge and logistic regressions for many yes-or-no questions at once, each with its own labelled rows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from embedstore.learning.ridge import held_out_answers, ridge_solution
from embedstore.vectors import Vectors

Mask = NDArray[np.bool_]
Matrix = NDArray[np.float64]

RIDGE = 0.5  # the penalty on the coefficients of features whose mean squared length is 1
INTERCEPT = 0.2  # the value of the constant feature

NEWTON_STEPS = 50  # at most
MAX_STEP = 2.0  # in logits, so that Newton's method cannot overshoot


class LogisticFit(NamedTuple):
    """A logistic regression for each class."""

    weights: Matrix  # [classes, terms]
    log_likelihood: Matrix  # [classes]
    log_complexity: Matrix  # [classes]: less this, the likelihood is Laplace's estimate of the evidence


def ridge(features: Vectors, is_shown: Mask, is_known: Mask) -> tuple[Vectors, Vectors]:
    """Returns coefficients [classes, features + 1], and each row's answers [rows, classes] from a fit without it.

    The target is a label less its class's mean label, so that a class with only one kind of label learns nothing.
    """
    inputs = np.pad(features.astype(np.float64), [(0, 0), (0, 1)], constant_values=INTERCEPT)
    coefficients = np.zeros((is_shown.shape[1], inputs.shape[1]), np.float32)
    held_out = np.zeros(is_shown.shape, np.float32)
    # Classes that are known for the same rows share one solution. In most files, that is all of them.
    patterns, pattern_numbers = np.unique(is_known.T, axis=0, return_inverse=True)
    for number, rows in enumerate(patterns):
        if not rows.any():
            continue
        cells = np.ix_(rows, pattern_numbers == number)
        targets = is_shown[cells] - is_shown[cells].mean(0)
        known = inputs[rows]
        solved = ridge_solution(known, RIDGE)
        leverage = (solved * known).sum(1, keepdims=True)
        solution = targets.T @ solved
        coefficients[pattern_numbers == number] = solution
        held_out[cells] = held_out_answers(known @ solution.T, targets, leverage)
    return coefficients, held_out


def logistic(terms: Vectors, truth: Mask, counts: Mask, prior_weights: Matrix, spreads: Matrix) -> LogisticFit:
    """Fits a logistic regression with a Gaussian prior for each class, by Newton's method.

    `terms` are [classes, rows, terms]. `truth` and `counts` are [classes, rows], and a row matters only if it counts.
    """
    scaled = terms * spreads  # so that the prior of each change has a spread of 1
    prior_logits = (terms * prior_weights[..., None, :]).sum(-1)
    changes = np.zeros((len(terms), len(spreads), 1))
    logits = prior_logits
    for _ in range(NEWTON_STEPS):
        probabilities = expit(logits)
        gradient = scaled.mT @ ((truth - probabilities) * counts)[..., None] - changes
        curvature = probabilities * (1 - probabilities) * counts
        hessian = scaled.mT @ (scaled * curvature[..., None]) + np.eye(len(spreads))
        step = np.linalg.solve(hessian, gradient)
        step_sizes = np.abs(scaled @ step).max(1, keepdims=True)
        changes += step * MAX_STEP / step_sizes.clip(min=MAX_STEP)
        logits = prior_logits + (scaled @ changes)[..., 0]
        if step_sizes.max() < 0.01:
            break
    log_likelihood = (truth * logits - np.logaddexp(0, logits)).sum(1, where=counts)
    log_complexity = (np.square(changes).sum((1, 2)) + np.linalg.slogdet(hessian).logabsdet) / 2
    return LogisticFit(prior_weights + changes[..., 0] * spreads, log_likelihood, log_complexity)
