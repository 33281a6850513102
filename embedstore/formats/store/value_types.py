"""The types that a user's column can have, and conversions between them that change no value."""

import datetime
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedstore.tables.reading import valid_text

UTC_TIME = pa.timestamp("us", "UTC")
LARGEST_EXACT = 1 << 53  # a float64 holds every integer up to this
SCALARS = {bool, int, float, str, datetime.date, datetime.datetime}


def common_type(kinds: Iterable[pa.DataType]) -> pa.DataType:
    """The narrowest type for values of all these types. It is text if nothing else holds them."""
    distinct: list[pa.DataType] = []  # not a set, because equal list types may differ in their hash
    for kind in kinds:
        if kind != pa.null() and kind not in distinct:
            distinct.append(kind)
    if len(distinct) < 2:
        return distinct[0] if distinct else pa.null()
    if all(pa.types.is_integer(kind) and kind != pa.uint64() for kind in distinct):
        return pa.int64()
    if all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in distinct):
        return pa.float64()
    if set(distinct) == {pa.date32(), pa.timestamp("us")}:
        return pa.timestamp("us")
    if all(pa.types.is_list(kind) for kind in distinct):
        return pa.list_(common_type(kind.value_type for kind in distinct))
    return pa.string()


def exact_type(columns: Iterable[pa.Array]) -> pa.DataType:
    """As `common_type`, but text where a float would round one of these integers, such as an 18-digit id."""
    kinds, has_large_integer = set(), False
    for column in columns:
        kinds.add(column.type)
        integers = pc.list_flatten(column) if pa.types.is_list(column.type) else column
        if pa.types.is_integer(integers.type) and integers.null_count < len(integers):
            extremes = pc.min_max(integers).as_py().values()
            has_large_integer |= max(map(abs, extremes)) > LARGEST_EXACT
    kind = common_type(kinds)
    if has_large_integer and pa.types.is_floating(getattr(kind, "value_type", kind)):
        return pa.string()
    return kind


def converted(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """The values in another type. Raises `pa.ArrowException` if that would change one."""
    if values.type == kind:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if kind == pa.string() and pa.types.is_nested(values.type):
        return _as_text(values.to_pylist())
    if (values.type, kind) == (pa.float32(), pa.float64()):
        return values.cast(pa.string()).cast(kind)  # so that 19.99 does not become 19.989999771
    return values.cast(kind)


def are_equal(left: pa.Array, right: pa.Array) -> NDArray[np.bool_]:
    """Compares two columns of one type row by row. A null equals a null, and NaN equals NaN."""
    both_null = np.asarray(pc.and_(left.is_null(), right.is_null()), bool)
    if left.null_count == len(left) or right.null_count == len(right):
        return both_null
    if pa.types.is_nested(left.type):
        return are_equal(converted(left, pa.string()), converted(right, pa.string()))
    equal = pc.equal(left, right)
    if pa.types.is_floating(left.type):
        equal = pc.or_(equal, pc.and_(pc.is_nan(left), pc.is_nan(right)))
    return np.asarray(both_null | np.asarray(equal.fill_null(False), bool))


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table with exactly those columns, in those types. A missing one is null."""
    present = set(table.column_names)
    columns = [
        converted(table[field.name], field.type) if field.name in present else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.table(columns, schema=schema)


def stacked(tables: Sequence[pa.Table]) -> pa.Table:
    """As `concat_tables`, for tables that may differ in their columns."""
    if all(table.schema.equals(tables[0].schema) for table in tables):
        return pa.concat_tables(tables)
    columns: dict[str, list[pa.ChunkedArray]] = {}
    for table in tables:
        for name, column in zip(table.column_names, table.columns, strict=True):
            columns.setdefault(name, []).append(column)
    schema = pa.schema({name: exact_type(pieces) for name, pieces in columns.items()})
    return pa.concat_tables(conformed(table, schema) for table in tables)


def columns_of(records: Sequence[Mapping[str, Any]]) -> dict[str, pa.Array]:
    """A column for each key of the records."""
    names = dict.fromkeys(name for record in records for name in record)
    return {name: column_of([record.get(name) for record in records]) for name in names}


def column_of(values: list[Any]) -> pa.Array:
    """Python values as a column. Values of mixed types become text, and objects become JSON."""
    if any(isinstance(value, Decimal) for value in values):  # a float keeps 15 digits, and an id may have more
        fits = all(value is None or len(Decimal(value).as_tuple().digits) <= 15 for value in values)
        values = [None if value is None else float(value) if fits else str(value) for value in values]
    kinds = {type(value) for value in values if value is not None}
    if kinds == {list}:
        kinds = {type(item) for value in values for item in value or () if item is not None}
    if kinds <= SCALARS and (len(kinds) < 2 or kinds == {int, float}):
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            column = pa.array(values)
            return column.cast(UTC_TIME) if getattr(column.type, "tz", None) else column
    return _as_text(values)


def in_microseconds(kind: pa.DataType) -> pa.DataType:
    """The type without nanoseconds, which Python's times do not have."""
    if getattr(kind, "unit", None) != "ns":
        return kind
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    return pa.type_for_alias(str(kind).replace("ns", "us"))


def _as_text(values: list[Any]) -> pa.Array:
    texts = (
        value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False, default=str)
        for value in values
    )
    return pa.array([text and valid_text(text) for text in texts], pa.string())
