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
MAX_EXACT_INTEGER = 1 << 53  # a float64 holds every integer up to this
MAX_FLOAT_DIGITS = 15  # a float64 keeps this many decimal digits
SCALARS = {bool, int, float, str, datetime.date, datetime.datetime}


def common_type(kinds: Iterable[pa.DataType]) -> pa.DataType:
    """Returns the narrowest type for values of all these types. It is text if nothing else holds them."""
    distinct: list[pa.DataType] = []  # not a set, because equal list types may differ in their hash
    for kind in kinds:
        if kind != pa.null() and kind not in distinct:
            distinct.append(kind)
    if not distinct:
        return pa.null()
    if len(distinct) == 1:
        return distinct[0]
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
    """Returns the columns' `common_type`, or text if a float would round an integer such as an 18-digit id."""
    kinds = set()
    has_large_integer = False
    for column in columns:
        kinds.add(column.type)
        has_large_integer |= _has_large_integer(column)
    kind = common_type(kinds)
    item_type = getattr(kind, "value_type", kind)  # of a list's items, or else the type itself
    if has_large_integer and pa.types.is_floating(item_type):
        return pa.string()
    return kind


def _has_large_integer(column: pa.Array) -> bool:
    """Returns whether the column, or a list in it, has an integer that a float64 may round."""
    items = pc.list_flatten(column) if pa.types.is_list(column.type) else column
    if not pa.types.is_integer(items.type) or items.null_count == len(items):
        return False
    extremes = pc.min_max(items).as_py()
    return bool(extremes["min"] < -MAX_EXACT_INTEGER or extremes["max"] > MAX_EXACT_INTEGER)


def converted(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """Converts the values to another type. Raises `pa.ArrowException` if that would change one."""
    if values.type == kind:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if kind == pa.string() and pa.types.is_nested(values.type):
        return _as_text(values.to_pylist())
    if values.type == pa.float32() and kind == pa.float64():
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
    """Returns the table with exactly these columns, in these types. A missing one is null."""
    present = set(table.column_names)
    columns = []
    for field in schema:
        if field.name in present:
            columns.append(converted(table[field.name], field.type))
        else:
            columns.append(pa.nulls(len(table), field.type))
    return pa.table(columns, schema=schema)


def stacked(tables: Sequence[pa.Table]) -> pa.Table:
    """Concatenates tables that may differ in their columns and types."""
    if all(table.schema.equals(tables[0].schema) for table in tables):
        return pa.concat_tables(tables)
    columns: dict[str, list[pa.ChunkedArray]] = {}
    for table in tables:
        for name, column in zip(table.column_names, table.columns, strict=True):
            columns.setdefault(name, []).append(column)
    schema = pa.schema({name: exact_type(pieces) for name, pieces in columns.items()})
    return pa.concat_tables(conformed(table, schema) for table in tables)


def columns_of(records: Sequence[Mapping[str, Any]]) -> dict[str, pa.Array]:
    """Returns a column for each key of the records."""
    names = dict.fromkeys(name for record in records for name in record)
    return {name: column_of([record.get(name) for record in records]) for name in names}


def column_of(values: list[Any]) -> pa.Array:
    """Turns Python values into a column. Values of mixed types become text, and objects become JSON."""
    if any(isinstance(value, Decimal) for value in values):
        values = _without_decimals(values)
    kinds = {type(value) for value in values if value is not None}
    if kinds == {list}:
        kinds = {type(item) for value in values if value for item in value if item is not None}
    is_uniform = len(kinds) < 2 or kinds == {int, float}
    if is_uniform and kinds.issubset(SCALARS):
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            column = pa.array(values)
            has_time_zone = getattr(column.type, "tz", None)
            return column.cast(UTC_TIME) if has_time_zone else column
    return _as_text(values)


def _without_decimals(values: list[Any]) -> list[Any]:
    """Turns decimals into floats, or into text if one has more digits than a float keeps, as an id may."""
    numbers = (Decimal(value) for value in values if value is not None)
    fits_float = all(len(number.as_tuple().digits) <= MAX_FLOAT_DIGITS for number in numbers)
    convert = float if fits_float else str
    return [None if value is None else convert(value) for value in values]


def in_microseconds(kind: pa.DataType) -> pa.DataType:
    """Returns the type without nanoseconds, which Python's times do not have."""
    if getattr(kind, "unit", None) != "ns":
        return kind
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    return pa.type_for_alias(str(kind).replace("ns", "us"))


def _as_text(values: list[Any]) -> pa.Array:
    """Turns values into a column of text. Whatever is not text already becomes JSON."""
    texts = []
    for value in values:
        is_text = value is None or isinstance(value, str)
        text = value if is_text else json.dumps(value, ensure_ascii=False, default=str)
        texts.append(valid_text(text) if text else text)
    return pa.array(texts, pa.string())
