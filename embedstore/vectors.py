"""Embeddings as NumPy matrices and as Arrow columns."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Vectors = NDArray[np.float32]
Indices = NDArray[np.int64]

SMALL_PRODUCT = 1 << 23  # multiplications, which take a millisecond or two on one core


def unit(vectors: Vectors) -> Vectors:
    """Scale the last axis to length 1."""
    scaled: Vectors = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
    return scaled


def dot_products(rows: Vectors, others: Vectors) -> Vectors:
    """`rows @ others.T`. A small one does not wake BLAS's threads, which would then spin on FAISS's cores."""
    if len(rows) * others.size <= SMALL_PRODUCT:
        return np.asarray(np.einsum("rd,od->ro", rows, others))
    return rows @ others.T


def to_column(vectors: Vectors) -> pa.FixedSizeListArray:
    return pa.FixedSizeListArray.from_arrays(pa.array(vectors.ravel(), pa.float32()), vectors.shape[1])


def from_column(column: pa.Array | pa.ChunkedArray) -> Vectors:
    """A read-only [rows, dim] view, copied only if the column is in several chunks."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    matrix: Vectors = column.flatten().to_numpy(zero_copy_only=False).reshape(-1, column.type.list_size)
    return matrix


def with_columns(table: pa.Table, /, **columns: object) -> pa.Table:
    """Each replaces the column of its name, or is added at the end."""
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns, metadata=table.schema.metadata)
