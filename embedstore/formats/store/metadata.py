"""The columns that lie beside the parts: the user's own, and those that encode-images records.

`STORE/metadata/` has a file of the same name for each part, keyed by `uri`. It is written before its part, and keeps
the uris that the part is about to lose. So whenever a run is killed, each row of the part finds its columns.
"""

import datetime
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.files.tables import valid_text

ADDED = pa.field("added", pa.timestamp("us", "UTC"))
EXIF = pa.schema(
    {"taken": pa.timestamp("us"), "camera": pa.string(), "latitude": pa.float64(), "longitude": pa.float64()}
)
RECORDED = pa.schema([ADDED, *EXIF])
# The columns of the store, of answers, of hits and of exports, and those that scoring adds.
OURS = frozenset(RECORDED.names) | {
    *("uri", "source", "path", "label", "origin", "embedding", "size", "version", "content_hash", "width", "height"),
    *("encoder", "prediction", "score", "probability", "top_k", "accepted", "used_for_fit", "user_label", "held_out"),
    *("tags", "tag_probabilities", "user_tags", "ancestor", "images", "uris", "paths", "content_hashes", "name"),
    *("names", "probabilities", "answered_by", "query", "text", "reason", "box", "boxes", "regions", "has_regions"),
    *("truth", "given", "meant", "row number"),
}


def own_name(heading: str, taken: Iterable[str] = ()) -> str:
    """What a user's column is called in the store. SQL ignores letter case, so one of `taken` may be the same."""
    heading = valid_text(heading)
    name = f"{heading}_user" if heading.lower() in OURS else heading
    return next((each for each in taken if each.lower() == name.lower()), name)


def common_type(kinds: Iterable[pa.DataType]) -> pa.DataType:
    """Text, if nothing narrower holds them all."""
    if len(kinds := set(kinds) - {pa.null()}) < 2:
        return next(iter(kinds), pa.null())
    wider = ({pa.int64(), pa.float64()}, pa.float64()), ({pa.date32(), pa.timestamp("us")}, pa.timestamp("us"))
    return next((widest for family, widest in wider if kinds <= family), pa.string())


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    kinds: dict[str, set[pa.DataType]] = {}
    for field in (field for schema in schemas for field in schema):
        kinds.setdefault(field.name, set()).add(field.type)
    return pa.schema({name: common_type(each) for name, each in kinds.items()})


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """With those columns, in those types. A missing one is null."""
    has = set(table.column_names)
    columns = [
        table[f.name].cast(f.type, safe=False) if f.name in has else pa.nulls(len(table), f.type) for f in schema
    ]
    return pa.table(columns, schema=schema)


def stacked(tables: Sequence[pa.Table]) -> pa.Table:
    """As `concat_tables`, for tables that may differ in their columns."""
    if all(table.schema.equals(tables[0].schema) for table in tables):
        return pa.concat_tables(tables)
    schema = common_schema(table.schema for table in tables)
    return pa.concat_tables(conformed(table, schema) for table in tables)


def aligned(beside: pa.Table, keys: pa.ChunkedArray, key: str = "uri") -> pa.Table:
    """A row for each key, which is all null if the file lacks it."""
    return beside if beside[key].equals(keys) else beside.take(pc.index_in(keys, beside[key]))


def columns_of(records: Sequence[Mapping[str, Any]]) -> dict[str, pa.Array]:
    """From Python's values. A column of mixed types is text."""
    names = dict.fromkeys(name for record in records for name in record)
    return {name: plain([record.get(name) for record in records]) for name in names}


def plain(values: list[Any]) -> pa.Array:
    """As one of the few types that a user's column can have. Lists and objects become JSON."""
    if any(isinstance(each, Decimal) for each in values):  # a float keeps 15 digits, and an id may have more
        exact = all(each is None or len(Decimal(each).as_tuple().digits) <= 15 for each in values)
        values = [each if each is None else float(each) if exact else str(each) for each in values]
    if len(kinds := {type(each) for each in values if each is not None}) < 2 or kinds == {int, float}:
        with suppress(pa.ArrowException, OverflowError, UnicodeError):
            if kinds <= {bool, int, float, str, datetime.date, datetime.datetime}:
                array = pa.array(values)
                return array.cast(ADDED.type) if getattr(array.type, "tz", None) else array
    texts = (
        each if isinstance(each, str | None) else json.dumps(each, ensure_ascii=False, default=str) for each in values
    )
    return pa.array([text and valid_text(text) for text in texts], pa.string())


def in_microseconds(kind: pa.DataType) -> pa.DataType:
    """Python's times are no finer."""
    if getattr(kind, "unit", None) != "ns":
        return kind
    return (
        pa.timestamp("us", kind.tz) if pa.types.is_timestamp(kind) else pa.type_for_alias(str(kind).replace("ns", "us"))
    )
