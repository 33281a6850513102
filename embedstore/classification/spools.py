"""Keeps vectors in temporary files, while --group-by collects each group's images from the whole store."""

import os
from itertools import pairwise
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from embedstore.vectors import Indices, Vectors, byte_rows


class SpooledVectors:
    """Some rows of a temporary file of vectors. Only the slice that is asked for is read into memory."""

    def __init__(self, file: BinaryIO, rows: Indices, dimension: int) -> None:
        self._file = file
        self._rows = rows
        self._dimension = dimension

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, span: slice) -> Vectors:
        rows = self._rows[span]
        vectors = np.empty((len(rows), self._dimension), np.float32)
        if not len(rows):
            return vectors
        # Each run of consecutive rows takes one read.
        breaks = np.flatnonzero(np.diff(rows) != 1) + 1
        offsets = (rows * vectors.itemsize * self._dimension).tolist()
        for start, end in pairwise([0, *breaks.tolist(), len(rows)]):
            os.preadv(self._file.fileno(), [vectors[start:end].data], offsets[start])
        return vectors


class SpooledExtras:
    """A column of extra vectors, such as `regions`, in a temporary file. Its values are bytes of one length."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._value_bytes = 0
        self._count = 0

    def append(self, column: pa.ChunkedArray) -> pa.Array:
        """Writes the values, and returns each one's number in the file, or null where there is none."""
        has_value = np.asarray(column.is_valid(), bool)
        numbers = pa.array(self._count + has_value.cumsum() - 1, mask=~has_value)
        values = column.drop_null()
        if len(values):
            self._value_bytes = len(values[0].as_py())
            self._file.write(byte_rows(values, self._value_bytes).data)
            self._file.flush()
            self._count += len(values)
        return numbers

    def take(self, numbers: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
        """Returns the values with these numbers."""
        if not self._count:
            return pa.nulls(len(numbers), pa.binary())
        # A new mapping for each call, so that the pages that were read do not stay in memory.
        data = pa.py_buffer(np.memmap(self._file, np.uint8, "r"))
        return pa.Array.from_buffers(pa.binary(self._value_bytes), self._count, [None, data]).take(numbers)
