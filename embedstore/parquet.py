"""Parquet files on any storage, written so that vectors read back fast."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from embedstore.errors import EmbedstoreError, first_line
from embedstore.storage import storage_for


@contextmanager
def open_parquet(uri: str) -> Iterator[pq.ParquetFile]:
    """One file by itself, so a folder above it named `label=cat` adds no column. It stays that file if replaced."""
    with storage_for(uri).open(uri) as stream:
        yield pq.ParquetFile(stream, pre_buffer=False)


def read_parquet(uri: str, columns: Sequence[str] | None = None, *, fix: str = "") -> pa.Table:
    """An object that is replaced while it is being read fails the read, so that is tried again."""
    attempts = 3
    while True:
        try:
            with open_parquet(uri) as file:
                return file.read(columns, use_threads=False)
        except (OSError, pa.ArrowException) as error:
            if not (attempts := attempts - 1) or isinstance(error, FileNotFoundError):
                raise EmbedstoreError(f"Cannot read {uri}: {first_line(error).rstrip('.')}. {fix}".strip()) from error
            time.sleep(0.05)


def serialise(table: pa.Table) -> memoryview:
    """Whole, in memory: an exception inside a `ParquetWriter` on the real file would leave it valid and short."""
    # Floats neither repeat nor compress. Trying costs a third of the reading speed, and more of the writing.
    plain = [field.name for field in table.schema if not pa.types.is_nested(field.type)]
    options: dict[str, Any] = {"use_dictionary": plain, "write_statistics": plain}
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression=dict.fromkeys(plain, "snappy"), **options)
    return memoryview(sink.getvalue())
