"""Reads a store's vectors into one matrix, with little memory besides it."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from embedstore.formats.store.reader import Part, Store
from embedstore.resources import usable_cores
from embedstore.vectors import Indices, Vectors, from_column

if TYPE_CHECKING:
    from embedstore.formats.store.conditions import Condition

PARTS_PER_READER = 24  # a reader needs the memory of about three parts, so all of them add an eighth to the matrix
MIN_READERS = 2


def read_matrix(store: Store, where: "Condition | None") -> Vectors:
    """Returns [rows, dim] for the rows that meet the condition, in the order in which `Store.scan` yields them."""
    return store.retrying(partial(_read_matrix, where=where))


def _read_matrix(store: Store, where: "Condition | None") -> Vectors:
    """Counts the rows first, so that threads can copy each part straight to its place."""
    selections = [_selected_rows(store, part, where) for part in store.files]
    edges = np.cumsum([0, *map(len, selections)])
    matrix = np.empty((edges[-1], store.space.dimension), np.float32)

    def fill(number: int) -> None:
        rows = selections[number]
        if not len(rows):
            return
        vectors = from_column(store.read_version(store.files[number], ["embedding"])["embedding"])
        # With the default mode, NumPy would copy through a buffer.
        np.take(vectors, rows, axis=0, out=matrix[edges[number] : edges[number + 1]], mode="clip")

    readers = min(usable_cores(), max(MIN_READERS, len(store.files) // PARTS_PER_READER))
    newest_first = reversed(range(len(store.files)))  # a running encode-images will soon replace the newest part
    with ThreadPoolExecutor(readers, "vectors") as threads:
        list(threads.map(fill, newest_first))
    return matrix


def _selected_rows(store: Store, part: Part, where: "Condition | None") -> Indices:
    """Returns the numbers of a part's rows that meet the condition."""
    if where is None:
        return np.arange(len(store.read_version(part, ["size"])))
    return where(store.read_version(part, where.needs(store.columns)))
