"""A day is the same on the page and in --where, whatever the computer's time zone."""

import os
import subprocess
import sys

import pytest

# DuckDB reads the time zone once, so each zone needs a process.
COMPARE = """
from datetime import UTC, datetime
import pyarrow as pa
from embedstore.formats.store.conditions import Condition
from embedstore.formats.store.metadata import ADDED
from embedstore.web.filters import ColumnFilter

times = [datetime(2025, 4, day, hour, tzinfo=UTC) for day, hour in [(2, 23), (3, 1), (3, 23), (4, 1)]]
rows = pa.table({"added": pa.array(times, ADDED.type)})
for op, value, column in [("=", "2025-04-03", "added::DATE"), (">=", "2025-04-03", "added"),
                          ("<", "2025-04-03 02:00", "added")]:
    on_page = ColumnFilter("added", op, value).matches(rows["added"]).nonzero()[0]
    print(on_page, Condition(f"{column} {op} '{value}'")(rows))
"""


@pytest.mark.parametrize("zone", ["Pacific/Auckland", "America/Los_Angeles"])
def test_the_page_and_where_select_the_same_day(zone):
    printed = subprocess.check_output([sys.executable, "-c", COMPARE], env=os.environ | {"TZ": zone}, text=True)
    assert printed.splitlines() == ["[1 2] [1 2]", "[1 2 3] [1 2 3]", "[0 1] [0 1]"]
