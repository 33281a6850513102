"""A client's filters. Each is a column, an operator and a value, and none of them is ever put into SQL."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedstore.errors import EmbedstoreError, a_few, check_choice

COMPARISONS = {"=": "equal", "!=": "not_equal", "<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}
OPERATORS = (*COMPARISONS, "contains")
MOST_FILTERS = 16
EXPECTED = (
    f'Expected filters as a JSON list of up to {MOST_FILTERS} like {{"column": "price", "op": "<", "value": 20}}.'
)


class ColumnFilter(NamedTuple):
    column: str
    op: str
    value: str | float | bool | None

    def __call__(self, values: pa.ChunkedArray) -> NDArray[np.bool_]:
        """A value of null asks whether there is one."""
        if self.value is None:
            return np.asarray(values.is_null() if self.op == "=" else values.is_valid(), bool)
        text = self.value if isinstance(self.value, str) else json.dumps(self.value)
        if pa.types.is_list(values.type):  # it meets the test if any item does, or for != if none is equal
            of_items = self._replace(op="=") if self.op == "!=" else self
            owners = np.asarray(pc.list_parent_indices(values))[of_items(pc.list_flatten(values))]
            has_item = np.isin(np.arange(len(values)), owners)
            return np.asarray(~has_item & np.asarray(values.is_valid(), bool) if self.op == "!=" else has_item)
        if self.op == "contains" or values.type == pa.null():
            meets = pc.match_substring(values.cast(pa.string()), text, ignore_case=True)
        else:
            meets = pc.call_function(COMPARISONS[self.op], self._typed(values, text))
        return np.asarray(meets.fill_null(False), bool)

    def _typed(self, values: pa.ChunkedArray, text: str) -> list[Any]:
        kind = values.type
        if pa.types.is_timestamp(kind):  # a day means the whole day, and a time is in the column's own zone
            kind = pa.date32() if len(text) == len("2025-04-03") else pa.timestamp("us")
            values = values.cast(pa.timestamp("us")).cast(kind, safe=False)
        elif pa.types.is_integer(kind) and not text.lstrip("-").isdecimal():
            values = values.cast(kind := pa.float64(), safe=False)
        try:
            return [values, pa.scalar(text).cast(kind)]
        except pa.ArrowException:
            example = "2025-04-03" if pa.types.is_temporal(kind) else "true" if kind == pa.bool_() else "12.5"
            raise EmbedstoreError(f"{self.column} cannot be compared with {text!r}. Write it like {example}.") from None


def filters_of(given: Any, columns: Sequence[str]) -> list[ColumnFilter]:
    """From a list, or its JSON."""
    try:
        listed = (json.loads(given or "[]") if isinstance(given, str) else given) or []
        tests = [ColumnFilter(each["column"], each["op"], each["value"]) for each in listed]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise EmbedstoreError(EXPECTED) from None
    if len(tests) > MOST_FILTERS or any(isinstance(each.value, list | dict) for each in tests):
        raise EmbedstoreError(EXPECTED)
    for each in tests:
        check_choice("op", each.op, ("=", "!=") if each.value is None else OPERATORS)
        if each.column not in columns:
            raise EmbedstoreError(f"There is no column {each.column!r} to filter by. There are {a_few(columns, 20)}.")
    return tests
