"""Reads single rows of a store by their numbers. What has been read stays in memory while there is room."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.store.reader import Part, Snapshot
from embedstore.formats.store.regions import COUNT, vectors_in
from embedstore.retrieval.parquet_pages import FLOAT_BYTES, read_rows
from embedstore.retrieval.segment import vectors_of
from embedstore.tables.parquet import read_parquet
from embedstore.vectors import Indices, Vectors

MAX_CACHE_BYTES = 1 << 30  # For each cache. A reader has one for vectors and one for other columns.
BOX_BYTES = 4  # A region's record is one byte for each dimension, and then its box.


def equal_runs(values: Indices) -> Iterator[tuple[int, int]]:
    """Yields the start and end of each run of equal values. No values at all are one empty run."""
    changes = np.flatnonzero(np.diff(values)) + 1
    return pairwise([0, *changes.tolist(), len(values)])


class PartCache:
    """Keeps one array or table for each part, until it is full. Only a part's newer version evicts anything."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[Hashable, Any]] = {}  # by uri: the version and the value

    def get(self, part: Part, version: Hashable, read: Callable[[], Any]) -> Any:
        """Returns the cached value if it is of that version, and otherwise calls `read`."""
        entry = self._entries.get(part.uri)
        if entry is not None:
            cached_version, value = entry
            if cached_version == version:
                return value
        value = read()
        if entry is not None or self._used_bytes() + value.nbytes <= MAX_CACHE_BYTES:
            self._entries[part.uri] = (version, value)
        return value

    def _used_bytes(self) -> int:
        entries = list(self._entries.values())  # a copy, since another thread may add one
        return sum(value.nbytes for _, value in entries)


class RowReader:
    """Reads rows by their numbers. Each method raises `PartChanged` if the file is no longer that version."""

    def __init__(self) -> None:
        self._vector_cache = PartCache()
        self._column_cache = PartCache()

    def columns(self, store: Snapshot, part: Part, rows: Indices, names: Sequence[str]) -> pa.Table:
        """Returns the named columns for those rows of a part."""
        version = (store.version(part, names), *names)
        table = self._column_cache.get(part, version, partial(store.read_version, part, names))
        if len(rows) == 1:
            return table.slice(rows[0], 1)  # ten times as quick as `take`
        return table.take(rows)

    def all_vectors(self, store: Snapshot, file: Part) -> Vectors:
        """Returns every vector of a file. A file of regions has COUNT rows for each image."""
        vectors: Vectors = self._vector_cache.get(file, file, partial(vectors_of, store, file))
        return vectors

    def vectors(self, store: Snapshot, files: Indices, rows: Indices) -> Vectors:
        """Returns [rows, dim] for rows of the files at those positions in `store.searched`, given file by file."""
        dimension = store.space.dimension
        vectors = np.empty((len(rows), dimension), np.float32)
        if not len(rows):
            return vectors
        buffer = vectors.data.cast("B")
        row_bytes = FLOAT_BYTES * dimension
        file_numbers = files.tolist()
        row_numbers = rows.tolist()
        for start, end in equal_runs(files):
            file = store.searched[file_numbers[start]]
            file_rows = row_numbers[start:end]
            if file in store.regions:
                vectors[start:end] = self._region_vectors(store, file, file_rows)
                continue
            was_read = read_rows(file, "embedding", file_rows, buffer[start * row_bytes : end * row_bytes])
            if not was_read:
                vectors[start:end] = self.all_vectors(store, file)[rows[start:end]]
        return vectors

    def _region_vectors(self, store: Snapshot, file: Part, rows: list[int]) -> Vectors:
        records = np.empty((len(rows), store.space.dimension + BOX_BYTES), np.uint8)
        if read_rows(file, "regions", rows, records.data.cast("B")):
            return vectors_in(records)
        return self.all_vectors(store, file)[rows]

    def regions(self, store: Snapshot, part: Part, rows: Indices) -> pa.Array:
        """Returns the `regions` column for those rows of a part, as `Snapshot.read` gives it."""
        file = next((file for file, owner in store.regions.items() if owner == part), None)
        if file is None:
            return pa.nulls(len(rows), pa.binary())

        # Where each image lies in the file of regions, or null if it has none.
        positions = pc.index_in(pa.array(rows), pa.array(self.image_rows(store, file)))
        present = positions.drop_null()
        records = np.empty((len(present), COUNT * (store.space.dimension + BOX_BYTES)), np.uint8)
        if len(present) and not read_rows(file, "regions", present.to_pylist(), records.data.cast("B")):
            return store.read_version(part, ["regions"])[0].take(rows).combine_chunks()
        values = pa.array(map(bytes, records), pa.binary())
        return values.take(pc.index_in(positions, present))

    def image_rows(self, store: Snapshot, file: Part) -> Indices:
        """Returns, for each image in a file of regions, its row in the part, or -1 if it has left."""
        part = store.regions[file]

        def read() -> Indices:
            with file.unchanged():
                region_hashes = read_parquet(file.uri, ["content_hash"])[0]
            part_hashes = store.read_version(part, ["content_hash"])[0]
            # If the files agree in order, matching by position gives each copy of an image its own row.
            rows = np.flatnonzero(pc.is_in(part_hashes, region_hashes))
            if part_hashes.take(rows).equals(region_hashes):
                return rows
            return np.asarray(pc.index_in(region_hashes, part_hashes).fill_null(-1), np.int64)

        return np.asarray(self._column_cache.get(file, (file, part), read))
