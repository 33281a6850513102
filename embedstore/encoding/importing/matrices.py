"""Reads vectors a batch at a time: from `.npy` files, or from a list column of a Parquet file."""

import math
from collections.abc import Iterator
from typing import Any, BinaryIO, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from embedstore.errors import EmbedstoreError, a_few, first_line
from embedstore.storage.locations import storage_for
from embedstore.tables.parquet import open_parquet, stream_parquet

BATCH_ROWS = 2048  # 6 MB at 768 dimensions
USUAL_COLUMNS = ("image_embedding", "img_emb", "image_emb", "embedding", "embeddings", "vector", "emb")


class Matrix(Protocol):
    """The vectors of one file, which are known to have the model's dimension."""

    file: str
    count: int

    def batches(self) -> Iterator[NDArray[Any]]:
        """Yields the vectors in order, as [rows, dim] in the file's own number type."""


class NpyMatrix:
    """A `.npy` file. It is read and not mapped, so it may lie in a bucket, and never counts as the process's memory."""

    def __init__(self, file: str, dimension: int) -> None:
        self.file = file
        self._dimension = dimension
        storage = storage_for(file)
        try:
            _, size, _ = storage.stat(file)
            with storage.open(file) as stream:
                shape, self._is_by_column, self._dtype = _read_header(stream)
                self._data_start = stream.tell()
        except (OSError, ValueError) as error:
            raise EmbedstoreError(f"Cannot read {file}: {first_line(error)}.") from error

        is_matrix = len(shape) == 2 or (len(shape) == 3 and shape[1] == 1)  # stacked batches of one are [rows, 1, dim]
        if not is_matrix or self._dtype.kind not in "fi":
            raise EmbedstoreError(f"{file} holds {self._dtype} {shape}. Expected numbers as [images, {dimension}].")
        if shape[-1] != dimension:
            raise wrong_dimension(f"{file} has vectors", shape[-1], dimension)
        self.count = shape[0]
        if size < self._data_start + math.prod(shape) * self._dtype.itemsize:
            raise EmbedstoreError(f"{file} is cut short: it ends before its {self.count:,} vectors do. Copy it again.")

    def batches(self) -> Iterator[NDArray[Any]]:
        with storage_for(self.file).open(self.file) as stream:
            for start in range(0, self.count, BATCH_ROWS):
                rows = min(BATCH_ROWS, self.count - start)
                if self._is_by_column:  # as pandas' `to_numpy` and a transpose leave it
                    offsets = range(start, self.count * self._dimension, self.count)
                    yield np.stack([self._read(stream, offset, rows) for offset in offsets], axis=1)
                else:
                    yield self._read(stream, start * self._dimension, rows * self._dimension).reshape(rows, -1)

    def _read(self, stream: BinaryIO, offset: int, count: int) -> NDArray[Any]:
        """Reads `count` numbers, after the first `offset` of them."""
        stream.seek(self._data_start + offset * self._dtype.itemsize)
        return np.frombuffer(stream.read(count * self._dtype.itemsize), self._dtype, count)


class ParquetMatrix:
    """A list column of a Parquet file."""

    def __init__(self, file: str, column: str, dimension: int) -> None:
        self.file = file
        self._column = column
        self._dimension = dimension
        with open_parquet(file) as parquet:
            self.count = parquet.metadata.num_rows

    def batches(self) -> Iterator[NDArray[Any]]:
        start = 0
        for batch in stream_parquet(self.file, [self._column], BATCH_ROWS):
            lists = batch[self._column]
            lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
            if wrong_rows := np.flatnonzero(lengths != self._dimension).tolist():
                subject = f"Row {start + wrong_rows[0] + 1:,} of {self.file} has in {self._column!r} a vector"
                raise wrong_dimension(subject, lengths[wrong_rows[0]], self._dimension)
            yield pc.list_flatten(lists).to_numpy().reshape(len(lists), -1)  # a null becomes NaN
            start += len(lists)


def vector_columns(file: str, dimension: int, named: str | None) -> list[str]:
    """Returns the column of a Parquet file that has the images' vectors, followed by its other columns of vectors."""
    lengths = _first_list_lengths(file)
    fitting = [name for name, length in lengths.items() if length == dimension]
    by_lower_name = {name.lower(): name for name in lengths}
    usual = [by_lower_name[name] for name in USUAL_COLUMNS if name in by_lower_name]

    if named:
        choices = [name for name in lengths if name.lower() == named.lower()]
    elif usual:
        choices = [next((name for name in usual if name in fitting), usual[0])]
    else:
        choices = fitting or list(lengths)
    if not choices:
        missing = f"no column {named!r} of lists of numbers" if named else "no column of lists of numbers"
        raise EmbedstoreError(f"{file} has {missing}. If its vectors are in a .npy file, name that too.")
    if len(choices) > 1:
        raise EmbedstoreError(f"The vectors of {file} could be in {a_few(choices)}. Name one with --vector-column.")
    return list(dict.fromkeys([*choices, *fitting]))


def wrong_dimension(subject: str, found: int, expected: int) -> EmbedstoreError:
    return EmbedstoreError(
        f"{subject} of dimension {found:,}, but the model's dimension is {expected:,}. "
        "Give the model that made the vectors as --model."
    )


def _first_list_lengths(file: str) -> dict[str, int | None]:
    """Returns each column of lists of numbers, with the length of its first row's list."""
    with open_parquet(file) as parquet:
        names = [field.name for field in parquet.schema_arrow if _is_list_of_numbers(field.type)]
    first_row = next(stream_parquet(file, names, 1), None) if names else None
    if first_row is None:
        return dict.fromkeys(names)
    return {name: pc.list_value_length(first_row[name])[0].as_py() for name in names}


def _is_list_of_numbers(kind: pa.DataType) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return bool(is_list and (pa.types.is_floating(kind.value_type) or pa.types.is_signed_integer(kind.value_type)))


def _read_header(stream: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Returns a `.npy` file's shape, whether it is stored column by column, and its number type."""
    major_version, _ = npy_format.read_magic(stream)
    if major_version == 1:
        return npy_format.read_array_header_1_0(stream)
    return npy_format.read_array_header_2_0(stream)
