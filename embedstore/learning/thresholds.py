"""Chooses the probability from which answers are accepted, so that they keep a promised precision."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.special import betaincinv
from scipy.stats import binomtest

from embedstore.classification.hierarchy import NOWHERE, Hierarchy
from embedstore.errors import NoPromise
from embedstore.vectors import Indices, Vectors

# The chance allowed for one threshold's bound to be wrong. It is well below the promised one in ten, because the
# best of many thresholds is taken, and because the rows that the promise is later checked on are a sample too.
RISK = 0.02
FOLDS = 20  # of the cross-validation that says which examples are accepted
REJECTED = -1  # the probability of an image that is turned away at any threshold


def min_rows(precision: float) -> int:
    """Returns how many labels it takes to vouch for that precision, if not one of the answers is wrong."""
    return math.ceil(math.log(RISK) / math.log(precision))


def assured_precision(probabilities: Vectors, is_right: NDArray[np.bool_]) -> tuple[Vectors, NDArray[np.float64]]:
    """Returns every possible threshold, descending, and a Clopper-Pearson bound on the precision at or above it."""
    order = np.argsort(-probabilities)
    thresholds = probabilities[order]
    right = np.cumsum(is_right[order])
    wrong = np.arange(1, len(order) + 1) - right
    bounds = np.where(right > 0, betaincinv(np.maximum(right, 1), wrong + 1, RISK), 0)
    # A threshold accepts all of the answers with an equal probability, so only the last of those counts.
    ends_a_tie = np.ones(len(thresholds), bool)
    ends_a_tie[:-1] = thresholds[1:] < thresholds[:-1]
    return thresholds[ends_a_tie], bounds[ends_a_tie]


@dataclass(frozen=True)
class LabelledAnswers:
    """An index's answers to labelled images."""

    probabilities: Vectors  # of each image's best class, or REJECTED
    is_right: NDArray[np.bool_]

    def lowest_threshold(self, is_used: NDArray[np.bool_], precision: float) -> float | None:
        """Returns the lowest threshold at which the marked rows vouch for that precision, if there is one."""
        is_used = is_used & (self.probabilities >= 0)
        thresholds, bounds = assured_precision(self.probabilities[is_used], self.is_right[is_used])
        safe_thresholds = thresholds[bounds >= precision]
        return float(safe_thresholds[-1]) if len(safe_thresholds) else None

    def require_threshold(self, is_representative: NDArray[np.bool_], precision: float) -> float:
        """Returns the lowest threshold for that precision, or raises an error that says why there is none."""
        threshold = self.lowest_threshold(is_representative, precision)
        if threshold is not None:
            return threshold

        count = int(is_representative.sum())
        needed = min_rows(precision)
        if count < needed:
            reason = f"{count} labelled images are too few to vouch for a precision of {precision}. "
            reason += f"That takes {needed} even if none is wrong, and a few hundred in practice."
        else:
            reason = f"On {count:,} labelled images no threshold vouches for a precision of {precision}."
        if left_out := len(is_representative) - count:
            reason += f" {left_out:,} more were suggested, so they are no random sample and do not count."
        fix = "Label more (suggest --random), ask for less, or set a threshold yourself with --min-probability."
        raise NoPromise(f"{reason} {fix}", self.trade_off())

    def accepted_when_held_out(self, is_used: NDArray[np.bool_], precision: float) -> NDArray[np.bool_]:
        """Returns whether each answer is accepted by a threshold that was chosen without it."""
        folds = np.arange(len(is_used)) % FOLDS
        thresholds = np.empty(FOLDS)
        for fold in range(FOLDS):
            threshold = self.lowest_threshold(is_used & (folds != fold), precision)
            thresholds[fold] = np.inf if threshold is None else threshold
        return np.asarray(self.probabilities >= thresholds[folds])

    def trade_off(self) -> pa.Table:
        """Tabulates the thresholds that accept about a tenth, two tenths and so on, with 95% Wilson intervals."""
        deciles = np.quantile(self.probabilities.clip(min=0), np.arange(10) / 10, method="lower")
        thresholds = np.unique(np.floor(deciles.astype(float) * 1e4) / 1e4)  # rounded down to four decimals
        rows = []
        for threshold in thresholds:
            is_right = self.is_right[self.probabilities >= threshold]
            if not len(is_right):
                continue
            coverage = len(is_right) / len(self.is_right)
            low, high = binomtest(int(is_right.sum()), len(is_right)).proportion_ci(method="wilson")
            rows.append((threshold, coverage, is_right.mean(), low, high))
        names = ["min_probability", "coverage", "accuracy", "low", "high"]
        columns = np.reshape(rows, (-1, len(names))).T
        return pa.table(list(columns), names)


def threshold_with_ancestors(
    hierarchy: Hierarchy, probabilities: Vectors, classes: Indices, threshold: float, precision: float
) -> float:
    """Returns the lowest threshold, from that one up, that keeps the precision when ancestors count as answers."""
    leaves = probabilities.argmax(1)
    lineage_probabilities = hierarchy.lineage_probabilities(probabilities)
    true_lineages = hierarchy.lineages[classes]
    for candidate in 1 - np.geomspace(max(1 - threshold, 1e-4), 1e-4, 100):
        answers = hierarchy.first_confident(leaves, lineage_probabilities, candidate)
        is_answered = answers != NOWHERE
        is_right = is_answered & (classes >= 0) & (true_lineages == answers[:, None]).any(1)
        right = int(is_right.sum())
        wrong = is_answered.sum() - right
        if right and betaincinv(right, wrong + 1, RISK) >= precision:
            return max(threshold, float(candidate))
    raise NoPromise(
        f"No threshold vouches for {precision} of the answers that climb the tree. Ask for less, or label more."
    )
