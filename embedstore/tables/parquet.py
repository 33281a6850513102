"""Reads Parquet files on any storage, and writes them so that vectors read back fast."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from embedstore.errors import Damaged, EmbedstoreError, first_line
from embedstore.storage.locations import storage_for
from embedstore.tables.in_memory import open_in_memory

READ_ATTEMPTS = 3  # reading an object fails if it is replaced meanwhile
RETRY_SECONDS = 0.05  # the pause between those attempts
STREAM_BUFFER_BYTES = 1 << 20


@contextmanager
def open_parquet(uri: str, *, buffer_size: int = 0) -> Iterator[pq.ParquetFile]:
    """Opens one Parquet file, and goes on reading that version if the file is replaced.

    It is not opened as a data set, so a folder above it named `label=cat` adds no column. Without a
    `buffer_size`, each column of a row group is read whole.
    """
    with open_in_memory(uri) or storage_for(uri).open(uri) as stream:
        yield pq.ParquetFile(stream, buffer_size=buffer_size, pre_buffer=False, page_checksum_verification=True)


def stream_parquet(uri: str, columns: Sequence[str], batch_rows: int) -> Iterator[pa.Table]:
    """Yields some columns of a Parquet file in batches, in little memory however large its row groups are."""
    try:
        with open_parquet(uri, buffer_size=STREAM_BUFFER_BYTES) as file:
            for batch in file.iter_batches(batch_rows, columns=columns, use_threads=False):
                yield pa.table(batch)
    except (OSError, pa.ArrowException) as error:
        raise EmbedstoreError(f"Cannot read {uri}: {first_line(error)}") from error


def read_parquet(uri: str, columns: Sequence[str] | None = None, *, fix: str = "") -> pa.Table:
    """Reads a Parquet file, and tries again if the storage fails. `fix` is the advice to give if it is damaged."""
    attempts_left = READ_ATTEMPTS
    while True:
        try:
            with open_parquet(uri) as file:
                return file.read(columns, use_threads=False)
        except (OSError, pa.ArrowException) as error:
            attempts_left -= 1
            # Arrow reports some damage as an OSError too, but without an errno.
            if not getattr(error, "errno", None) and not isinstance(error, MemoryError):
                raise Damaged(uri, first_line(error).rstrip("."), fix) from error
            if not attempts_left or isinstance(error, FileNotFoundError):
                raise EmbedstoreError(f"Cannot read {uri}: {first_line(error)}.") from error
            time.sleep(RETRY_SECONDS)


def parse_parquet(data: bytes, uri: str, *, fix: str) -> pa.Table:
    """Reads a Parquet file from its bytes. `uri` and `fix` are for the error if it is damaged."""
    try:
        return pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True).read()
    except (OSError, pa.ArrowException) as error:
        raise Damaged(uri, first_line(error).rstrip("."), fix) from error


def serialise(table: pa.Table) -> memoryview:
    """Returns the bytes of a Parquet file that holds the table.

    They are made in memory, since an exception in a `ParquetWriter` on the real file would leave it valid but short.
    """
    # Floats neither repeat nor compress. Trying costs a third of the reading speed, and more of the writing.
    compressible = [
        field.name
        for field in table.schema
        if not pa.types.is_nested(field.type) and not pa.types.is_fixed_size_binary(field.type)
    ]
    sink = pa.BufferOutputStream()  # Arrow writes to this kind of stream without the GIL
    pq.write_table(
        table,
        sink,
        compression=dict.fromkeys(compressible, "snappy"),
        use_dictionary=compressible,
        write_statistics=compressible,
        write_page_checksum=True,
        write_batch_size=1 << 16,
    )
    return memoryview(sink.getvalue())
