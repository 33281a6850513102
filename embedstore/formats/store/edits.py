"""Edits to single rows of a part, as a run of encode-images makes them."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.store.labels import LABEL, Cells, Mask, Origin, after_offer, column_behind
from embedstore.formats.store.metadata import work_columns
from embedstore.formats.store.rows import Row
from embedstore.formats.store.value_types import column_of, exact_type
from embedstore.vectors import Indices, to_column, with_columns

Edits = Mapping[str, Row | None]  # uri -> the columns that change, or None to remove the row


def locate_edits(table: pa.Table, edits: Edits) -> dict[int, str]:
    """Returns the uris of the edits by row number. An edit of a row that the table lacks is left out."""
    numbers = pc.index_in(pa.array(list(edits), pa.string()), table["uri"].combine_chunks()).to_pylist()
    return {number: uri for number, uri in zip(numbers, edits, strict=True) if number is not None}


def find_successors(table: pa.Table, edits: Edits, uris: Mapping[int, str]) -> dict[int, str | None]:
    """Returns by row number the new content hash of each row that gets other bytes, and None for each that leaves."""
    old_hashes = table["content_hash"].take(pa.array(list(uris), pa.int64())).to_pylist()
    successors: dict[int, str | None] = {}
    for (number, uri), old_hash in zip(uris.items(), old_hashes, strict=True):
        edit = edits[uri]
        if edit is None:
            successors[number] = None
        elif edit.get("content_hash", old_hash) != old_hash:
            successors[number] = edit["content_hash"]
    return successors


def without_work(table: pa.Table, mask: Mask) -> pa.Table:
    """Empties the label and the user's columns in the rows where the mask is true."""
    if not mask.any():
        return table
    for name in work_columns(table.column_names):
        table = Cells.of(table, name).without(mask).put_into(table, name)
    return table


def edited(table: pa.Table, edits: Mapping[int, Row]) -> pa.Table:
    """Returns the table with new values in the rows of these numbers.

    A label or a user's column in an edit is a container's. It is only offered, so it replaces nothing of the user's.
    """
    edited_names = dict.fromkeys(name for edit in edits.values() for name in edit)
    names = [name for name in edited_names if column_behind(name) == name]  # without the columns of origins
    work = work_columns(names)
    for name in names:
        values_by_row = {row: edit[name] for row, edit in edits.items() if name in edit}
        values = list(values_by_row.values())
        positions = np.full(len(table), -1)  # of each row's new value, or -1
        positions[list(values_by_row)] = np.arange(len(values))
        if name in work:
            table = _offer_values(table, name, column_of(values), positions)
        else:
            table = _set_values(table, name, values, positions)
    return table


def _set_values(table: pa.Table, name: str, values: list[np.ndarray], positions: Indices) -> pa.Table:
    """Overwrites one column in the rows that have a position in `values`."""
    old = table[name]
    new = to_column(np.stack(values)) if name == "embedding" else pa.array(values, old.type)
    old_then_new = pa.chunked_array([*old.chunks, new.cast(old.type)])
    chosen = np.where(positions < 0, np.arange(len(table)), len(table) + positions)
    return with_columns(table, **{name: old_then_new.take(chosen)})


def _offer_values(table: pa.Table, name: str, values: pa.Array, positions: Indices) -> pa.Table:
    """Offers a container's values to the rows that have a position in `values`."""
    if values.null_count == len(values):
        return table
    present = Cells.of(table, name)
    kind = pa.string() if name == LABEL else exact_type([present.values, values])
    origins = np.full(len(values), Origin.CONTAINER, np.int8)
    offer = Cells(values, origins).as_type(kind).take(positions)
    is_offered = np.asarray(offer.values.is_valid(), bool)
    return after_offer(present.as_type(kind), offer, is_offered).put_into(table, name)
