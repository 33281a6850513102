"""Whether an image is of any of the classes, without labels.

Its classes are set against a general vocabulary, which they may trail by a few logits: the right word may be in both.
A model that was trained with a sigmoid also says by itself how well a text fits, and that is added.
The two bars were chosen on halves of Caltech-101, on TrashNet, EuroSAT and Caltech-101 against each other, and on
ImageNet's birds and dogs. `pipelines.piles` measures them on other pairs.
"""

import logging
import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from embedstore.formats.index import Index, NoneRule
from embedstore.vectors import Vectors

log = logging.getLogger(__name__)

BAR, BAR_WITH_SIGMOID = -6.0, -14.4  # logits. The second is for ten classes.
CROWDING = 1.5  # the more classes, the better one of them fits any image. Chosen on random sets of ImageNet's.
SOFTNESS, DRIFT = 1.5, 5.0  # logits: how sharp the line between the two kinds is, and how far labels may move it
STAND_INS = 10  # labels of classes
HINT_ROWS, HINT_FROM = 512, 0.25


def none_rule(temperature: float, offset: float | None, classes: int) -> NoneRule:
    bar = BAR if offset is None else BAR_WITH_SIGMOID - offset + CROWDING * math.log(classes / 10)
    return NoneRule(temperature, float(offset is not None), bar, bar)


class OpenSetRule:
    def __init__(self, index: Index) -> None:
        assert index.none_rule and index.vocabulary is not None
        self.rule, classes = index.none_rule, index.text_prototypes[~index.background]
        self._texts = [each.T / np.float32(self.rule.temperature) for each in (classes, index.vocabulary)]

    def __call__(self, vectors: Vectors) -> Vectors:
        (best, classes), (_, words) = (_best_and_total(vectors @ each) for each in self._texts)
        return classes - words + self.rule.weight * best

    def is_none(self, vectors: Vectors) -> NDArray[np.bool_]:
        return self(vectors) < self.rule.bar


def tuned(index: Index, vectors: Vectors, is_none: NDArray[np.bool_], collection: Vectors) -> Index:
    """With the bar at which the labels are likeliest, drawn toward the usual one.

    Labels of (none) alone would only ever raise it. So while there are few others, the images of the `collection` that
    it accepts stand in for them.
    """
    belonging = OpenSetRule(index)
    bars = belonging.rule.usual_bar + np.linspace(-3, 3, 241) * DRIFT
    wrong_side = (belonging(vectors) - bars[:, None]) * np.where(is_none, 1, -1) / SOFTNESS
    loss = np.logaddexp(0, wrong_side).sum(1) + ((bars - belonging.rule.usual_bar) / DRIFT) ** 2 / 2
    if len(accepted := (scores := belonging(collection))[scores >= belonging.rule.usual_bar]):
        loss += max(0, STAND_INS - (~is_none).sum()) * np.logaddexp(0, (bars[:, None] - accepted) / SOFTNESS).mean(1)
    return replace(index, none_rule=belonging.rule._replace(bar=float(bars[loss.argmin()])))


def hint_at_none(index: Index, vectors: Vectors) -> None:
    if index.none_rule and not index.allow_none and not index.background.any() and len(vectors) >= 20:
        some = vectors[:: -(-len(vectors) // HINT_ROWS)]
        if (share := OpenSetRule(index).is_none(some).mean()) >= HINT_FROM:
            message = (
                "%.0f%% of a sample of %d images look like none of the classes. --allow-none would turn them away."
            )
            log.info(message, 100 * share, len(some))


def _best_and_total(logits: Vectors) -> tuple[Vectors, Vectors]:
    logits -= (best := logits.max(1))[:, None]
    return best, best + np.log(np.exp(logits, out=logits).sum(1))
