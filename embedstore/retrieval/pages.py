"""Reading single vectors straight out of a store's Parquet parts.

A Parquet reader unpacks a whole column to get at one row. But the parts hold their floats plain and uncompressed, so
each page ends in a run of them. The pages' headers say where, and the index needs no second copy of the vectors.
"""

import functools
import os
import shutil
from typing import Any, BinaryIO

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from embedstore.files.cache import cache_path
from embedstore.files.locations import scheme_of, storage_for
from embedstore.formats.store.reader import Part
from embedstore.vectors import Indices


def read_rows(part: Part, column: str, rows: Indices, size: int) -> NDArray[np.uint8] | None:
    """The column's bytes, as if cut into rows of `size`. None if another tool has compressed the file.

    The caller checks that the file has not changed.
    """
    if (pages := _pages(part, column)) is None:
        return None
    (starts, places), out = pages, np.empty((len(rows), size), np.uint8)
    at = rows * out.shape[1]
    page = starts.searchsorted(at, "right") - 1
    with open(local_copy(part), "rb", buffering=0) as file:
        for vector, n, place, room in zip(
            out, page, (places[page] + at - starts[page]).tolist(), (starts[page + 1] - at).tolist(), strict=True
        ):
            os.preadv(file.fileno(), [vector.data], place)
            while room < len(vector):  # it goes on in the next page
                os.preadv(file.fileno(), [vector[room:].data], places[n := n + 1])
                room += starts[n + 1] - starts[n]
    return out


@functools.lru_cache(1 << 14)
def _pages(part: Part, name: str) -> tuple[Indices, Indices] | None:
    """For each page, the bytes of values before it (and then their total), and where its own lie in the file."""
    sizes, places = [0], []
    with open(local_copy(part), "rb") as file:
        about = pq.read_metadata(file)
        number = next(n for n in range(about.num_columns) if about.schema.column(n).path.startswith(name))
        width = about.schema.column(number).length or 4
        for column in (about.row_group(n).column(number) for n in range(about.num_row_groups)):
            if (
                column.compression != "UNCOMPRESSED"
                or {*column.encodings} - {"PLAIN", "RLE"}
                or column.has_dictionary_page
            ):
                return None
            end = file.seek(column.data_page_offset) + column.total_compressed_size
            while file.tell() < end:
                header = _thrift(file)  # 3 is the page's size. 5 or 8 is its own header, whose 1 counts the values.
                sizes.append(width * (header.get(5) or header[8])[1])
                places.append(file.seek(header[3], os.SEEK_CUR) - sizes[-1])
    return np.cumsum(sizes), np.array(places)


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
