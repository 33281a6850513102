"""Edits to single rows of a part, as a run of encode-images makes them."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from embedstore.formats.store.labels import LABEL, Cells, Origin, after_offer, column_behind
from embedstore.formats.store.metadata import work_columns
from embedstore.formats.store.rows import Row
from embedstore.formats.store.value_types import column_of, exact_type
from embedstore.vectors import to_column, with_columns


def edited(table: pa.Table, edits: Mapping[int, Row]) -> pa.Table:
    """The table with new values in the rows of those numbers.

    A label or a user's column in an edit is a container's. It is only offered, so it replaces nothing of the user's.
    """
    names = dict.fromkeys(name for edit in edits.values() for name in edit if column_behind(name) == name)
    work = work_columns(names)
    for name in names:
        given = {row: edit[name] for row, edit in edits.items() if name in edit}
        positions = np.full(len(table), -1)
        positions[list(given)] = np.arange(len(given))
        if name in work:
            table = _offer(table, name, column_of(list(given.values())), positions)
        else:
            values = list(given.values())
            new = to_column(np.stack(values)) if name == "embedding" else pa.array(values, table[name].type)
            both = pa.chunked_array([*table[name].chunks, new.cast(table[name].type)])
            chosen = np.where(positions < 0, np.arange(len(table)), len(table) + positions)
            table = with_columns(table, **{name: both.take(chosen)})
    return table


def _offer(table: pa.Table, name: str, values: pa.Array, positions: np.ndarray) -> pa.Table:
    if values.null_count == len(values):
        return table
    present = Cells.of(table, name)
    kind = pa.string() if name == LABEL else exact_type([present.values, values])
    offer = Cells(values, np.full(len(values), Origin.CONTAINER, np.int8)).as_type(kind).take(positions)
    is_given = np.asarray(offer.values.is_valid(), bool)
    return after_offer(present.as_type(kind), offer, is_given).put_into(table, name)
