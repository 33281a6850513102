"""Reads vectors straight out of a store's Parquet parts.

A Parquet reader unpacks a whole column to get at one row. But the parts hold their floats plain and uncompressed, so
each page ends in a run of them. The pages' headers say where, and the search index needs no second copy of the vectors.

Those headers are Thrift structs. This module parses them by hand because no dependency gives the offset of each page:
the metadata of PyArrow and of DuckDB stops at the first page of a column chunk.
"""

import bisect
import functools
import os
import shutil
import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import pyarrow.parquet as pq

from embedstore.formats.store.reader import Part, PartChanged
from embedstore.storage.cache import cache_path
from embedstore.storage.locations import scheme_of, storage_for

FLOAT_BYTES = 4
UNREADABLE = (OSError, LookupError, TypeError, ValueError, OverflowError)  # what a damaged page header can cause

# The numbers of the fields in Parquet's PageHeader.
PAGE_SIZE_FIELD = 3
CHECKSUM_FIELD = 4
DATA_HEADER_FIELD = 5
DATA_HEADER_V2_FIELD = 8
VALUE_COUNT_FIELD = 1  # within either data header

# The types of Thrift's compact protocol.
THRIFT_BOOLEANS = (1, 2)
THRIFT_BINARY = 8
THRIFT_STRUCT = 12


class Page(NamedTuple):
    """Where one page's contents lie in a file. Its values are the last `value_bytes` of them."""

    start: int
    end: int
    value_bytes: int
    checksum: int | None  # the CRC-32 of the contents, as a signed number


class Pages(NamedTuple):
    """Where one column's values lie in a local file. They are lists, since a query reads few rows of each part."""

    file: str
    stamp: tuple[int, int]  # its size and modification time
    starts: list[int]  # for each page, the bytes of values before it, and then their total
    offsets: list[int]  # for each page, where its values start in the file


def read_rows(part: Part, column: str, rows: Sequence[int], out: memoryview) -> bool:
    """Fills `out` with those rows of a column of fixed width.

    Returns False if another tool has compressed the file, and raises `PartChanged` if it has been replaced.
    """
    pages = _locate_pages(part, column)
    if pages is None:
        return False
    with suppress(FileNotFoundError):
        descriptor = os.open(pages.file, os.O_RDONLY)
        try:
            stat = os.fstat(descriptor)
            if (stat.st_size, stat.st_mtime_ns) == pages.stamp:
                _read_into(out, descriptor, pages, rows)
                return True
        finally:
            os.close(descriptor)
    _locate_pages.cache_clear()  # It may be only the cache's copy of a remote part that has gone.
    raise PartChanged(part.uri)


def read_column(part: Part, column: str, out: memoryview) -> bool:
    """Fills `out` with a whole column of fixed width, several times faster than a Parquet reader unpacks it.

    Returns False unless the file is local and plain, and every page passes its checksum. A Parquet reader must then
    read it, or say what is wrong with it. Raises `PartChanged` if it has been replaced.
    """
    if scheme_of(part.uri):
        return False
    with part.unchanged(), suppress(*UNREADABLE), open(part.uri, "rb") as file:
        filled = 0
        for page in _plain_pages(file, column) or ():
            values = out[filled : filled + page.value_bytes]
            levels = bytearray(page.end - page.start - page.value_bytes)
            os.preadv(file.fileno(), [levels, values], page.start)
            if page.checksum is None or zlib.crc32(values, zlib.crc32(levels)) != page.checksum & 0xFFFFFFFF:
                return False
            filled += page.value_bytes
        return filled == len(out)
    return False


def _read_into(out: memoryview, descriptor: int, pages: Pages, rows: Sequence[int]) -> None:
    """Copies the bytes of those rows from the open file into `out`."""
    row_bytes = len(out) // max(1, len(rows))
    filled = 0
    for row in rows:
        position = row * row_bytes
        end = position + row_bytes
        while position < end:  # A row may go on in the next page.
            page = bisect.bisect(pages.starts, position) - 1
            length = min(end, pages.starts[page + 1]) - position
            file_offset = pages.offsets[page] + position - pages.starts[page]
            os.preadv(descriptor, [out[filled : filled + length]], file_offset)
            position += length
            filled += length


