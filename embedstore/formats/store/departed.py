"""`STORE/departed/`: the work of rows that have left, or whose bytes have changed, until restore.py finds it a row.

A row's *work* is its label and its values in the user's columns. A *record* holds the work of one departed row.
There is a file for each part that has lost a row. It is written before the part, so no crash loses a value.
"""

from collections.abc import Sequence
from datetime import UTC, datetime
from enum import StrEnum

import numpy as np
import pyarrow as pa

from embedstore.formats.store.change import KEYS
from embedstore.formats.store.labels import Cells, Mask, column_behind
from embedstore.formats.store.metadata import DEPARTURE, work_columns
from embedstore.formats.store.value_types import UTC_TIME
from embedstore.vectors import with_columns

LONG_AGO = datetime.fromtimestamp(0, UTC)  # before any row arrived


class Status(StrEnum):
    """Where the work of a record is now."""

    WAITING = "waiting"  # no row has this work
    OVERDUE = "overdue"  # likewise, and it is newer than that of any row: it was set just as its row moved
    LENT = "lent"  # the other bytes at its uri have it, as an edited photo should, unless its own bytes turn up
    GIVEN = "given"  # a row with its bytes has it. It is kept in case its own row returns too.


DEPARTURE_TYPE = pa.struct(
    {
        "time": UTC_TIME,
        "since": UTC_TIME,  # the end of the last whole run before it. A row that is newer may be this one, renamed.
        "successor": pa.string(),  # the content_hash of the bytes that took its uri, if any did
        "status": pa.string(),
    }
)


def records_of(
    rows: pa.Table, since: datetime, statuses: Sequence[Status], successors: Sequence[str | None] | None = None
) -> pa.Table:
    """Returns a record for each row: its keys, its work, and how it has left."""
    work = work_columns(rows.column_names)
    records = rows.select([name for name in rows.column_names if name in KEYS or column_behind(name) in work])
    fields = [
        pa.repeat(pa.scalar(datetime.now(UTC), UTC_TIME), len(rows)),
        pa.repeat(pa.scalar(since, UTC_TIME), len(rows)),
        pa.array(successors or [None] * len(rows), pa.string()),
        pa.array([status.value for status in statuses], pa.string()),
    ]
    departures = pa.StructArray.from_arrays(fields, fields=list(DEPARTURE_TYPE))
    return with_columns(records, **{DEPARTURE: departures})


def has_work(rows: pa.Table) -> Mask:
    """Returns whether each row has a label or a value, or one that the user has cleared."""
    is_any_set = np.zeros(len(rows), bool)
    for column in work_columns(rows.column_names):
        is_any_set |= Cells.of(rows, column).is_set
    return is_any_set
