"""Reading single vectors straight out of a store's Parquet parts.

A Parquet reader unpacks a whole column to get at one row. But the parts hold their floats plain and uncompressed, so
each page ends in a run of them. The pages' headers say where, and the index needs no second copy of the vectors.
"""

import bisect
import functools
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import pyarrow.parquet as pq

from embedstore.formats.store.reader import Part, PartChanged
from embedstore.storage.cache import cache_path
from embedstore.storage.locations import scheme_of, storage_for


class Pages(NamedTuple):
    """Where one column's values lie in a local file. They are lists, since a query reads few rows of each part."""

    file: str
    stamp: tuple[int, int]  # its size and modification time
    starts: list[int]  # for each page, the bytes of values before it, and then their total
    offsets: list[int]  # for each page, where its values start in the file


def read_rows(part: Part, column: str, rows: Sequence[int], out: memoryview) -> bool:
    """Fills `out` with those rows of a column of fixed width. False if another tool has compressed the file."""
    pages = _pages(part, column)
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
    _pages.cache_clear()  # it may be only the cache's copy of a remote part that has gone
    raise PartChanged(part.uri)


def _read_into(out: memoryview, descriptor: int, pages: Pages, rows: Sequence[int]) -> None:
    size = len(out) // max(1, len(rows))
    filled = 0
    for row in rows:
        position = row * size
        end = position + size
        while position < end:  # a row may go on in the next page
            page = bisect.bisect(pages.starts, position) - 1
            length = min(end, pages.starts[page + 1]) - position
            os.preadv(descriptor, [out[filled : filled + length]], pages.offsets[page] + position - pages.starts[page])
            position += length
            filled += length


@functools.lru_cache(1 << 14)
def _pages(part: Part, name: str) -> Pages | None:
    with part.unchanged(), open(local_copy(part), "rb") as file:
        stat = os.fstat(file.fileno())
        pages = Pages(file.name, (stat.st_size, stat.st_mtime_ns), [0], [])
        about = pq.read_metadata(file)
        number = next(n for n in range(about.num_columns) if about.schema.column(n).path.startswith(name))
        width = about.schema.column(number).length or 4
        for group in range(about.num_row_groups):
            column = about.row_group(group).column(number)
            is_plain = set(column.encodings) <= {"PLAIN", "RLE"} and not column.has_dictionary_page
            if column.compression != "UNCOMPRESSED" or not is_plain:
                return None
            end = file.seek(column.data_page_offset) + column.total_compressed_size
            while file.tell() < end:
                header = _thrift(file)  # 3 is the page's size. 5 or 8 is its own header, whose 1 counts the values.
                value_bytes = width * (header.get(5) or header[8])[1]
                page_end = file.seek(header[3], os.SEEK_CUR)
                pages.starts.append(pages.starts[-1] + value_bytes)
                pages.offsets.append(page_end - value_bytes)
    return pages


def _thrift(file: BinaryIO) -> dict[int, Any]:
    """A struct in Thrift's compact protocol, of the types that a page's header has: structs, bytes, flags, counts."""
    fields, number = dict[int, Any](), 0
    while head := file.read(1)[0]:
        number, kind = number + (head >> 4), head & 15
        value = _varint(file) if 2 < kind < 12 else 0
        fields[number] = _thrift(file) if kind == 12 else file.read(value) if kind == 8 else value >> 1
    return fields


def _varint(file: BinaryIO) -> int:
    return byte if (byte := file.read(1)[0]) < 128 else byte - 128 + (_varint(file) << 7)


def local_copy(file: Part) -> str:
    """The file itself if it is local. A remote one is downloaded once, and replaces its earlier versions."""
    if not scheme_of(file.uri):
        return file.uri
    folder = cache_path("copies", file.uri)
    if not (copy := folder / cache_path("", file.version).name).exists():
        for old in folder.glob("[!.]*"):
            old.unlink(missing_ok=True)
        with storage_for(file.uri).open(file.uri) as remote, storage_for("").writing(str(copy)) as local:
            shutil.copyfileobj(remote, local)
            file.check()
    return str(copy)
