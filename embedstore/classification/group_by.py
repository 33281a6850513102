"""--group-by: the images that share a value of some column are answered as one row.

The images of a group are consecutive, and `starts` holds the position of each group's first image.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, pairwise
from typing import Any, BinaryIO, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.classification.spools import SpooledExtras, SpooledVectors
from embedstore.formats.store.extras import EXTRA_COLUMNS
from embedstore.formats.store.labels import Origin, is_set_by_user
from embedstore.formats.store.metadata import FRAME_SECONDS
from embedstore.formats.store.value_types import converted
from embedstore.vectors import Indices, Vectors, from_column, with_columns

ROWS_AT_ONCE = 16_384  # images in a batch, which is extended to the end of its last group
VECTORS_AT_ONCE = 8192  # vectors of a large group that are in memory together
TYPICAL_IMAGE_COLUMNS = ("uri", "path", "source", "content_hash")  # a group takes these from its most typical image
ANSWER_LISTS = ("embedding", "tags", "tag_probabilities", "top_k", "boxes", "box")  # these never list products
DURATIONS = "member seconds"  # a group's list of how long each of its frames lasts, while it is being answered
MEMBER_COLUMNS = {"uris": "uri", "paths": "path", "content_hashes": "content_hash"}  # a group's list -> what it lists


class GroupVectors(Protocol):
    """Vectors that are read a slice at a time: a matrix, or something that stands for one too large for memory."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> Vectors: ...


Batch = tuple[pa.Table, GroupVectors, Indices | None]  # rows, their images' vectors, and `starts` if rows are groups


def blocks_of(vectors: GroupVectors) -> Iterator[tuple[slice, Vectors]]:
    """Yields the vectors a block at a time, each with its span."""
    for start in range(0, len(vectors), VECTORS_AT_ONCE):
        span = slice(start, start + VECTORS_AT_ONCE)
        yield span, vectors[span]


def group_sums(vectors: GroupVectors, starts: Indices, weights: Vectors | None = None) -> Vectors:
    """Returns the sum of each group's vectors, as [groups, dim]."""
    groups = _group_of_each_image(starts, len(vectors))
    dimension = vectors[:1].shape[1]
    sums = np.zeros((len(starts), dimension), np.float32)
    for span, block in blocks_of(vectors):
        block_groups, block_starts = np.unique(groups[span], return_index=True)
        if weights is not None:
            block = block * weights[span, None]
        sums[block_groups] += np.add.reduceat(block, block_starts)
    return sums


def per_image(rows: pa.Table, column: str) -> pa.ChunkedArray | None:
    """Returns a column of extra vectors with a value for each image, whether the rows are images or groups."""
    if column not in rows.column_names:
        return None
    if "uris" in rows.column_names:
        return pc.list_flatten(rows[column])
    return rows[column]


def match_per_group(rows: pa.Table, match: Callable[[pa.Table], pa.Array]) -> pa.Array:
    """Looks up each row's label or tags with `match`, which takes a table of images.

    A row that is a group gets the label that its images agree on, or all of their tags.
    """
    if "uris" not in rows.column_names:
        return match(rows)
    image_columns = {
        column: pc.list_flatten(rows[list_column])
        for list_column, column in MEMBER_COLUMNS.items()
        if list_column in rows.column_names
    }
    matches = match(pa.table(image_columns))
    groups = pc.list_parent_indices(rows["uris"])

    by_group: defaultdict[int, list[Any]] = defaultdict(list)
    for group, value in zip(groups.to_pylist(), matches.to_pylist(), strict=True):
        if value is not None:
            by_group[group].append(value)
    if pa.types.is_list(matches.type):
        merged = {group: list(dict.fromkeys(chain(*tag_lists))) for group, tag_lists in by_group.items()}
    else:
        merged = {group: labels[0] for group, labels in by_group.items() if len(set(labels)) == 1}
    return pa.array(map(merged.get, range(len(rows))), matches.type)


