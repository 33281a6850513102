"""Single rows of a store by their numbers, for a search. What has been read stays in memory while there is room."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.store.reader import Part, Store
from embedstore.formats.store.regions import COUNT, vectors_in
from embedstore.retrieval.parquet_pages import read_rows
from embedstore.retrieval.segment import vectors_of
from embedstore.tables.parquet import read_parquet
from embedstore.vectors import Indices, Vectors

KEPT_BYTES = 1 << 30  # of vectors, and again of names


class PartCache:
    def __init__(self) -> None:
        self._values: dict[str, tuple[Hashable, Any]] = {}

    def __call__(self, part: Part, version: Hashable, read: Callable[[], Any]) -> Any:
        if (known := self._values.get(part.uri)) and known[0] == version:
            return known[1]
        value = read()
        if known or sum(each.nbytes for _, each in [*self._values.values()]) + value.nbytes <= KEPT_BYTES:
            self._values[part.uri] = version, value
        return value


class Rows:
    """Each method raises `PartChanged` if the file is no longer that version."""

    def __init__(self) -> None:
        self._vectors, self._names = PartCache(), PartCache()

    def names(self, store: Store, part: Part, rows: Indices | None, columns: Sequence[str]) -> pa.Table:
        version = (store.version(part, columns), *columns)
        table = self._names(part, version, partial(store.read_version, part, columns))
        if rows is None:
            return table
        return table.slice(rows[0], 1) if len(rows) == 1 else table.take(rows)  # a slice is ten times as quick

    def all_vectors(self, store: Store, file: Part) -> Vectors:
        """A file of regions has COUNT rows for each image."""
        vectors: Vectors = self._vectors(file, file, partial(vectors_of, store, file))
        return vectors

    def vectors(self, store: Store, files: Indices, rows: Indices) -> Vectors:
        """[rows, dim], for rows of the files at those positions in `store.searched`. They come file by file."""
        dimension = store.space.dimension
        vectors = np.empty((len(rows), dimension), np.float32)
        if not len(rows):
            return vectors
        out, size = vectors.data.cast("B"), 4 * dimension
        edges = [0, *(np.flatnonzero(np.diff(files)) + 1).tolist(), len(rows)]
        file_numbers, row_numbers = files.tolist(), rows.tolist()
        for start, end in pairwise(edges):
            file = store.searched[file_numbers[start]]
            if file in store.regions:
                vectors[start:end] = self._region_vectors(store, file, row_numbers[start:end])
            elif not read_rows(file, "embedding", row_numbers[start:end], out[start * size : end * size]):
                vectors[start:end] = self.all_vectors(store, file)[rows[start:end]]
        return vectors

    def _region_vectors(self, store: Store, file: Part, rows: list[int]) -> Vectors:
        records = np.empty((len(rows), store.space.dimension + 4), np.uint8)
        if read_rows(file, "regions", rows, records.data.cast("B")):
            return vectors_in(records)
        return self.all_vectors(store, file)[rows]

    def regions(self, store: Store, part: Part, rows: Indices) -> pa.Array:
        """As `Store.read` gives them."""
        for file in (file for file, own in store.regions.items() if own == part):
            places = pc.index_in(pa.array(rows), pa.array(self.owners(store, file)))
            found = places.drop_null()
            records = np.empty((len(found), COUNT * (store.space.dimension + 4)), np.uint8)
            if len(found) and not read_rows(file, "regions", found.to_pylist(), records.data.cast("B")):
                return store.read_version(part, ["regions"])[0].take(rows).combine_chunks()
            return pa.array(map(bytes, records), pa.binary()).take(pc.index_in(places, found))
        return pa.nulls(len(rows), pa.binary())

    def owners(self, store: Store, file: Part) -> Indices:
        """For each image of a file of regions, its row in the part, or -1."""

        def read() -> Indices:
            with file.unchanged():
                ours = read_parquet(file.uri, ["content_hash"])[0]
            theirs = store.read_version(store.regions[file], ["content_hash"])[0]
            if theirs.take(rows := np.flatnonzero(pc.is_in(theirs, ours))).equals(ours):  # so each copy has its own
                return rows
            return np.asarray(pc.index_in(ours, theirs).fill_null(-1), np.int64)

        return np.asarray(self._names(file, (file, store.regions[file]), read))
