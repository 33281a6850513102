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
OPERATORS = (*COMPARISONS, "contains", "in")
NULL_OPERATORS = ("=", "!=")
MAX_FILTERS = 64  # In one request.
MAX_CHOICES = 1000  # The values of one `in`.
EXAMPLE_DATE = "2025-04-03"
EXPECTED_FORMAT = (
    f'Expected filters as a JSON list of up to {MAX_FILTERS} like {{"column": "price", "op": "<", "value": 20}}.'
)

Value = str | int | float | bool | None


class ColumnFilter(NamedTuple):
    """One test of one column, such as price < 20. A value of None stands for an empty cell, and `in` takes a list."""

    column: str
    op: str
    value: Value | list[Value]

    def matches(self, cells: pa.ChunkedArray) -> NDArray[np.bool_]:
        """Returns which of the column's cells pass the test."""
        if self.value is None:
            passes = cells.is_null() if self.op == "=" else cells.is_valid()
            return np.asarray(passes, bool)
        if isinstance(self.value, list):
            return self._matches_any(cells, self.value)
        if pa.types.is_list(cells.type):
            return self._matches_lists(cells)
        text = _as_text(self.value)
        if self.op == "contains" or cells.type == pa.null():
            passes = contains(cells.cast(pa.string()), text)
        else:
            passes = pc.call_function(COMPARISONS[self.op], self._operands(cells, text))
        return np.asarray(passes.fill_null(False), bool)

    def _matches_any(self, cells: pa.ChunkedArray, values: list[Value]) -> NDArray[np.bool_]:
        """Passes the cells that equal any of the values."""
        given = [value for value in values if value is not None]
        passes = np.zeros(len(cells), bool)
        if None in values:
            passes |= np.asarray(cells.is_null(), bool)
        if pa.types.is_list(cells.type):
            passes |= self._replace(value=list(given))._matches_lists(cells)
        elif cells.type == pa.string():
            texts = pa.array(map(_as_text, given), pa.string())
            passes |= np.asarray(pc.is_in(cells, texts), bool)
        else:
            for value in given:
                passes |= self._replace(op="=", value=value).matches(cells)
        return passes

    def _matches_lists(self, cells: pa.ChunkedArray) -> NDArray[np.bool_]:
        """Passes a list if any of its items passes, or for != if none of them is equal."""
        if self.op == "!=":
            has_equal_item = self._replace(op="=")._matches_lists(cells)
            has_list = np.asarray(cells.is_valid(), bool)
            return np.asarray(has_list & ~has_equal_item)
        item_passes = self.matches(pc.list_flatten(cells))
        item_rows = np.asarray(pc.list_parent_indices(cells), np.int64)
        passes = np.zeros(len(cells), bool)
        passes[item_rows[item_passes]] = True
        return passes

    def _operands(self, cells: pa.ChunkedArray, text: str) -> list[Any]:
        """Returns the cells and the client's value, cast to one type in which they can be compared."""
        common_type = cells.type
        if pa.types.is_timestamp(common_type):
            # A day means the whole day, and a column with a time zone is compared in UTC, as in --where.
            is_day = len(text) == len(EXAMPLE_DATE)
            cells = as_days(cells) if is_day else cells.cast(pa.timestamp("us"))
            common_type = cells.type
        elif pa.types.is_integer(common_type) and not text.lstrip("-").isdecimal():
            common_type = pa.float64()
            cells = cells.cast(common_type, safe=False)
        try:
            return [cells, pa.scalar(text).cast(common_type)]
        except pa.ArrowException:
            example = _example_value(common_type)
            raise EmbedstoreError(f"{self.column} cannot be compared with {text!r}. Write it like {example}.") from None


def contains(texts: pa.ChunkedArray, wanted: str) -> pa.ChunkedArray:
    """Returns whether each text has the wanted one in it, whatever their letter case and accents."""
    plain_wanted = _without_accents(pa.chunked_array([[wanted]]))[0].as_py()
    return pc.match_substring(_without_accents(texts), plain_wanted, ignore_case=True)


def as_days(times: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns the day of each date or time. With a time zone, that is the day in UTC."""
    if pa.types.is_timestamp(times.type):
        times = times.cast(pa.timestamp("us"))
    return times.cast(pa.date32(), safe=False)


def _without_accents(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    if pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
        return texts
    return pc.replace_substring_regex(pc.utf8_normalize(texts, "NFD"), r"[\x{300}-\x{36f}]", "")


def _as_text(value: Value) -> str:
    return value if isinstance(value, str) else json.dumps(value)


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
    if len(filters) > MAX_FILTERS:
        raise EmbedstoreError(EXPECTED_FORMAT)
    for column, op, value in filters:
        check_choice("op", op, NULL_OPERATORS if value is None else OPERATORS)
        _check_value(op, value)
        if column not in columns:
            raise EmbedstoreError(f"There is no column {column!r} to filter by. There are {a_few(columns, 20)}.")
    return filters


def _check_value(op: str, value: object) -> None:
    """Raises unless the value is a short list of plain values for `in`, or one plain value for any other operator."""
    if op != "in":
        if not isinstance(value, Value):
            raise EmbedstoreError(EXPECTED_FORMAT)
    elif not isinstance(value, list) or len(value) > MAX_CHOICES or not all(isinstance(item, Value) for item in value):
        raise EmbedstoreError(f'The op "in" takes a list of up to {MAX_CHOICES:,} values.')
