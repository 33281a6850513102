"""Falls back from an unsure class to its first ancestor whose leaves' probabilities add up to enough."""

import numpy as np

from embedstore.formats.index import Index
from embedstore.vectors import Indices, Vectors

NOWHERE = -1  # not even the top of the tree is likely enough


class Hierarchy:
    """An index's tree of classes, as arrays.

    `ids` lists the leaves and then the inner classes. `lineages` [leaves, depth] holds positions in `ids`, from each
    leaf upward. A short lineage repeats its top.
    """

    def __init__(self, index: Index) -> None:
        from scipy.sparse import csr_array  # slow to import, and only a tree needs it

        self.ids = [*index.class_ids, *index.tree.names]
        position = {class_id: number for number, class_id in enumerate(self.ids)}
        lineages = []
        for leaf_id in index.class_ids:
            lineages.append([position[class_id] for class_id in index.tree.line(leaf_id)[::-1]])
        depth = max(map(len, lineages))
        self.lineages = np.array([lineage + [lineage[-1]] * (depth - len(lineage)) for lineage in lineages])

        # [leaves, ids]: 1 where the leaf is that class, or lies below it.
        leaves = np.arange(len(lineages)).repeat([len(lineage) for lineage in lineages])
        ancestors = np.concatenate(lineages)
        self._membership = csr_array((np.ones(len(leaves), np.float32), (leaves, ancestors)))

    def lineage_probabilities(self, probabilities: Vectors) -> Vectors:
        """Returns the probability of the best leaf and of each class above it: [rows, leaves] -> [rows, depth]."""
        best_lineages = self.lineages[probabilities.argmax(1)]
        return np.take_along_axis(probabilities @ self._membership, best_lineages, 1)

    def first_confident(self, leaves: Indices, lineage_probabilities: Vectors, threshold: float | Vectors) -> Indices:
        """Returns the first class from each leaf upward that reaches the threshold: a position in `ids`, or NOWHERE.

        The threshold is one number, or [rows, 1].
        """
        is_enough = lineage_probabilities >= np.asarray(threshold, np.float32)
        return np.where(is_enough.any(1), self.lineages[leaves, is_enough.argmax(1)], NOWHERE)
