"""Holds the rows that a search has found, and picks the best of them for each query."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from embedstore.classification.group_by import group_numbers, one_row_per_value
from embedstore.vectors import Indices, Vectors

NAME_COLUMNS = ("path", "label", "uri")
LEADING_COLUMNS = ("query", "score", *NAME_COLUMNS)  # Every table of hits starts with these.
VECTOR_COLUMNS = ("embedding", "regions")
GROUP_GROWTH = 4  # Each round of a grouped search asks for this many times more hits.


class Hits(NamedTuple):
    """Candidates with their scores. Each field has one value for each candidate."""

    queries: Indices
    scores: Vectors
    files: Indices  # positions in `Snapshot.searched`
    rows: Indices

    @classmethod
    def concatenate(cls, batches: Sequence["Hits"]) -> "Hits":
        """Joins any number of batches, even none."""
        no_numbers = np.empty(0, np.int64)
        empty = cls(no_numbers, np.empty(0, np.float32), no_numbers, no_numbers)
        fields = zip(empty, *batches, strict=True)
        return cls._make(map(np.concatenate, fields))

    def take(self, which: Indices | NDArray[np.bool_]) -> "Hits":
        return Hits(self.queries[which], self.scores[which], self.files[which], self.rows[which])


def best_hits(hits: Hits, k: int, *, deduplicate: bool) -> Hits:
    """Returns each query's k best hits. With `deduplicate`, an image found several times counts by its best score."""
    hits = hits.take(np.lexsort((-hits.scores, hits.queries)))
    if deduplicate:
        hits = hits.take(_first_occurrences(hits.queries, hits.files, hits.rows))
    return hits.take(_ranks_within_query(hits.queries) < k)


def best_of_groups(find: Callable[[int], pa.Table], column: str, k: int) -> pa.Table:
    """Returns the best hit of each query's k best groups, where a group is a value of `column`.

    `find(n)` gives each query's n best hits. It is asked for ever more, until each query has k groups or runs out.
    """
    wanted = GROUP_GROWTH * k
    while True:
        hits = find(wanted)
        has_run_out = np.bincount(hits["query"].to_numpy()) < wanted
        hits, _ = one_row_per_value(hits, column)
        queries = hits["query"].to_numpy()
        best_rows = _first_occurrences(queries, group_numbers(hits[column]))
        has_enough_groups = np.bincount(queries[best_rows]) >= k
        if (has_enough_groups | has_run_out).all():
            ranks = _ranks_within_query(queries[best_rows])
            return hits.take(best_rows[ranks < k])
        wanted *= GROUP_GROWTH


def _first_occurrences(*keys: Indices) -> Indices:
    """Returns the positions at which a combination of the keys first appears, in rising order."""
    _, positions = np.unique(np.stack(keys), axis=1, return_index=True)
    return np.sort(positions)


def _ranks_within_query(queries: Indices) -> Indices:
    """Numbers each query's hits from 0, given their sorted query numbers."""
    return np.arange(len(queries)) - queries.searchsorted(queries)
