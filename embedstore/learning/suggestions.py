"""Which images to label: those that stand for many others whose class is in doubt.

A label is taken to settle its neighbours in proportion to how alike they are. Each pick is the image that settles the
most doubt that is still open (greedy facility location). Where the index is unsure of everything, that gives a
typical image of each cluster. Where it is sure of most, the picks go to the few clusters that it is not sure of.
"""

import heapq
import logging

import numpy as np
import pyarrow as pa

from embedstore.classification.ranker import Ranker
from embedstore.formats.index import Index
from embedstore.vectors import Indices, Vectors, from_column

log = logging.getLogger(__name__)

POOL = 6000  # candidates that are compared with each other
NEAR_COPY = 0.97  # a cosine
DIMENSIONS = 128
SHARPNESS = 2  # likeness is the cosine about the collection's centre, to this power
DOUBT_POWER = 0.5


def suggest_rows(index: Index, pool: pa.Table, done: pa.Table, count: int) -> Indices:
    """Positions in `pool`, the most useful first. Fewer than `count` if only near copies are left."""
    candidates, labelled = from_column(pool["embedding"]), from_column(done["embedding"])
    if not len(candidates):
        return np.empty(0, np.int64)
    doubt = (1 - Ranker(index, 1)(candidates).probabilities[:, 0]).clip(min=1e-6) ** DOUBT_POWER
    ours, theirs = np.split(_directions(np.concatenate([candidates, labelled])), [len(candidates)])
    likeness, settled = _likeness(ours, ours), _likeness(ours, theirs).max(1, initial=0)

    def gain(row: int) -> float:
        return float((likeness[row] - settled).clip(min=0) @ doubt)

    # A gain can only fall, so a row whose fresh gain beats every stale one is the best.
    queue, picks = sorted((-gain(row), row) for row in range(len(candidates))), list[int]()
    known = np.concatenate([labelled, np.zeros_like(candidates[:count])])
    while queue and len(picks) < count:
        _, row = heapq.heappop(queue)
        if (fresh := -gain(row)) > min(queue[:1], default=(0, 0))[0]:
            heapq.heappush(queue, (fresh, row))
        elif (known @ candidates[row]).max() < NEAR_COPY:
            known[len(labelled) + len(picks)] = candidates[row]
            settled = np.maximum(settled, likeness[row])
            picks.append(row)
    return np.array(picks, np.int64)


def _directions(vectors: Vectors) -> Vectors:
    centred = vectors - vectors.mean(0)
    reduced: Vectors = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -DIMENSIONS:]
    reduced /= np.linalg.norm(reduced, axis=1, keepdims=True).clip(min=1e-9)
    return reduced


def _likeness(some: Vectors, others: Vectors) -> Vectors:
    cosines: Vectors = some @ others.T
    cosines.clip(min=0, out=cosines)
    cosines **= SHARPNESS
    return cosines
