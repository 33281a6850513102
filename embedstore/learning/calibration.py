"""A temperature that makes probabilities honest, and a threshold that keeps a promised precision."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import betaincinv, logsumexp
from scipy.stats import binomtest

from embedstore.classification.hierarchy import NOWHERE, Hierarchy
from embedstore.errors import NoPromise
from embedstore.vectors import Indices, Vectors

# The chance allowed for one threshold's bound to be wrong. It is well below the promised one in ten, because the
# best of many thresholds is taken, and because the rows that the promise is later checked on are a sample too.
RISK = 0.02
FOLDS = 20


def fewest_rows(precision: float) -> int:
    """Below this, not even a run without a single mistake would vouch for that precision."""
    return math.ceil(math.log(RISK) / math.log(precision))


def fit_temperature(scores: Vectors, classes: Indices) -> float:
    """The one under which the true classes are most likely. scores [rows, classes]."""
    gaps = scores - scores.max(1, keepdims=True)
    # Laplace's rule: n labels leave a doubt of 1 / (n + 2). Without it, no mistakes would mean a temperature of 0.
    doubt = 1 / (len(scores) + 2)
    expected = (1 - doubt) * gaps[np.arange(len(gaps)), classes].mean() + doubt * gaps.mean()

    def loss(log_temperature: float) -> float:
        scale = math.exp(-log_temperature)
        return float(logsumexp(gaps * np.float32(scale), axis=1).mean() - scale * expected)

    return math.exp(minimize_scalar(loss, bounds=(math.log(1e-4), math.log(10)), options={"xatol": 1e-3}).x)


def assured_precision(probabilities: Vectors, is_right: NDArray[np.bool_]) -> tuple[Vectors, NDArray[np.float64]]:
    """Every possible threshold, descending, and a lower bound (Clopper-Pearson) on the precision at or above it."""
    order = np.argsort(-probabilities)
    thresholds, right = probabilities[order], np.cumsum(is_right[order])
    wrong = np.arange(1, len(order) + 1) - right
    bounds = np.where(right > 0, betaincinv(np.maximum(right, 1), wrong + 1, RISK), 0)
    ends_a_tie = np.append(thresholds[1:] < thresholds[:-1], True)[: len(thresholds)]
    return thresholds[ends_a_tie], bounds[ends_a_tie]


@dataclass(frozen=True)
class Answers:
    """To labelled images. One that a background claims has a probability of -1."""

    probabilities: Vectors
    is_right: NDArray[np.bool_]

    def threshold(self, rows: NDArray[np.bool_], precision: float) -> float | None:
        """The lowest at which those rows vouch for that precision."""
        rows = rows & (self.probabilities >= 0)
        thresholds, bounds = assured_precision(self.probabilities[rows], self.is_right[rows])
        return float(thresholds[bounds >= precision][-1]) if (bounds >= precision).any() else None

    def cross_fitted(self, rows: NDArray[np.bool_], precision: float) -> NDArray[np.bool_]:
        """Whether each answer is accepted by a threshold that was chosen without it."""
        folds = np.arange(len(rows)) % FOLDS
        thresholds = [self.threshold(rows & (folds != fold), precision) for fold in range(FOLDS)]
        return np.asarray(self.probabilities >= np.nan_to_num(np.array(thresholds, float), nan=np.inf)[folds])

    def promise(self, fair: NDArray[np.bool_], precision: float) -> float:
        """The threshold, or the reason why there is none. `fair` marks the rows that can stand for the collection."""
        if (threshold := self.threshold(fair, precision)) is not None:
            return threshold
        count, needed = int(fair.sum()), fewest_rows(precision)
        reason = f"On {count:,} labelled images no threshold vouches for a precision of {precision}."
        if count < needed:
            reason = f"{count} labelled images are too few to vouch for a precision of {precision}. "
            reason += f"That takes {needed} even if none is wrong, and a few hundred in practice."
        if not fair.all():
            reason += f" {len(fair) - count:,} more were suggested, so they are no random sample and do not count."
        fix = "Label more (suggest --random), ask for less, or set a threshold yourself with --min-probability."
        raise NoPromise(f"{reason} {fix}", self.trade_off())

    def trade_off(self) -> pa.Table:
        """The thresholds that accept about a tenth, two tenths and so on, with 95% Wilson intervals."""
        rows = []
        shares = np.quantile(self.probabilities.clip(min=0), np.arange(10) / 10, method="lower")
        for threshold in np.unique(np.floor(shares.astype(float) * 1e4) / 1e4):
            if len(right := self.is_right[self.probabilities >= threshold]):
                low, high = binomtest(int(right.sum()), len(right)).proportion_ci(method="wilson")
                rows.append((threshold, len(right) / len(self.is_right), right.mean(), low, high))
        return pa.table(list(np.reshape(rows, (-1, 5)).T), ["min_probability", "coverage", "accuracy", "low", "high"])


def for_ancestors(
    climber: Hierarchy, probabilities: Vectors, classes: Indices, threshold: float, precision: float
) -> float:
    """The lowest threshold from that one on at which the promise also holds with the answers that climb."""
    leaves, sums = probabilities.argmax(1), climber.sums(probabilities)
    for candidate in 1 - np.geomspace(max(1 - threshold, 1e-4), 1e-4, 100):
        answered = (reached := climber.reached(leaves, sums, candidate)) != NOWHERE
        right = int((answered & (classes >= 0) & (climber.lines[classes] == reached[:, None]).any(1)).sum())
        if right and betaincinv(right, answered.sum() - right + 1, RISK) >= precision:
            return max(threshold, float(candidate))
    raise NoPromise(
        f"No threshold vouches for {precision} of the answers that climb the tree. Ask for less, or label more."
    )
