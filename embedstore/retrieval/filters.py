"""The rows of each part that a search may find."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from embedstore.formats.store.reader import Part, Store
from embedstore.tables.reading import in_chunks
from embedstore.vectors import Indices

if TYPE_CHECKING:
    from embedstore.formats.store.conditions import Condition

PARTS_AT_ONCE = 64

Selection = Callable[[Store], dict[Part, Indices]]


class Filter:
    """It reads only the parts that have changed since it was last asked."""

    def __init__(self, condition: "Condition") -> None:
        self._condition, self._lock = condition, threading.Lock()
        self._known: dict[object, Indices] = {}

    def __call__(self, store: Store) -> dict[Part, Indices]:
        needs = self._condition.needs(store.columns)
        keys = {part: store.version(part, needs) for part in store.files}
        with self._lock:
            unknown = (part for part in store.files if keys[part] not in self._known)
            for parts in in_chunks(unknown, 1 if "embedding" in needs else PARTS_AT_ONCE):
                tables = [store.read_version(part, needs) for part in parts]
                rows, starts = self._condition(pa.concat_tables(tables)), np.cumsum([0, *map(len, tables)])
                for part, start, own in zip(parts, starts, np.split(rows, rows.searchsorted(starts[1:])), strict=False):
                    self._known[keys[part]] = own - start
            self._known = {key: self._known[key] for key in keys.values()}
            return {part: self._known[key] for part, key in keys.items()}
