"""Embeddings as NumPy matrices and as Arrow columns."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Vectors = NDArray[np.float32]
Indices = NDArray[np.int64]

SMALL_PRODUCT = 1 << 23  # multiplications, which take a millisecond or two on one core


def unit(vectors: Vectors) -> Vectors:
    """Scales the last axis to length 1."""
    scaled: Vectors = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    return scaled


def dot_products(rows: Vectors, others: Vectors) -> Vectors:
    """Returns `rows @ others.T`.

    A small product avoids BLAS, whose threads would wake up and then spin on the cores that FAISS needs.
    """
    if len(rows) * others.size <= SMALL_PRODUCT:
        return np.asarray(np.einsum("rd,od->ro", rows, others))
    return rows @ others.T


def to_column(vectors: Vectors) -> pa.FixedSizeListArray:
    """Turns a [rows, dim] matrix into an Arrow column."""
    values = pa.array(vectors.ravel(), pa.float32())
    return pa.FixedSizeListArray.from_arrays(values, vectors.shape[1])


def from_column(column: pa.Array | pa.ChunkedArray) -> Vectors:
    """Returns a read-only [rows, dim] view of a column, which is copied only if it is in several chunks."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    values = column.flatten().to_numpy(zero_copy_only=False)
    matrix: Vectors = values.reshape(-1, column.type.list_size)
    return matrix


def byte_rows(column: pa.Array | pa.ChunkedArray, size: int) -> NDArray[np.uint8]:
    """Returns the values of a binary column that are not null, each of `size` bytes, as a read-only [values, size]."""
    values = column.drop_null().cast(pa.binary(size))
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    data = values.buffers()[1] or b""
    return np.frombuffer(data, np.uint8, count=size * len(values), offset=size * values.offset).reshape(-1, size)


def with_columns(table: pa.Table, /, **columns: object) -> pa.Table:
    """Returns the table with these columns. Each replaces the column of its name, or is added at the end."""
    existing = dict(zip(table.column_names, table.columns, strict=True))
    return pa.table(existing | columns, metadata=table.schema.metadata)
