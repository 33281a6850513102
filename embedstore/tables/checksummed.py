"""Writes and checks Parquet files whose footer holds a checksum, which shows whether anyone has edited them."""

import io
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from embedstore.storage.locations import storage_for

# The mark is in the schema, so a program that rewrites the file keeps it, whether or not it keeps the checksum.
MARK = b"sealed"
CHECKSUM = b"crc32"  # the footer's key for the checksum
TRAILER_BYTES = 8  # after the footer: its length, and PAR1
BLOCK_BYTES = 1 << 20  # how much is read at a time


class _ChecksumStream(io.RawIOBase):
    """Passes writes on to another stream, and keeps a CRC-32 of them."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.checksum = 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.checksum = zlib.crc32(data, self.checksum)
        return self._stream.write(data)


def write_checksummed(stream: BinaryIO, tables: Iterator[pa.Table]) -> None:
    """Writes the tables as one Parquet file with a checksum. There must be at least one table."""
    first = next(tables)
    schema = first.schema.with_metadata({**(first.schema.metadata or {}), MARK: CHECKSUM})
    checksum_stream = _ChecksumStream(stream)
    with pq.ParquetWriter(checksum_stream, schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)
        writer.add_key_value_metadata({CHECKSUM: str(checksum_stream.checksum)})


def has_checksum(file: str) -> bool:
    """Returns whether the file was written with a checksum, even if it has been edited since."""
    with storage_for(file).open(file) as stream:
        return MARK in (pq.read_metadata(stream).metadata or {})


def is_intact(file: str) -> bool:
    """Returns whether the file has a checksum, and everything before its footer still matches it."""
    storage = storage_for(file)
    with suppress(pa.ArrowException, KeyError, TypeError), storage.open(file) as stream:
        metadata = pq.read_metadata(stream)
        expected = int(metadata.metadata[CHECKSUM])
        file_size = storage.stat(file)[1]
        length = file_size - metadata.serialized_size - TRAILER_BYTES
        checksum = 0
        stream.seek(0)
        for start in range(0, length, BLOCK_BYTES):
            checksum = zlib.crc32(stream.read(min(BLOCK_BYTES, length - start)), checksum)
        return checksum == expected
    return False
