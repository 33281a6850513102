"""An unsure answer climbs its tree, to the first class whose leaves' probabilities add up to enough."""

import numpy as np

from embedstore.formats.index import Index
from embedstore.vectors import Indices, Vectors

NOWHERE = -1


class Hierarchy:
    def __init__(self, index: Index) -> None:
        from scipy.sparse import csr_array  # slow to import, and only a tree needs it

        self.ids = [*index.class_ids, *index.tree.names]  # the leaves first
        number, lines = {key: n for n, key in enumerate(self.ids)}, [index.tree.line(x)[::-1] for x in index.class_ids]
        # [leaves, depth], from each leaf upward. A short line repeats its top.
        self.lines = np.array(
            [[number[line[min(n, len(line) - 1)]] for n in range(max(map(len, lines)))] for line in lines]
        )
        above, leaves = np.array([(number[key], n) for n, line in enumerate(lines) for key in line]).T
        self._below = csr_array((np.ones(len(above), np.float32), (leaves, above)))

    def sums(self, probabilities: Vectors) -> Vectors:
        """[rows, leaves] -> [rows, depth]: those of the best leaf, and of each class above it."""
        return np.take_along_axis(probabilities @ self._below, self.lines[probabilities.argmax(1)], 1)

    def reached(self, leaves: Indices, sums: Vectors, threshold: float) -> Indices:
        """Positions in `ids`, or NOWHERE."""
        is_enough = sums >= np.float32(threshold)
        return np.where(is_enough.any(1), self.lines[leaves, is_enough.argmax(1)], NOWHERE)
