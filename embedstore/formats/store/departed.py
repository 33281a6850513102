"""`STORE/departed/`: the work of rows that have left, or whose bytes have changed, until `reunion` finds it a row.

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


class Status(StrEnum):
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


def departed_file(part: str) -> str:
    return "/departed/".join(part.rsplit("/embeddings/", 1))


def records_of(
    rows: pa.Table, since: datetime, statuses: Sequence[Status], successors: Sequence[str | None] | None = None
) -> pa.Table:
    """The rows' keys and work, with how each has left."""
    work = work_columns(rows.column_names)
    records = rows.select([name for name in rows.column_names if name in KEYS or column_behind(name) in work])
    fields = [
        pa.repeat(pa.scalar(datetime.now(UTC), UTC_TIME), len(rows)),
        pa.repeat(pa.scalar(since, UTC_TIME), len(rows)),
        pa.array(successors or [None] * len(rows), pa.string()),
        pa.array([status.value for status in statuses], pa.string()),
    ]
    return with_columns(records, **{DEPARTURE: pa.StructArray.from_arrays(fields, fields=list(DEPARTURE_TYPE))})


def has_work(rows: pa.Table) -> Mask:
    """Whether each row has a label or a value, or one that the user has cleared."""
    found = np.zeros(len(rows), bool)
    for column in work_columns(rows.column_names):
        found |= Cells.of(rows, column).is_set
    return found
