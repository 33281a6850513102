"""Wraps a DuckDB connection that reads our files, downloads no extension and stops at Ctrl-C."""

import glob
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from embedstore.errors import EmbedstoreError, first_line
from embedstore.storage.locations import scheme_of, storage_for
from embedstore.tables.in_memory import open_in_memory

# The time zone is that of `added` in the store, in exports and on the page, so a day means the same everywhere.
# wilson() is one end of the Wilson score interval. A z of -1.959964 gives the low end at 95%, and 1.959964 the high.
SET_UP = """
SET autoinstall_known_extensions = false; SET enable_progress_bar = false;
SET python_enable_replacements = false; SET enable_external_file_cache = false; SET TimeZone = 'UTC';
CREATE MACRO wilson(hits, n, z) AS least(1, greatest(0,
    (hits + z::DOUBLE * z / 2 + z * sqrt(hits::DOUBLE * (n - hits) / n + z::DOUBLE * z / 4)) / (n + z::DOUBLE * z)
))
"""


class Database:
    """Holds an in-memory database. A `with` block closes it, and turns DuckDB's errors into `EmbedstoreError`."""

    def __init__(self, memory_limit: str | None = None) -> None:
        self._spill_folder = tempfile.TemporaryDirectory(prefix="embedstore-")
        self.connection = duckdb.connect()
        self.connection.execute("SET temp_directory = ?", [self._spill_folder.name])
        self.connection.execute(SET_UP)
        if memory_limit:  # each thread needs its own share of it
            self.connection.execute("SET threads = least(4, current_setting('threads'))")
            self.connection.execute("SET preserve_insertion_order = false; SET memory_limit = ?", [memory_limit])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.connection.close()
        if isinstance(error, duckdb.Error):
            raise EmbedstoreError(first_line(error)) from error

    def __del__(self) -> None:
        self._spill_folder.cleanup()

    def read_parquet(self, files: Sequence[str], **options: Any) -> duckdb.DuckDBPyRelation:
        """Returns a relation over Parquet files, which must all be on the same storage."""
        if stream := open_in_memory(files[0]):
            return self.connection.from_arrow(pq.ParquetFile(stream).read())
        scheme = scheme_of(files[0])
        if scheme and not self.connection.filesystem_is_registered(scheme):
            # Through fsspec, so that DuckDB has the same settings as everything else and downloads no extension.
            filesystem = getattr(storage_for(files[0]), "filesystem", None)
            if not filesystem:
                raise EmbedstoreError(f"SQL cannot read {files[0]} where it is. Download it first.")
            self.connection.register_filesystem(filesystem)
        return self.connection.read_parquet([glob.escape(file) for file in files], hive_partitioning=False, **options)

    def add_text_view(self, view: str, **columns: Sequence[str | None]) -> None:
        """Creates a view from columns of text."""
        arrays = {name: pa.array(texts, pa.string()) for name, texts in columns.items()}
        self.connection.register(view, pa.table(arrays))

    def add_rows(self, name: str, tables: Iterable[pa.Table]) -> None:
        """Copies Arrow tables into a new DuckDB table, which can spill to disk. There must be at least one."""
        for position, table in enumerate(tables):
            rows = self.connection.from_arrow(table)
            if position == 0:
                rows.create(name)
            else:
                rows.insert_into(name)

    def value(self, sql: str) -> Any:
        """Returns the first cell of a query's result."""
        return self.query(sql)[0][0].as_py()

    def pairs(self, sql: str) -> dict[str, int]:
        """Returns the result of a query with two columns, as a dict from the first to the second."""
        keys, values = self.query(sql).to_pydict().values()
        return dict(zip(keys, values, strict=True))

    def query(self, sql: str, parameters: Sequence[object] = ()) -> pa.Table:
        """Runs SQL and returns the last statement's result. For a statement such as COPY, that has no columns."""

        def run() -> pa.Table:
            result = self.connection.sql(sql, params=parameters or None)
            return pa.table({}) if result is None else result.to_arrow_table()

        with ThreadPoolExecutor(1, "query") as thread:  # DuckDB can miss Ctrl-C during a query
            try:
                return thread.submit(run).result()
            except KeyboardInterrupt:
                self.connection.interrupt()
                raise


def mentioned(columns: Iterable[str], sql: str) -> list[str]:
    """Returns the columns whose names occur in the SQL, erring on the side of too many."""
    text = sql.lower().replace('""', '"')
    if "columns" in text:  # COLUMNS(...) can match any name
        return list(columns)
    return [name for name in columns if name.lower() in text]


def quoted(name: str) -> str:
    """Returns the name as a quoted SQL identifier."""
    return '"' + name.replace('"', '""') + '"'
