"""Parses and applies the filters that a web client sends. Each is a column, an operator and a value.

This is a second filter language beside --where, and that is deliberate. --where is SQL, written by someone who already
has the store's files. A client's text must never reach SQL, so these filters are checked against a fixed list of
columns and operators, and run as Arrow comparisons.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedstore.errors import EmbedstoreError, a_few, check_choice

# Arrow's function for each comparison.
COMPARISONS = {"=": "equal", "!=": "not_equal", "<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}
OPERATORS = (*COMPARISONS, "contains")
NULL_OPERATORS = ("=", "!=")
MAX_FILTERS = 16  # In one request.
EXAMPLE_DATE = "2025-04-03"
EXPECTED_FORMAT = (
    f'Expected filters as a JSON list of up to {MAX_FILTERS} like {{"column": "price", "op": "<", "value": 20}}.'
)


class ColumnFilter(NamedTuple):
    """One test of one column, such as price < 20. A value of None tests whether the cell is empty."""

    column: str
    op: str
    value: str | float | bool | None

    def matches(self, cells: pa.ChunkedArray) -> NDArray[np.bool_]:
        """Returns which of the column's cells pass the test."""
        if self.value is None:
            passes = cells.is_null() if self.op == "=" else cells.is_valid()
            return np.asarray(passes, bool)
        if pa.types.is_list(cells.type):
            return self._matches_lists(cells)
        text = self.value if isinstance(self.value, str) else json.dumps(self.value)
        if self.op == "contains" or cells.type == pa.null():
            passes = pc.match_substring(cells.cast(pa.string()), text, ignore_case=True)
        else:
            passes = pc.call_function(COMPARISONS[self.op], self._operands(cells, text))
        return np.asarray(passes.fill_null(False), bool)

    def _matches_lists(self, cells: pa.ChunkedArray) -> NDArray[np.bool_]:
        """Passes a list if any of its items passes, or for != if none of them is equal."""
        if self.op == "!=":
            has_equal_item = self._replace(op="=")._matches_lists(cells)
            has_list = np.asarray(cells.is_valid(), bool)
            return np.asarray(has_list & ~has_equal_item)
        item_passes = self.matches(pc.list_flatten(cells))
        item_rows = np.asarray(pc.list_parent_indices(cells))
        return np.isin(np.arange(len(cells)), item_rows[item_passes])

    def _operands(self, cells: pa.ChunkedArray, text: str) -> list[Any]:
        """Returns the cells and the client's value, cast to one type in which they can be compared."""
        common_type = cells.type
        if pa.types.is_timestamp(common_type):
            # A day means the whole day, and a column with a time zone is compared in UTC, as in --where.
            is_day = len(text) == len(EXAMPLE_DATE)
            common_type = pa.date32() if is_day else pa.timestamp("us")
            cells = cells.cast(pa.timestamp("us")).cast(common_type, safe=False)
        elif pa.types.is_integer(common_type) and not text.lstrip("-").isdecimal():
            common_type = pa.float64()
            cells = cells.cast(common_type, safe=False)
        try:
            return [cells, pa.scalar(text).cast(common_type)]
        except pa.ArrowException:
            example = _example_value(common_type)
            raise EmbedstoreError(f"{self.column} cannot be compared with {text!r}. Write it like {example}.") from None


def _example_value(data_type: pa.DataType) -> str:
    if pa.types.is_temporal(data_type):
        return EXAMPLE_DATE
    if data_type == pa.bool_():
        return "true"
    return "12.5"


def parse_filters(raw: Any, columns: Sequence[str]) -> list[ColumnFilter]:
    """Returns the filters in a list of objects, or in its JSON. Each must name one of `columns`."""
    try:
        if isinstance(raw, str):
            raw = json.loads(raw or "[]")
        filters = [ColumnFilter(entry["column"], entry["op"], entry["value"]) for entry in raw or []]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise EmbedstoreError(EXPECTED_FORMAT) from None
    if len(filters) > MAX_FILTERS or any(isinstance(value, list | dict) for _, _, value in filters):
        raise EmbedstoreError(EXPECTED_FORMAT)
    for column, op, value in filters:
        check_choice("op", op, NULL_OPERATORS if value is None else OPERATORS)
        if column not in columns:
            raise EmbedstoreError(f"There is no column {column!r} to filter by. There are {a_few(columns, 20)}.")
    return filters
