"""Improves yes-or-no answers by the unlabelled images, which show in which direction the answer really changes.

A name such as "blurry" ranks images roughly right, with noise from their subjects. A ridge regression of those rough
answers over the whole collection keeps what many images have in common, and drops the noise.
"""

import numpy as np
from scipy.special import expit, logit

from embedstore.learning.linear import Linear
from embedstore.learning.ridge import held_out_answers
from embedstore.vectors import Vectors

RIDGE = 0.004  # for each image, on components whose mean squared length is 1

NAME_CUTOFF = 0.7  # the standardised logit of a name from which an image is taken to show it,
NAME_SHARPNESS = 3.0  # and how abruptly
SHARPNESS = 3.0  # fitted logits are multiplied by this before they serve as labels
ROUNDS = 3
MIN_SHARE = 1e-4  # of the collection is taken to have each answer, so that no logit is infinite


class SelfTrainer:
    """Fits linear models to a collection's own guessed labels."""

    def __init__(self, components: Vectors) -> None:
        """`components` [rows, components] are the principal components of a sample of the collection."""
        self._components = components
        self._solved = components / (np.square(components).sum(0) + np.float32(RIDGE * len(components)))
        self._leverage = (self._solved * components).sum(1, keepdims=True)

    def denoised_names(self, standardised_logits: Vectors) -> Linear:
        """Returns a score for each class that follows its name's logits [rows, classes], with a spread of 1."""
        weights, _ = self._regress(expit(NAME_SHARPNESS * (standardised_logits - NAME_CUTOFF)))
        spreads = (self._components @ weights.T).std(0)
        return Linear(weights / (spreads[:, None] + 1e-6), np.zeros(len(weights), np.float32))

    def retrained(self, logits: Vectors, shares: Vectors) -> Linear:
        """Returns logits that are learned from the collection's `logits` [rows, classes].

        The caller gives the result the weight `shares` [classes] beside those logits, as each round here does.
        """
        blended = logits
        for _ in range(ROUNDS):
            guesses = expit(SHARPNESS * blended)
            weights, held_out = self._regress(guesses)
            slopes, offsets = _discriminant(held_out, guesses)
            blended = (1 - shares) * logits + shares * (held_out * slopes + offsets)
        return Linear(weights * slopes[:, None], offsets)

    def _regress(self, guesses: Vectors) -> tuple[Vectors, Vectors]:
        """Returns weights [classes, components], and each row's answers [rows, classes] from a fit without it."""
        targets = guesses - guesses.mean(0)
        weights = targets.T @ self._solved
        return weights, held_out_answers(self._components @ weights.T, targets, self._leverage)


def _discriminant(scores: Vectors, guesses: Vectors) -> tuple[Vectors, Vectors]:
    """Returns the slopes and offsets that turn scores [rows, classes] into logits, by a Gaussian for yes and for no."""
    yes_shares = guesses.mean(0).clip(MIN_SHARE, 1 - MIN_SHARE)
    yes_means = (guesses * scores).mean(0) / yes_shares
    no_means = ((1 - guesses) * scores).mean(0) / (1 - yes_shares)
    variances = (guesses * (scores - yes_means) ** 2 + (1 - guesses) * (scores - no_means) ** 2).mean(0)
    slopes = (yes_means - no_means).clip(min=0) / (variances + 1e-9)
    return slopes, logit(yes_shares) - slopes * (yes_means + no_means) / 2
