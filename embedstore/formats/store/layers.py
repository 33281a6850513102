"""The layer vector of each image: the mean of its layer-normalised tokens in the middle of the network.

`STORE/layers/` has a file of the same name for each part, keyed by `content_hash`. An image's value is a HEADER, and
then six bits for each channel.

A few channels are ten times as large as the rest, and may hardly vary between images. They would set the step of a
plain linear code, and standardising would magnify their rounding. So the header has them as float16 instead.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from embedstore.vectors import Vectors, byte_rows

# These are part of the stored format.
OUTLIERS = 16  # the largest channels of each image
ZERO_CODE = 32  # a channel is (code - ZERO_CODE) * step
MAX_STEPS = 31  # on either side of zero
HEADER = np.dtype([("width", "<u2"), ("step", "<f4"), ("channels", "<u2", OUTLIERS), ("values", "<f2", OUTLIERS)])

Bytes = NDArray[np.uint8]


def packed(vectors: Vectors) -> list[bytes]:
    """Returns the stored value of each of [images, width] layer vectors."""
    images, width = vectors.shape
    largest_first = np.argpartition(-np.abs(vectors), min(OUTLIERS, width) - 1, axis=1)
    outliers = largest_first[:, np.arange(OUTLIERS) % width]  # a narrower vector repeats its channels
    others = vectors.copy()
    np.put_along_axis(others, outliers, 0, axis=1)
    steps = np.abs(others).max(1).clip(min=1e-12) / MAX_STEPS
    codes = (np.rint(others / steps[:, None]) + ZERO_CODE).astype(np.uint8)

    headers = np.empty(images, HEADER)
    headers["width"] = width
    headers["step"] = steps
    headers["channels"] = outliers
    headers["values"] = np.take_along_axis(vectors, outliers, axis=1)
    records = np.hstack([headers.view(np.uint8).reshape(images, HEADER.itemsize), _pack_six_bits(codes)])
    return [record.tobytes() for record in records]


def layer_vectors(column: pa.Array | pa.ChunkedArray) -> tuple[Vectors, NDArray[np.bool_]]:
    """Returns a column of stored values as [rows, width], and whether each row has a vector.

    A row without one is zeros. If no row has one, the width is 0.
    """
    has_vector = np.asarray(column.is_valid(), bool)
    if not has_vector.any():
        return np.zeros((len(column), 0), np.float32), has_vector
    first_value = column[int(has_vector.argmax())].as_py()
    present = _unpacked(byte_rows(column, len(first_value)))
    if has_vector.all():
        return present, has_vector
    vectors = np.zeros((len(column), present.shape[1]), np.float32)
    vectors[has_vector] = present
    return vectors, has_vector


def _unpacked(records: Bytes) -> Vectors:
    """Turns stored values [images, bytes] into vectors [images, width]."""
    headers = records[:, : HEADER.itemsize].copy().view(HEADER)[:, 0]
    codes = _unpack_six_bits(records[:, HEADER.itemsize :])[:, : headers["width"][0]]
    vectors: Vectors = (codes.view(np.int8) - ZERO_CODE).astype(np.float32)
    vectors *= headers["step"][:, None]
    np.put_along_axis(vectors, headers["channels"], headers["values"], axis=1)
    return vectors


def _pack_six_bits(codes: Bytes) -> Bytes:
    """Packs [images, width] codes into three quarters as many bytes, after padding the width to a multiple of four.

    Each byte has a code of the first three quarters in its low bits, and two bits of the last quarter in its high ones.
    """
    padded = np.pad(codes, [(0, 0), (0, -codes.shape[1] % 4)])
    first, second, third, last = np.hsplit(padded, 4)
    return np.hstack([first | (last << 6), second | (last >> 2 << 6), third | (last >> 4 << 6)])


def _unpack_six_bits(data: Bytes) -> Bytes:
    """Undoes `_pack_six_bits`, but for the padding."""
    low, middle, high = np.hsplit(data >> 6, 3)
    return np.hstack([data & 63, low + 4 * middle + 16 * high])