@functools.lru_cache(1 << 14)
def _locate_pages(part: Part, column: str) -> Pages | None:
    """Finds where a column's values lie. Returns None unless its values are plain and uncompressed."""
    with part.unchanged(), open(local_copy(part), "rb") as file:
        stat = os.fstat(file.fileno())
        pages = Pages(file.name, (stat.st_size, stat.st_mtime_ns), starts=[0], offsets=[])
        plain_pages = _plain_pages(file, column)
    if plain_pages is None:
        return None
    for page in plain_pages:
        pages.starts.append(pages.starts[-1] + page.value_bytes)
        pages.offsets.append(page.end - page.value_bytes)
    return pages


def _plain_pages(file: BinaryIO, column: str) -> list[Page] | None:
    """Walks the column's page headers. Returns None unless its values are plain and uncompressed."""
    metadata = pq.read_metadata(file)
    schema = metadata.schema
    column_number = next(n for n in range(metadata.num_columns) if schema.column(n).path.startswith(column))
    value_width = schema.column(column_number).length or FLOAT_BYTES
    pages = []
    for group in range(metadata.num_row_groups):
        chunk = metadata.row_group(group).column(column_number)
        is_plain = set(chunk.encodings) <= {"PLAIN", "RLE"} and not chunk.has_dictionary_page
        if chunk.compression != "UNCOMPRESSED" or not is_plain:
            return None
        file.seek(chunk.data_page_offset)
        chunk_end = chunk.data_page_offset + chunk.total_compressed_size
        while file.tell() < chunk_end:
            header = _read_thrift_struct(file)
            data_header = header.get(DATA_HEADER_FIELD) or header[DATA_HEADER_V2_FIELD]
            start = file.tell()
            end = file.seek(header[PAGE_SIZE_FIELD], os.SEEK_CUR)
            value_bytes = value_width * data_header[VALUE_COUNT_FIELD]
            pages.append(Page(start, end, value_bytes, header.get(CHECKSUM_FIELD)))
    return pages


def _read_thrift_struct(file: BinaryIO) -> dict[int, Any]:
    """Reads a struct in Thrift's compact protocol, and returns its fields by number.

    It knows only the types that a page's header has: structs, bytes, flags and integers.
    """
    fields: dict[int, Any] = {}
    number = 0
    while field_header := file.read(1)[0]:  # A zero ends the struct.
        number += field_header >> 4
        field_type = field_header & 0x0F
        if field_type == THRIFT_STRUCT:
            fields[number] = _read_thrift_struct(file)
        elif field_type == THRIFT_BINARY:
            fields[number] = file.read(_read_varint(file))
        elif field_type not in THRIFT_BOOLEANS:  # A flag has no bytes of its own, and none is needed.
            zigzag = _read_varint(file)  # The lowest bit is the sign.
            fields[number] = (zigzag >> 1) ^ -(zigzag & 1)
    return fields


def _read_varint(file: BinaryIO) -> int:
    """Reads an integer of seven bits a byte, lowest first. A byte's top bit says that more follow."""
    byte = file.read(1)[0]
    if byte < 0x80:
        return byte
    return (byte & 0x7F) + (_read_varint(file) << 7)


def local_copy(file: Part) -> str:
    """Returns a local path to the file. A remote one is downloaded once, and replaces its earlier versions."""
    if not scheme_of(file.uri):
        return file.uri
    folder = cache_path("copies", file.uri)
    copy = folder / cache_path("", file.version).name
    if not copy.exists():
        for old_copy in folder.glob("[!.]*"):
            old_copy.unlink(missing_ok=True)
        with storage_for(file.uri).open(file.uri) as remote, storage_for("").writing(str(copy)) as local:
            shutil.copyfileobj(remote, local)
            file.check()
    return str(copy)