def group_numbers(values: pa.ChunkedArray) -> Indices:
    """Numbers the distinct values from 0. An image without a value is a group by itself."""
    if pa.types.is_nested(values.type):
        values = converted(values, pa.string())
    distinct = values.unique().drop_null()
    numbers = pc.index_in(values, distinct).fill_null(-1).to_numpy().astype(np.int64)
    is_null = numbers < 0
    return np.asarray(np.where(is_null, len(distinct) + np.cumsum(is_null) - 1, numbers))


def one_row_per_value(rows: pa.Table, column: str) -> tuple[pa.Table, Indices]:
    """Repeats each row for each distinct item of a list column, so that a shared photo counts for all its products.

    Other lists with an item for each product are taken apart too. Also returns the row that each new row came from.
    """
    if not pa.types.is_list(rows[column].type):
        return rows, np.arange(len(rows))
    source_rows = []
    item_numbers = []
    for row, items in enumerate(rows[column].to_pylist()):
        first_items = sorted({items.index(item) for item in items}) if items else [0]
        source_rows += [row] * len(first_items)
        item_numbers += first_items
    sources = np.array(source_rows, np.int64)

    lengths = pc.list_value_length(rows[column])
    has_repeats = len(sources) < pc.sum(pc.max_element_wise(lengths, 1), min_count=0).as_py()
    columns = {}
    for name in rows.column_names:
        if not pa.types.is_list(rows[name].type) or name in ANSWER_LISTS:
            continue
        is_parallel = not has_repeats and pc.all(pc.equal(pc.list_value_length(rows[name]), lengths)).as_py()
        if name == column or is_parallel:
            lists = rows[name].take(sources).to_pylist()
            values = [items[number] if items else None for items, number in zip(lists, item_numbers, strict=True)]
            columns[name] = pa.array(values, rows[name].type.value_type)
    return with_columns(rows.take(sources), **columns), sources


def durations_of(rows: pa.Table) -> Vectors | None:
    """Returns for each image of some groups how long it lasts, or NaN if it is no frame. None if there is no frame."""
    if DURATIONS not in rows.column_names:
        return None
    return np.asarray(pc.list_flatten(rows[DURATIONS]).to_numpy(), np.float32)


def members(rows: pa.Table, starts: Indices) -> dict[str, pa.Array]:
    """Returns the columns that count and list each group's images."""
    edges = np.append(starts, len(rows))
    columns = {"images": np.diff(edges)}
    for list_column, column in (MEMBER_COLUMNS | {name: name for name in EXTRA_COLUMNS}).items():
        if column in rows.column_names:
            columns[list_column] = pa.ListArray.from_arrays(edges, rows[column].combine_chunks())
    return columns


def group_batches(parts: Iterable[pa.Table], column: str, fitted: pa.Array) -> Iterator[Batch]:
    """Yields batches with a row for each value of `column`. `fitted` are the content hashes used for fitting.

    A group may be spread over the whole store, so the vectors wait in temporary files.
    """
    with ExitStack() as files:
        vector_file = files.enter_context(tempfile.TemporaryFile())
        extras = {name: SpooledExtras(files.enter_context(tempfile.TemporaryFile())) for name in EXTRA_COLUMNS}
        spooled = _spool(parts, vector_file, extras)
        if spooled is None:
            return
        rows, dimension = spooled
        rows, spooled_rows = one_row_per_value(rows, column)

        for positions, starts in _plan_batches(group_numbers(rows[column])):
            is_whole_table = np.array_equal(positions, np.arange(len(rows)))
            images = rows if is_whole_table else rows.take(positions)
            vectors: GroupVectors = SpooledVectors(vector_file, spooled_rows[positions], dimension)
            if len(vectors) <= 2 * ROWS_AT_ONCE:
                vectors = vectors[:]  # few enough to read into memory once
            for name in extras.keys() & images.column_names:
                images = with_columns(images, **{name: extras[name].take(images[name])})
            yield _merge_groups(images, vectors, starts, fitted), vectors, starts


