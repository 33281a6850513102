"""Reads a store's vectors into one matrix, with little memory besides it."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from embedstore.formats.store.reader import Part, Snapshot
from embedstore.resources import usable_cores
from embedstore.retrieval.parquet_pages import read_column
from embedstore.vectors import Indices, Vectors, from_column

if TYPE_CHECKING:
    from embedstore.formats.store.conditions import Condition

MAX_READERS = 4  # each may hold a part of its own, and more would wait for the memory bus


class _Selection(NamedTuple):
    """The rows of one part that go into the matrix."""

    part: Part
    part_rows: int  # how many it has in all
    rows: Indices


def read_matrix(store: Snapshot, where: "Condition | None") -> Vectors:
    """Returns [rows, dim] for the rows that meet the condition, in the order in which `Snapshot.scan` yields them."""
    return store.retrying(partial(_read_matrix, where=where))


def _read_matrix(store: Snapshot, where: "Condition | None") -> Vectors:
    """Counts the rows first, so that threads can read each part straight to its place."""
    selections = [_select(store, part, where) for part in store.files]
    edges = np.cumsum([len(selection.rows) for selection in selections])
    matrix = np.empty((edges[-1], store.space.dimension), np.float32)
    blocks = np.split(matrix, edges[:-1])
    with ThreadPoolExecutor(min(usable_cores(), MAX_READERS), "vectors") as threads:
        # The newest part comes first, since a running encode-images will soon replace it.
        list(threads.map(partial(_fill, store), reversed(selections), reversed(blocks)))
    return matrix


def _select(store: Snapshot, part: Part, where: "Condition | None") -> _Selection:
    rows = store.read_version(part, where.needs(store.columns) if where else ["size"])
    return _Selection(part, len(rows), where(rows) if where else np.arange(len(rows)))


def _fill(store: Snapshot, selection: _Selection, block: Vectors) -> None:
    """Reads the selected vectors of one part into their block of the matrix."""
    if not len(block):
        return
    is_whole_part = len(block) == selection.part_rows
    vectors = block if is_whole_part else np.empty((selection.part_rows, block.shape[1]), np.float32)
    if not read_column(selection.part, "embedding", vectors.data.cast("B")):
        vectors[:] = from_column(store.read_version(selection.part, ["embedding"])["embedding"])
    if not is_whole_part:
        np.take(vectors, selection.rows, axis=0, out=block, mode="clip")  # the default mode copies through a buffer
