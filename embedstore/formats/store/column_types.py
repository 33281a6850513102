"""Reads the columns of `metadata/` and finds their types. Files may disagree, where sources share a column."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import pyarrow as pa

from embedstore.formats.legacy import store as legacy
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
        for field in legacy.up_to_date_metadata(_schema(root, file).empty_table(), root).schema:
            stored_types[field.name].add(field.type)
    stored_types.pop("uri", None)

    types = {}
    for name, kinds in stored_types.items():
        types[name] = common_type(kinds)
        is_mixed = len(kinds - {pa.null()}) > 1
        if is_mixed and types[name] != pa.string():
            # Only the values can tell whether a float would round one of the integers.
            tables = (read_metadata(root, file, [name]) for file in sidecars)
            types[name] = exact_type(table[name] for table in tables if table.num_columns)
    return types


def read_metadata(root: str, file: Part, columns: Sequence[str]) -> pa.Table:
    """Reads those of the columns that a file of `metadata/` has, in today's format."""
    if not legacy.is_outdated_metadata(_schema(root, file)):
        return read_store_file(root, file.uri, columns)
    table = legacy.up_to_date_metadata(read_store_file(root, file.uri, None), root)
    return table.select([name for name in columns if name in table.column_names])


@lru_cache(MAX_CACHED_SCHEMAS)
def _schema(root: str, file: Part) -> pa.Schema:
    read_store_file(root, file.uri, [])  # for a clear error if the file is damaged
    with open_parquet(file.uri) as parquet:
        return parquet.schema_arrow
