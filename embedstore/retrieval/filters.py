"""Works out which rows of each part meet a search's --where condition."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from embedstore.formats.store.reader import Part, Snapshot
from embedstore.tables.reading import in_chunks
from embedstore.vectors import Indices

if TYPE_CHECKING:
    from embedstore.formats.store.conditions import Condition

PARTS_AT_ONCE = 64  # Tested together, unless the condition needs their vectors.

# Takes a snapshot of the store, and returns the rows of each part that a search may find.
Selection = Callable[[Snapshot], dict[Part, Indices]]


class Filter:
    """A `Selection` by an SQL condition. It reads only the parts that have changed since it was last called."""

    def __init__(self, condition: "Condition") -> None:
        self._condition = condition
        self._lock = threading.Lock()
        self._rows_by_version: dict[object, Indices] = {}

    def __call__(self, store: Snapshot) -> dict[Part, Indices]:
        """Returns the numbers of the rows that meet the condition, for each part."""
        columns = self._condition.needs(store.columns)
        versions = {part: store.version(part, columns) for part in store.files}
        chunk_size = 1 if "embedding" in columns else PARTS_AT_ONCE
        with self._lock:
            changed = (part for part in store.files if versions[part] not in self._rows_by_version)
            for parts in in_chunks(changed, chunk_size):
                tables = [store.read_version(part, columns) for part in parts]
                for part, rows in zip(parts, self._matching_rows(tables), strict=True):
                    self._rows_by_version[versions[part]] = rows
            # Forget the versions that the store no longer has.
            self._rows_by_version = {version: self._rows_by_version[version] for version in versions.values()}
            return {part: self._rows_by_version[version] for part, version in versions.items()}

    def _matching_rows(self, tables: list[pa.Table]) -> list[Indices]:
        """Tests the tables together, and returns the matching row numbers within each."""
        matching = self._condition(pa.concat_tables(tables))
        starts = np.cumsum([0, *map(len, tables)])[:-1]
        by_table = np.split(matching, matching.searchsorted(starts[1:]))
        return [rows - start for rows, start in zip(by_table, starts, strict=True)]
