"""A DuckDB connection that reads our files, contacts nothing and hears Ctrl-C."""

import glob
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import duckdb
import pyarrow as pa

from embedstore.errors import EmbedstoreError, first_line
from embedstore.storage.locations import scheme_of, storage_for

SET_UP = """
SET autoinstall_known_extensions = false; SET enable_progress_bar = false;
SET python_enable_replacements = false; SET enable_external_file_cache = false;
CREATE MACRO wilson(hits, n, z) AS least(1, greatest(0,
    (hits + z::DOUBLE * z / 2 + z * sqrt(hits::DOUBLE * (n - hits) / n + z::DOUBLE * z / 4)) / (n + z::DOUBLE * z)
))
"""


class Database:
    """A `with` block closes it, and makes DuckDB's errors ours."""

    def __init__(self, memory_limit: str | None = None) -> None:
        self._spill, self.connection = tempfile.TemporaryDirectory(prefix="embedstore-"), duckdb.connect()
        self.connection.execute("SET temp_directory = ?", [self._spill.name])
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
        self._spill.cleanup()

    def read_parquet(self, files: Sequence[str], **options: Any) -> duckdb.DuckDBPyRelation:
        if (scheme := scheme_of(files[0])) and not self.connection.filesystem_is_registered(scheme):
            # Through fsspec, so that DuckDB has the same settings as everything else and downloads no extension.
            if not (filesystem := getattr(storage_for(files[0]), "filesystem", None)):
                raise EmbedstoreError(f"SQL cannot read {files[0]} where it is. Download it first.")
            self.connection.register_filesystem(filesystem)
        return self.connection.read_parquet([glob.escape(file) for file in files], hive_partitioning=False, **options)

    def add_texts(self, view: str, **columns: Sequence[str | None]) -> None:
        self.connection.register(view, pa.table({name: pa.array(each, pa.string()) for name, each in columns.items()}))

    def add_rows(self, name: str, tables: Iterable[pa.Table]) -> None:
        """As a table of DuckDB's own, which can spill to disk. There must be at least one."""
        for n, table in enumerate(tables):
            rows = self.connection.from_arrow(table)
            (rows.insert_into if n else rows.create)(name)

    def value(self, sql: str) -> Any:
        return self.query(sql)[0][0].as_py()

    def pairs(self, sql: str) -> dict[str, int]:
        return dict(zip(*self.query(sql).to_pydict().values(), strict=True))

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


def mentioned(columns: Iterable[str], sql: str) -> list[str]:
    """Those that a condition may use, erring on the side of too many."""
    text = sql.lower().replace('""', '"')
    return [name for name in columns if name.lower() in text or "columns" in text]


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
