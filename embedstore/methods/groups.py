"""--group-by: the images that share a value of some column, as one row."""

import tempfile
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.store.labels import Origin, is_users
from embedstore.vectors import Indices, Vectors, from_column, with_columns

ROWS_AT_ONCE = 16_384
OF_THE_TYPICAL = ("uri", "path", "source", "content_hash")


def group_numbers(values: pa.ChunkedArray) -> Indices:
    """An image without a value is a group of its own."""
    numbers = pc.index_in(values, known := values.unique().drop_null()).fill_null(-1).to_numpy().astype(np.int64)
    return np.asarray(np.where(numbers < 0, len(known) + np.cumsum(numbers < 0) - 1, numbers))


def in_groups(parts: Iterable[pa.Table], column: str, fitted: pa.Array) -> Iterator[tuple[pa.Table, Vectors, Indices]]:
    """A row for each group, the vectors of its images, and where each group's start. `fitted` are content hashes.

    A group may be spread over the whole store, so the vectors wait in a temporary file.
    """
    with tempfile.TemporaryFile() as spool:
        tables = []
        for part in parts:
            spool.write(from_column(part["embedding"]).data)
            tables.append(part.drop_columns("embedding"))
        if not tables:
            return
        spool.flush()
        rows = pa.concat_tables(tables).combine_chunks()
        vectors, numbers = np.memmap(spool, np.float32, "r").reshape(len(rows), -1), group_numbers(rows[column])
        order, edges = np.argsort(numbers, kind="stable"), np.append(0, np.bincount(numbers).cumsum())
        cuts = np.unique(np.append(edges.searchsorted(np.arange(0, len(rows), ROWS_AT_ONCE)), len(edges) - 1))
        for first, last in pairwise(cuts):
            chosen, starts = order[edges[first] : edges[last]], edges[first:last] - edges[first]
            yield _merged(rows.take(chosen), own := np.asarray(vectors[chosen]), starts, fitted), own, starts


def _merged(rows: pa.Table, vectors: Vectors, starts: Indices, fitted: pa.Array) -> pa.Table:
    """The image nearest to its group's mean stands for it. Any other column has a value where the images agree."""
    sizes = np.diff(starts, append=len(rows))
    group = np.arange(len(starts)).repeat(sizes)
    nearness = np.einsum("rd,rd->r", vectors, np.add.reduceat(vectors, starts)[group])
    typical, is_fitted = np.lexsort((-nearness, group))[starts], pc.is_in(rows["content_hash"], fitted).to_numpy()
    others = [name for name in rows.column_names if name not in (*OF_THE_TYPICAL, "origin")]
    found = with_columns(rows.select(others), **{"row number": group}).group_by("row number", use_threads=False)
    found = found.aggregate([(name, how) for name in others for how in ("min", "max")]).sort_by("row number")
    agreed = {x: pc.if_else(pc.equal(found[f"{x}_min"], found[f"{x}_max"]), found[f"{x}_min"], None) for x in others}
    origins = np.where(is_users(np.maximum.reduceat(rows["origin"].to_numpy(), starts)), Origin.FILE, Origin.NOBODY)
    return with_columns(
        rows.select(OF_THE_TYPICAL).take(typical),
        **agreed,
        origin=origins.astype(np.int8),
        content_hash=rows["content_hash"].take(
            np.lexsort((-nearness, ~is_fitted, group))[starts]
        ),  # a fitted one, if any
        images=sizes,
        uris=pa.ListArray.from_arrays(np.append(starts, len(rows)), rows["uri"].combine_chunks()),
    )
