"""Active learning: picks the images to label, which are those that stand for many others whose class is in doubt.

A label is taken to settle its neighbours in proportion to how alike they are. Each pick is the image that settles the
most doubt that is still open (greedy facility location). Where the index is unsure of everything, that gives a
typical image of each cluster. Where it is sure of most, the picks go to the few clusters that it is not sure of.
"""

import heapq

import numpy as np
import pyarrow as pa

from embedstore.classification.ranker import Ranker
from embedstore.classification.sampling import VECTOR_COLUMNS
from embedstore.formats.index import Index
from embedstore.formats.store.extras import LAYERS
from embedstore.learning.layer_features import enough_have_layers, joined_vectors, transform_for
from embedstore.learning.pca import reduced_directions
from embedstore.vectors import Indices, Vectors, from_column

POOL = 6000  # candidates that are compared with each other
NEAR_COPY_COSINE = 0.97  # an image with this cosine to a labelled or picked one is not picked
DIMENSIONS = 128  # in which images are compared
SIMILARITY_POWER = 2  # similarity is the cosine about the collection's centre, to this power


def suggest_rows(index: Index, pool: pa.Table, done: pa.Table, count: int) -> Indices:
    """Returns the positions in `pool` of the images to label, the most useful first.

    `done` are the images that have a label. There are fewer than `count` if only near copies are left.
    """
    candidates = from_column(pool["embedding"])
    labelled = from_column(done["embedding"])
    if not len(candidates):
        return np.empty(0, np.int64)
    confidence = Ranker(index, 1)(candidates, pool[LAYERS.column]).probabilities[:, 0]
    doubt = (1 - confidence).clip(min=1e-6)
    candidate_directions, labelled_directions = _joint_directions(index, pool, done)
    similarity = _similarity(candidate_directions, candidate_directions)
    settled = _similarity(candidate_directions, labelled_directions).max(1, initial=0)

    def gain(row: int) -> float:
        return float((similarity[row] - settled).clip(min=0) @ doubt)

    # A gain can only fall, so a row whose fresh gain beats every stale one is the best.
    # Gains are negated in the queue, because a heap gives its smallest item first.
    queue = sorted((-gain(row), row) for row in range(len(candidates)))
    picks: list[int] = []
    covered = np.concatenate([labelled, np.zeros_like(candidates[:count])])  # with room for the picks
    while queue and len(picks) < count:
        _, row = heapq.heappop(queue)
        fresh_gain = gain(row)
        best_stale_gain = -queue[0][0] if queue else 0
        if fresh_gain < best_stale_gain:
            heapq.heappush(queue, (-fresh_gain, row))
        elif (covered @ candidates[row]).max() < NEAR_COPY_COSINE:
            covered[len(labelled) + len(picks)] = candidates[row]
            settled = np.maximum(settled, similarity[row])
            picks.append(row)
    return np.array(picks, np.int64)


def _joint_directions(index: Index, candidates: pa.Table, labelled: pa.Table) -> tuple[Vectors, Vectors]:
    """Reduces the vectors of both sets by the same PCA. Layer features take part if the images have them."""
    rows = pa.concat_tables([candidates.select(VECTOR_COLUMNS), labelled.select(VECTOR_COLUMNS)])
    if enough_have_layers(rows):
        vectors = joined_vectors(index.layered.transform if index.layered else transform_for(rows), rows)
    else:
        vectors = from_column(rows["embedding"])
    directions = reduced_directions(vectors, vectors.mean(0), DIMENSIONS)
    return directions[: len(candidates)], directions[len(candidates) :]


def _similarity(rows: Vectors, others: Vectors) -> Vectors:
    """Returns [rows, others], from 0 to 1. It works in place, because the matrix is large."""
    cosines: Vectors = rows @ others.T
    cosines.clip(min=0, out=cosines)
    cosines **= SIMILARITY_POWER
    return cosines
