"""A DuckDB connection that reads our files, contacts nothing and hears Ctrl-C."""

import glob
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import duckdb
import pyarrow as pa

from embedstore.errors import EmbedstoreError, first_line
from embedstore.files.locations import scheme_of, storage_for

WILSON = """
CREATE MACRO wilson(hits, n, z) AS least(1, greatest(0,
    (hits + z::DOUBLE * z / 2 + z * sqrt(hits::DOUBLE * (n - hits) / n + z::DOUBLE * z / 4)) / (n + z::DOUBLE * z)
))
"""


class Database:
    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self.connection = connection

    def add_parquet(self, view: str, files: Sequence[str]) -> None:
        self.read_parquet(files).create_view(view)

    def read_parquet(self, files: Sequence[str], **options: Any) -> duckdb.DuckDBPyRelation:
        if (scheme := scheme_of(files[0])) and not self.connection.filesystem_is_registered(scheme):
            # Through fsspec, so that DuckDB has the same settings as everything else and downloads no extension.
            if not (filesystem := getattr(storage_for(files[0]), "filesystem", None)):
                raise EmbedstoreError(f"SQL cannot read {files[0]} where it is. Download it first.")
            self.connection.register_filesystem(filesystem)
        return self.connection.read_parquet([glob.escape(file) for file in files], hive_partitioning=False, **options)

    def add_texts(self, view: str, **columns: Sequence[str | None]) -> None:
        self.connection.register(view, pa.table({name: pa.array(each, pa.string()) for name, each in columns.items()}))

    def query(self, sql: str, parameters: Sequence[object] = ()) -> pa.Table:
        """The last statement's result, which for one such as COPY has no columns."""

        def run() -> pa.Table:
            result = self.connection.sql(sql, params=parameters or None)
            return pa.table({}) if result is None else result.to_arrow_table()

        with ThreadPoolExecutor(1, "query") as thread:  # DuckDB does not always hear Ctrl-C from inside a query
            try:
                return thread.submit(run).result()
            except KeyboardInterrupt:
                self.connection.interrupt()
                raise


@contextmanager
def connect(*, memory_limit: str | None = None) -> Iterator[Database]:
    with tempfile.TemporaryDirectory(prefix="embedstore-") as spill, duckdb.connect() as connection:
        connection.execute("SET temp_directory = ?", [spill])
        connection.execute("SET autoinstall_known_extensions = false; SET enable_progress_bar = false")
        connection.execute("SET python_enable_replacements = false; SET enable_external_file_cache = false")
        if memory_limit:  # each thread needs its own share of it
            connection.execute("SET memory_limit = ?", [memory_limit])
            connection.execute(
                "SET threads = least(4, current_setting('threads')); SET preserve_insertion_order = false"
            )
        connection.execute(WILSON)
        try:
            yield Database(connection)
        except duckdb.Error as error:
            raise EmbedstoreError(first_line(error)) from error