def _spool(
    parts: Iterable[pa.Table], vector_file: BinaryIO, extras: dict[str, SpooledExtras]
) -> tuple[pa.Table, int] | None:
    """Moves the vectors into the files. Returns the other columns and the dimension, or None without parts.

    In the table, a column of extra vectors then holds their numbers in its file.
    """
    tables = []
    dimension = 0
    for part in parts:
        vectors = from_column(part["embedding"])
        dimension = vectors.shape[1]
        vector_file.write(vectors.data)
        for name in extras.keys() & part.column_names:
            part = with_columns(part, **{name: extras[name].append(part[name])})
        tables.append(part.drop_columns("embedding"))
    if not tables:
        return None
    vector_file.flush()
    return pa.concat_tables(tables).combine_chunks(), dimension


def _plan_batches(groups: Indices) -> Iterator[tuple[Indices, Indices]]:
    """Divides the images into batches of whole groups. Yields each batch's image positions and its `starts`."""
    order = np.argsort(groups, kind="stable")
    edges = np.append(0, np.bincount(groups).cumsum())  # of the groups, within `order`
    first_groups = edges.searchsorted(np.arange(0, len(groups), ROWS_AT_ONCE))
    group_count = len(edges) - 1
    for first, last in pairwise(np.unique(np.append(first_groups, group_count))):
        yield order[edges[first] : edges[last]], edges[first:last] - edges[first]


def _group_of_each_image(starts: Indices, image_count: int) -> Indices:
    sizes = np.diff(starts, append=image_count)
    return np.arange(len(starts)).repeat(sizes)


def _merge_groups(images: pa.Table, vectors: GroupVectors, starts: Indices, fitted: pa.Array) -> pa.Table:
    """Returns a row for each group.

    The image nearest to its group's mean stands for it. Any other column has a value where the images agree.
    """
    groups = _group_of_each_image(starts, len(images))
    durations = {}
    weights = None
    if FRAME_SECONDS.name in images.column_names:
        seconds = images[FRAME_SECONDS.name].combine_chunks()
        durations[DURATIONS] = pa.ListArray.from_arrays(np.append(starts, len(images)), seconds)
        weights = np.asarray(seconds.fill_null(1), np.float32)
    sums = group_sums(vectors, starts, weights)
    nearness = np.concatenate([np.einsum("rd,rd->r", block, sums[groups[span]]) for span, block in blocks_of(vectors)])
    typical = np.lexsort((-nearness, groups))[starts]

    # A group counts as used for fitting if any of its images was, so it takes the hash of such an image.
    is_fitted = pc.is_in(images["content_hash"], fitted).to_numpy()
    fitted_or_typical = np.lexsort((-nearness, ~is_fitted, groups))[starts]

    special_columns = (*TYPICAL_IMAGE_COLUMNS, "origin", *EXTRA_COLUMNS)
    other_columns = [name for name in images.column_names if name not in special_columns]
    agreed = {name: _agreed_values(images[name].combine_chunks(), starts) for name in other_columns}
    has_user_label = is_set_by_user(np.maximum.reduceat(images["origin"].to_numpy(), starts))
    origins = np.where(has_user_label, Origin.FILE, Origin.NOBODY)
    return with_columns(
        images.select(TYPICAL_IMAGE_COLUMNS).take(typical),
        **agreed,
        origin=origins.astype(np.int8),
        content_hash=images["content_hash"].take(fitted_or_typical),
        **members(images, starts),
        **durations,
    )


def _agreed_values(values: pa.Array, starts: Indices) -> pa.Array:
    """Returns the value that each group's images share, ignoring nulls. It is null if they differ."""
    if values.null_count == len(values):
        return pa.nulls(len(starts), values.type)
    comparable = converted(values, pa.string()) if pa.types.is_nested(values.type) else values
    codes = comparable.dictionary_encode().indices.fill_null(-1).to_numpy()
    is_null = codes < 0
    highest = np.maximum.reduceat(codes, starts)
    lowest = np.minimum.reduceat(np.where(is_null, len(codes), codes), starts)
    last_with_value = np.maximum.reduceat(np.where(is_null, 0, np.arange(len(codes))), starts)
    return values.take(pa.array(last_with_value, mask=lowest != highest))
