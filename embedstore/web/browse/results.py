"""Remembers the lists of images that pages are showing.

A page names images by their positions in such a list. So paging, labelling and downloading act on exactly the images
that it has counted, even when a new label has since taken one out of the filter.
"""

import secrets
import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.hash_index import NOTHING
from embedstore.formats.store.reader import Snapshot
from embedstore.vectors import Indices
from embedstore.web.browse.ranking import Ranking
from embedstore.web.collection import Collection
from embedstore.web.filters import ColumnFilter

# The lists that were used longest ago are forgotten beyond either limit. A row takes 8 bytes.
MAX_RESULTS = 1000
MAX_KEPT_ROWS = 32_000_000
MIN_RESULTS = 8  # These are kept however long they are.
ID_BYTES = 12


@dataclass(frozen=True)
class Results:
    """The images that passed some filters at one moment: in the store's order, or strongest first for a search."""

    keys: Indices
    filters: Sequence[ColumnFilter]
    passing: int  # The rows that passed the filters. A search may have ranked fewer.
    ranking: Ranking | None
    ranks: Indices  # Under a search, each image's position in the ranking.

    @classmethod
    def find(
        cls, collection: Collection, filters: Sequence[ColumnFilter], ranking: Ranking | None, store: Snapshot
    ) -> "Results":
        """Lists the rows that pass the filters, among all or among those of a ranking."""
        passing_keys = collection.keys(store, collection.selection(filters, store))
        if ranking is None:
            return cls(passing_keys, filters, len(passing_keys), None, NOTHING)
        # Arrow hashes the second argument. A ranking is short, and the passing rows may be the whole store.
        passing_ranks = pc.index_in(pa.array(passing_keys), pa.array(ranking.keys)).drop_null()
        ranks = np.unique(np.asarray(passing_ranks, np.int64))
        return cls(ranking.keys[ranks], filters, len(passing_keys), ranking, ranks)

    @property
    def kept_rows(self) -> int:
        return len(self.ranking.keys if self.ranking else self.keys)

    def positions(self, ranges: object) -> Indices:
        """Returns the positions in a client's list of [start, end) ranges, in order and each once."""
        problem = f"Expected ranges as a JSON list of [start, end], from 0 to {len(self.keys)}."
        if not isinstance(ranges, list):
            raise EmbedstoreError(problem)
        is_chosen = np.zeros(len(self.keys), bool)
        for bounds in ranges:
            match bounds:
                case [int(start), int(end)] if 0 <= start <= end <= len(self.keys):
                    is_chosen[start:end] = True
                case _:
                    raise EmbedstoreError(problem)
        return np.flatnonzero(is_chosen)


class ResultsCache:
    """Keeps lists under ids that cannot be guessed. Threads may share one."""

    def __init__(self) -> None:
        self._results: OrderedDict[str, Results] = OrderedDict()  # The most recently used is last.
        self._kept_rows = 0
        self._lock = threading.Lock()

    def add(self, results: Results) -> str:
        """Keeps a list, and returns its id."""
        results_id = secrets.token_hex(ID_BYTES)
        with self._lock:
            self._results[results_id] = results
            self._kept_rows += results.kept_rows
            while self._is_too_full():
                _, forgotten = self._results.popitem(last=False)
                self._kept_rows -= forgotten.kept_rows
        return results_id

    def get(self, results_id: str) -> Results | None:
        """Returns a list, or None if it has been forgotten."""
        with self._lock:
            if results_id in self._results:
                self._results.move_to_end(results_id)
            return self._results.get(results_id)

    def _is_too_full(self) -> bool:
        if len(self._results) <= MIN_RESULTS:
            return False
        return len(self._results) > MAX_RESULTS or self._kept_rows > MAX_KEPT_ROWS
