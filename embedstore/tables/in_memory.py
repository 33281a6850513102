"""Lets an Arrow, pandas or polars table stand wherever the path of a table is expected.

The table is serialised as Parquet in memory, and named as if it were a file in the working directory. So it is read by
the same code as a file, and its relative paths mean what they would in a file there. Nothing is written to disk.
"""

import itertools
import os
import re
import weakref
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar, overload, runtime_checkable

import pyarrow as pa
import pyarrow.parquet as pq

from embedstore.errors import EmbedstoreError, a_few, first_line
from embedstore.storage.locations import Location, absolute

Other = TypeVar("Other")

UNNAMED_INDEX = re.compile(r"__index_level_\d+__")  # what Arrow calls the row numbers of a filtered pandas table


@runtime_checkable
class Tabular(Protocol):
    """Any table that offers Arrow's stream protocol, as those of pyarrow, pandas, polars and DuckDB do."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


TableInput = Location | Tabular


class MemoryFile:
    """A Parquet file in memory. It can be read by its name for as long as this object lives."""

    def __init__(self, table: Tabular) -> None:
        sink = pa.BufferOutputStream()
        try:
            pq.write_table(arrow_table(table), sink, compression="none")
        except pa.ArrowException as error:
            raise _unreadable(table, error) from error
        self.data: pa.Buffer = sink.getvalue()
        self._name = f"<{type(table).__name__} {next(_numbers)}>"
        self._uri = absolute(f"{self._name}.parquet")
        _files[self._uri] = self

    def __fspath__(self) -> str:
        return self._uri

    def __str__(self) -> str:
        return self._name


_numbers = itertools.count(1)
_files: weakref.WeakValueDictionary[str, MemoryFile] = weakref.WeakValueDictionary()


def open_in_memory(uri: str) -> pa.BufferReader | None:
    """Opens the `MemoryFile` of this name. Returns None for any other uri."""
    if file := _files.get(uri):
        return pa.BufferReader(file.data)
    return None


@overload
def as_file(value: TableInput) -> Location: ...
@overload
def as_file(value: Tabular | Other) -> Location | Other: ...
def as_file(value: Any) -> Any:
    """Returns a table as a `MemoryFile`, and anything else as it is. Keep the result while the table is being read."""
    if isinstance(value, Tabular) and not isinstance(value, os.PathLike):
        return MemoryFile(value)
    return value


def as_files(values: TableInput | Sequence[TableInput]) -> list[Location]:
    """Returns one table or path, or several, as a list of files."""
    if isinstance(values, Sequence) and not isinstance(values, str):
        return [as_file(value) for value in values]
    return [as_file(values)]


def arrow_table(table: Tabular) -> pa.Table:
    """Converts any table to Arrow, with plain types. A pandas index becomes a column only if it has a name."""
    try:
        converted = pa.table(table)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise _unreadable(table, error) from error
    names = converted.column_names
    if repeated := {name for name in names if names.count(name) > 1}:
        raise EmbedstoreError(f"The {type(table).__name__} has two columns called {a_few(repeated)}. Rename one.")

    columns = {}
    for name, column in zip(names, converted.columns, strict=True):
        if not UNNAMED_INDEX.fullmatch(name):
            columns[name] = _with_plain_type(column)
    return pa.table(columns, metadata=converted.schema.metadata)


def _unreadable(table: Tabular, error: Exception) -> EmbedstoreError:
    """Returns the error for a table that Arrow cannot convert."""
    reason = first_line(Exception(error.args[-1] if error.args else error))  # the last argument names the column
    return EmbedstoreError(
        f"Cannot read the {type(table).__name__} as a table: {reason}. Expected named columns, each of one plain "
        "type. Convert a column of Path objects or of mixed values to text, and give a single column as a list."
    )


def _with_plain_type(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns a column without the categories, views and large offsets that pandas and polars use."""
    if pa.types.is_dictionary(column.type):  # Arrow cannot decode a dictionary of views in one step
        column = column.cast(pa.dictionary(column.type.index_type, _plain_type(column.type.value_type)))
    return column.cast(_plain_type(column.type))


def _plain_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return _plain_type(kind.value_type)
    if pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        return pa.string()
    if pa.types.is_large_list(kind):
        return pa.list_(_plain_type(kind.value_type))
    return kind
