"""Reading single vectors straight out of a store's Parquet parts.

A Parquet reader unpacks a whole column to get at one row. But the parts hold their floats plain and uncompressed, so
each vector is a run of bytes in the file. The index notes where, and needs no second copy of the vectors.
"""

import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embedstore.errors import EmbedstoreError
from embedstore.files.cache import cache_path
from embedstore.files.locations import scheme_of, storage_for
from embedstore.formats.store.reader import Part, PartChanged
from embedstore.vectors import Indices, Vectors

NOWHERE = -1
PAGE_HEADER = 1 << 16  # more than lies between the last vector of one page and the first of the next


def find_places(data: bytes, vectors: Vectors) -> Indices:
    """Each vector's offset in its part's bytes. It is NOWHERE if two pages share it, or another tool compressed it."""
    places = np.full(len(vectors), NOWHERE)
    if len(vectors):
        group = pq.read_metadata(pa.BufferReader(data)).row_group(0)
        columns = (group.column(n) for n in range(group.num_columns))
        at = next(column.data_page_offset for column in columns if column.path_in_schema.startswith("embedding"))
        for row, vector in enumerate(map(np.ndarray.tobytes, vectors)):
            if (found := at if data.startswith(vector, at) else data.find(vector, at, at + PAGE_HEADER)) != NOWHERE:
                places[row], at = found, found + len(vector)
    return places


def read_places(part: Part, places: Indices, out: Vectors, rows: Indices) -> None:
    """Into those rows of `out`."""
    descriptor = os.open(local_copy(part), os.O_RDONLY)
    try:
        stat = os.fstat(descriptor)
        if not scheme_of(part.uri) and (stat.st_size, str(stat.st_mtime_ns)) != part[1:]:
            raise PartChanged(part.uri)
        for row, place in zip(rows.tolist(), places.tolist(), strict=True):
            os.preadv(descriptor, [out[row]], place)
    finally:
        os.close(descriptor)


def local_copy(file: Part) -> str:
    """The file itself if it is local. A remote one is downloaded once, and replaces its earlier versions."""
    if not scheme_of(file.uri):
        return file.uri
    folder = cache_path("copies", file.uri)
    if not (copy := folder / cache_path("", file.version).name).exists():
        for old in folder.glob("[!.]*"):
            old.unlink(missing_ok=True)
        try:
            with storage_for(file.uri).open(file.uri) as remote, storage_for("").writing(str(copy)) as local:
                shutil.copyfileobj(remote, local)
                file.check()
        except EmbedstoreError:
            file.check()
            raise
    return str(copy)


def forget_copy(uri: str) -> None:
    shutil.rmtree(cache_path("copies", uri), ignore_errors=True)
