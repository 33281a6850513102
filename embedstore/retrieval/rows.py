"""Single rows of a store by their numbers, for a search. What has been read stays in memory while there is room."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.files.parquet import read_parquet
from embedstore.formats.store.reader import Part, Store
from embedstore.formats.store.regions import COUNT, is_regions, vectors_in
from embedstore.retrieval.pages import read_rows
from embedstore.retrieval.segment import vectors_of
from embedstore.vectors import Indices, Vectors

KEPT_BYTES = 1 << 30  # of vectors, and again of names


class Kept:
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
        self._vectors, self._names = Kept(), Kept()

    def names(self, store: Store, part: Part, rows: Indices | None, columns: Sequence[str]) -> pa.Table:
        version = (store.version(part, columns), *columns)
        table = self._names(part, version, partial(store.read_version, part, columns))
        return table if rows is None else table.take(rows)

    def vectors(self, store: Store, file: Part, rows: Indices | None = None) -> Vectors:
        """A file of regions has COUNT rows for each image."""
        dimension, of_regions = store.space.dimension, is_regions(file.uri)
        column, size = ("regions", dimension + 4) if of_regions else ("embedding", 4 * dimension)
        if rows is not None:
            with file.unchanged():
                if (few := read_rows(file, column, rows, size)) is not None:
                    return vectors_in(few) if of_regions else few.view(np.float32)
        whole: Vectors = self._vectors(file, file, partial(vectors_of, store, file))
        return whole if rows is None else whole[rows]

    def regions(self, store: Store, part: Part, rows: Indices) -> pa.Array:
        """As `Store.read` gives them."""
        for file in (file for file, own in store.regions.items() if own == part):
            places = pc.index_in(pa.array(rows), pa.array(self.owners(store, file)))
            with file.unchanged():
                few = read_rows(
                    file, "regions", places.drop_null().to_numpy().astype(np.int64), COUNT * (store.space.dimension + 4)
                )
            if few is None:
                return store.read_version(part, ["regions"])[0].take(rows).combine_chunks()
            return pa.array(map(bytes, few), pa.binary()).take(pc.index_in(places, places.drop_null()))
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
