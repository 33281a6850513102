"""Finds the type of each column of `metadata/`. Files may disagree, where several sources have brought one column."""

from collections import defaultdict
from functools import lru_cache

import pyarrow as pa

from embedstore.formats.store.files import Part, read_store_file
from embedstore.formats.store.value_types import common_type, exact_type
from embedstore.tables.parquet import open_parquet

MAX_CACHED_LISTINGS = 8  # states of a `metadata/` folder whose column types are remembered
MAX_CACHED_SCHEMAS = 1 << 14  # files whose schema is remembered


@lru_cache(MAX_CACHED_LISTINGS)
def column_types(root: str, sidecars: tuple[Part, ...]) -> dict[str, pa.DataType]:
    """Returns for each column the type that holds its values in all of these files."""
    stored_types: dict[str, set[pa.DataType]] = defaultdict(set)
    for file in sidecars:
        for field in _schema(root, file):
            stored_types[field.name].add(field.type)
    stored_types.pop("uri", None)

    types = {}
    for name, kinds in stored_types.items():
        types[name] = common_type(kinds)
        is_mixed = len(kinds - {pa.null()}) > 1
        if is_mixed and types[name] != pa.string():
            # Only the values can tell whether a float would round one of the integers.
            tables = (read_store_file(root, file.uri, [name]) for file in sidecars)
            types[name] = exact_type(table[name] for table in tables if table.num_columns)
    return types


@lru_cache(MAX_CACHED_SCHEMAS)
def _schema(root: str, file: Part) -> pa.Schema:
    read_store_file(root, file.uri, [])  # for a clear error if the file is damaged
    with open_parquet(file.uri) as parquet:
        return parquet.schema_arrow
