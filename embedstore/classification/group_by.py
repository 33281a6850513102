"""--group-by: the images that share a value of some column, as one row."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.store.labels import Origin, is_users
from embedstore.formats.store.regions import records_of
from embedstore.formats.store.value_types import converted
from embedstore.vectors import Indices, Vectors, from_column, with_columns

ROWS_AT_ONCE = 16_384
OF_THE_TYPICAL = ("uri", "path", "source", "content_hash")
OF_EACH = {"uris": "uri", "paths": "path", "content_hashes": "content_hash"}
VECTORS_AT_ONCE = 8192  # of a large group


class SpooledVectors:
    """Some rows of a temporary file, of which only a slice at a time is in memory."""

    def __init__(self, file: BinaryIO, rows: Indices, dimension: int) -> None:
        self._file = file
        self._rows = rows
        self._dimension = dimension

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, span: slice) -> Vectors:
        rows = self._rows[span]
        vectors = np.empty((len(rows), self._dimension), np.float32)
        runs = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
        offsets = (rows * vectors.itemsize * self._dimension).tolist()
        for start, end in pairwise(runs) if len(rows) else ():
            os.preadv(self._file.fileno(), [vectors[start:end].data], offsets[start])
        return vectors


GroupVectors = Vectors | SpooledVectors
Batch = tuple[pa.Table, GroupVectors, Indices | None]  # rows, their images' vectors, and where each row's start


def blocks_of(vectors: GroupVectors) -> Iterator[tuple[slice, Vectors]]:
    for start in range(0, len(vectors), VECTORS_AT_ONCE):
        span = slice(start, start + VECTORS_AT_ONCE)
        yield span, vectors[span]


def group_sums(vectors: GroupVectors, starts: Indices, weights: Vectors | None = None) -> Vectors:
    """[groups, dim]: the sum of each run of vectors."""
    groups = np.arange(len(starts)).repeat(np.diff(starts, append=len(vectors)))
    sums = np.zeros((len(starts), vectors[:1].shape[1]), np.float32)
    for span, block in blocks_of(vectors):
        present, firsts = np.unique(groups[span], return_index=True)
        sums[present] += np.add.reduceat(block if weights is None else block * weights[span, None], firsts)
    return sums


def matched_per_group(rows: pa.Table, match: Callable[[pa.Table], pa.Array]) -> pa.Array:
    """What `match` says of each row. A group gets the label that its images agree on, or all of their tags."""
    if "uris" not in rows.column_names:
        return match(rows)
    images = pa.table({one: pc.list_flatten(rows[x]) for x, one in OF_EACH.items() if x in rows.column_names})
    given, found = match(images), defaultdict[int, list[Any]](list)
    for group, each in zip(pc.list_parent_indices(rows["uris"]).to_pylist(), given.to_pylist(), strict=True):
        if each is not None:
            found[group].append(each)
    if pa.types.is_list(given.type):
        merged = {group: [*dict.fromkeys(chain(*tags))] for group, tags in found.items()}
    else:
        merged = {group: labels[0] for group, labels in found.items() if len({*labels}) == 1}
    return pa.array(map(merged.get, range(len(rows))), given.type)


def group_numbers(values: pa.ChunkedArray) -> Indices:
    """An image without a value is a group of its own."""
    if pa.types.is_nested(values.type):
        values = converted(values, pa.string())
    numbers = pc.index_in(values, known := values.unique().drop_null()).fill_null(-1).to_numpy().astype(np.int64)
    return np.asarray(np.where(numbers < 0, len(known) + np.cumsum(numbers < 0) - 1, numbers))


def members(rows: pa.Table, starts: Indices) -> dict[str, pa.Array]:
    """The columns that say which images each run of rows has."""
    edges, lists = np.append(starts, len(rows)), OF_EACH | {"regions": "regions"}
    return {"images": np.diff(edges)} | {
        name: pa.ListArray.from_arrays(edges, rows[one].combine_chunks())
        for name, one in lists.items()
        if one in rows.column_names
    }


def in_groups(parts: Iterable[pa.Table], column: str, fitted: pa.Array) -> Iterator[Batch]:
    """A row for each group, the vectors of its images, and where each group's start. `fitted` are content hashes.

    A group may be spread over the whole store, so the vectors and the regions wait in temporary files.
    """
    with tempfile.TemporaryFile() as spool, tempfile.TemporaryFile() as regions:
        tables = []
        for part in parts:
            spool.write((vectors := from_column(part["embedding"])).data)
            if "regions" in part.column_names:
                regions.write(records_of(part["regions"], vectors.shape[1]).tobytes())
                part = with_columns(part, regions=part["regions"].is_valid())
            tables.append(part.drop_columns("embedding"))
        if not tables:
            return
        spool.flush()
        regions.flush()
        rows = pa.concat_tables(tables).combine_chunks()
        dimension = vectors.shape[1]
        del tables, part, vectors
        numbers = group_numbers(rows[column])
        has = np.asarray(rows["regions"]) if "regions" in rows.column_names else np.zeros(len(rows), bool)
        records = np.memmap(regions, np.uint8, "r").reshape(has.sum(), -1) if has.any() else np.empty((0, 0), np.uint8)
        order, edges = np.argsort(numbers, kind="stable"), np.append(0, np.bincount(numbers).cumsum())
        cuts = np.unique(np.append(edges.searchsorted(np.arange(0, len(rows), ROWS_AT_ONCE)), len(edges) - 1))
        places = has.cumsum() - 1
        for first, last in pairwise(cuts):
            chosen, starts = order[edges[first] : edges[last]], edges[first:last] - edges[first]
            images = rows if np.array_equal(chosen, np.arange(len(rows))) else rows.take(chosen)
            own: GroupVectors = SpooledVectors(spool, chosen, dimension)
            if len(own) <= 2 * ROWS_AT_ONCE:
                own = own[:]
            if "regions" in rows.column_names:
                theirs = [records[places[n]].tobytes() if has[n] else None for n in chosen]
                images = with_columns(images, regions=pa.array(theirs, pa.binary()))
            yield _merged(images, own, starts, fitted), own, starts


def _merged(rows: pa.Table, vectors: GroupVectors, starts: Indices, fitted: pa.Array) -> pa.Table:
    """The image nearest to its group's mean stands for it. Any other column has a value where the images agree."""
    sizes = np.diff(starts, append=len(rows))
    group = np.arange(len(starts)).repeat(sizes)
    sums = group_sums(vectors, starts)
    nearness = np.concatenate([np.einsum("rd,rd->r", block, sums[group[span]]) for span, block in blocks_of(vectors)])
    typical, is_fitted = np.lexsort((-nearness, group))[starts], pc.is_in(rows["content_hash"], fitted).to_numpy()
    others = [name for name in rows.column_names if name not in (*OF_THE_TYPICAL, "origin", "regions")]
    agreed = {name: _agreed(rows[name].combine_chunks(), starts) for name in others}
    a_fitted_one = np.lexsort((-nearness, ~is_fitted, group))[starts]  # or else the typical one
    origins = np.where(is_users(np.maximum.reduceat(rows["origin"].to_numpy(), starts)), Origin.FILE, Origin.NOBODY)
    return with_columns(
        rows.select(OF_THE_TYPICAL).take(typical),
        **agreed,
        origin=origins.astype(np.int8),
        content_hash=rows["content_hash"].take(a_fitted_one),
        **members(rows, starts),
    )


def _agreed(values: pa.Array, starts: Indices) -> pa.Array:
    """For each run of values, the one that all of them have that are not null. It is null if they differ."""
    if values.null_count == len(values):
        return pa.nulls(len(starts), values.type)
    comparable = converted(values, pa.string()) if pa.types.is_nested(values.type) else values
    codes = comparable.dictionary_encode().indices.fill_null(-1).to_numpy()
    highest = np.maximum.reduceat(codes, starts)
    lowest = np.minimum.reduceat(np.where(codes < 0, len(codes), codes), starts)
    a_set_one = np.maximum.reduceat(np.where(codes < 0, 0, np.arange(len(codes))), starts)
    return values.take(pa.array(a_set_one, mask=lowest != highest))
