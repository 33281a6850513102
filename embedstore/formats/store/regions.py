"""Vectors of a few regions of each image, with their boxes.

`STORE/regions/` has a file of the same name for each part, keyed by `content_hash`. An image's value is COUNT records.
Each is a direction as one int8 for each dimension, and then left, top, right and bottom in 255ths.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from embedstore.vectors import Vectors, unit

COUNT, BOX = 8, pa.list_(pa.float64())

Records = NDArray[np.uint8]  # [..., dim + 4]


def regions_file(part: str) -> str:
    return "/regions/".join(part.rsplit("/embeddings/", 1))


def is_regions(file: str) -> bool:
    return file.split("/")[-2] == "regions"


def packed(regions: Vectors) -> list[bytes]:
    """From [images, COUNT, dim + 4]."""
    vectors, boxes = regions[..., :-4], regions[..., -4:]
    codes = np.rint(vectors * (127 / np.abs(vectors).max(-1, keepdims=True).clip(min=1e-12))).astype(np.int8)
    return [
        each.tobytes() for each in np.concatenate([codes.view(np.uint8), np.rint(255 * boxes).astype(np.uint8)], -1)
    ]


def records_of(column: pa.ChunkedArray, dimension: int) -> Records:
    """[images that have regions, COUNT, dim + 4]"""
    values = column.drop_null().cast(pa.binary(size := COUNT * (dimension + 4))).combine_chunks()
    flat = np.frombuffer(values.buffers()[1] or b"", np.uint8, size * len(values), size * values.offset)
    return flat.reshape(-1, COUNT, dimension + 4)


def vectors_in(records: Records) -> Vectors:
    return unit(records[..., :-4].view(np.int8).astype(np.float32))


def boxes_in(records: Records, is_known: NDArray[np.bool_]) -> pa.Array:
    """A box or a null for each of `is_known`. There is a record for each that is true."""
    starts = np.append(0, 4 * is_known.cumsum()).astype(np.int32)
    return pa.ListArray.from_arrays(starts, (records[:, -4:].ravel() / 255).round(3), mask=pa.array(~is_known))
