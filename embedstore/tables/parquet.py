"""Parquet files on any storage, written so that vectors read back fast."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from embedstore.errors import Damaged, EmbedstoreError, first_line
from embedstore.storage.locations import storage_for


@contextmanager
def open_parquet(uri: str) -> Iterator[pq.ParquetFile]:
    """One file by itself, so a folder above it named `label=cat` adds no column. It stays that file if replaced."""
    with storage_for(uri).open(uri) as stream:
        yield pq.ParquetFile(stream, pre_buffer=False, page_checksum_verification=True)


def read_parquet(uri: str, columns: Sequence[str] | None = None, *, fix: str = "") -> pa.Table:
    """An object that is replaced while it is being read fails the read, so that is tried again."""
    attempts = 3
    while True:
        try:
            with open_parquet(uri) as file:
                return file.read(columns, use_threads=False)
        except (OSError, pa.ArrowException) as error:
            attempts -= 1
            # Arrow reports some damage as an OSError too, but without an errno.
            if not getattr(error, "errno", None) and not isinstance(error, MemoryError):
                raise Damaged(uri, first_line(error).rstrip("."), fix) from error
            if not attempts or isinstance(error, FileNotFoundError):
                raise EmbedstoreError(f"Cannot read {uri}: {first_line(error)}.") from error
            time.sleep(0.05)


def parse_parquet(data: bytes, uri: str, *, fix: str) -> pa.Table:
    try:
        return pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True).read()
    except (OSError, pa.ArrowException) as error:
        raise Damaged(uri, first_line(error).rstrip("."), fix) from error


def serialise(table: pa.Table) -> memoryview:
    """Whole, in memory: an exception inside a `ParquetWriter` on the real file would leave it valid and short."""
    # Floats neither repeat nor compress. Trying costs a third of the reading speed, and more of the writing.
    plain = [field.name for field in table.schema if not pa.types.is_nested(field.type)]
    plain = [name for name in plain if not pa.types.is_fixed_size_binary(table[name].type)]
    options: dict[str, Any] = {"use_dictionary": plain, "write_statistics": plain, "write_page_checksum": True}
    sink = pa.BufferOutputStream()  # Arrow's own, which is written to without the GIL
    pq.write_table(table, sink, compression=dict.fromkeys(plain, "snappy"), write_batch_size=1 << 16, **options)
    return memoryview(sink.getvalue())
