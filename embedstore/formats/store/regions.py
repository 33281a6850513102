"""Vectors of a few regions of each image, with their boxes.

`STORE/regions/` has a file of the same name for each part, keyed by `content_hash`. An image's value is COUNT records.
Each is a direction as one int8 for each dimension, and then left, top, right and bottom in 255ths.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from embedstore.formats.store.files import folder_of
from embedstore.vectors import Vectors, byte_rows, unit

COUNT = 8  # regions of each image. It is part of the stored format.

Records = NDArray[np.uint8]  # [..., dim + 4]


def is_regions(file: str) -> bool:
    """Returns whether a file of the store lies in `regions/`."""
    return folder_of(file) == "regions"


def packed(regions: Vectors) -> list[bytes]:
    """Quantises [images, COUNT * (dim + 4)] vectors with their boxes, and returns each image's stored value."""
    regions = regions.reshape(len(regions), COUNT, -1)
    vectors = regions[..., :-4]
    boxes = regions[..., -4:]
    # Only the direction is kept, so each vector is scaled to fill the range of an int8.
    largest = np.abs(vectors).max(-1, keepdims=True).clip(min=1e-12)
    vector_codes = np.rint(vectors * (127 / largest)).astype(np.int8)
    box_codes = np.rint(255 * boxes).astype(np.uint8)
    records = np.concatenate([vector_codes.view(np.uint8), box_codes], -1)
    return [image_records.tobytes() for image_records in records]


def records_of(column: pa.ChunkedArray, dimension: int) -> Records:
    """Returns the records in a column of stored values, as [images that have regions, COUNT, dim + 4]."""
    return byte_rows(column, COUNT * (dimension + 4)).reshape(-1, COUNT, dimension + 4)


def vectors_in(records: Records) -> Vectors:
    """Returns the unit-length vectors of [..., dim + 4] records, as [..., dim]."""
    return unit(records[..., :-4].view(np.int8).astype(np.float32))


def boxes_in(records: Records, is_known: NDArray[np.bool_]) -> pa.Array:
    """Returns a box or a null for each element of `is_known`. There is a record for each that is true."""
    offsets = np.append(0, 4 * is_known.cumsum()).astype(np.int32)
    edges = (records[:, -4:].ravel() / 255).round(3)
    return pa.ListArray.from_arrays(offsets, edges, mask=pa.array(~is_known))
