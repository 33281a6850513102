"""The layer vector of each image: the mean of its layer-normalised tokens in the middle of the network.

`STORE/layers/` has a file of the same name for each part, keyed by `content_hash`.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from embedstore.vectors import Vectors


def packed(vectors: Vectors) -> list[bytes]:
    """Returns the stored value of each of [images, width] layer vectors."""
    return [vector.tobytes() for vector in vectors.astype("<f2")]


def layer_vectors(column: pa.Array | pa.ChunkedArray) -> tuple[Vectors, NDArray[np.bool_]]:
    """Returns a column of stored values as [rows, width], and whether each row has a vector.

    A row without one is zeros. If no row has one, the width is 0.
    """
    has_vector = np.asarray(column.is_valid(), bool)
    if not has_vector.any():
        return np.zeros((len(column), 0), np.float32), has_vector
    values = column.drop_null().to_pylist()
    present = np.frombuffer(b"".join(values), "<f2").reshape(len(values), -1)
    vectors = np.zeros((len(column), present.shape[1]), np.float32)
    vectors[has_vector] = present
    return vectors, has_vector
