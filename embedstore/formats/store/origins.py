"""Who set each label, which decides who may replace it.

A store's columns are fixed, so the origins lie in each part's footer, a byte a row, and change together with it.
"""

import base64
import zlib
from enum import IntEnum

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

KEY = b"label_origins"


class Origin(IntEnum):
    """A label is replaced only by one of the same origin, or of a higher one."""

    CONTAINER = 0  # a tar's .cls, or a data set's own column
    MANIFEST = 1
    FOLDERS = 2  # --labels folders. Also any label of a part that does not say, which may be the user's.
    FILE = 3  # --labels FILE, `label` or `review`
    CORRECTION = 4  # `label` or `review` in place of a FILE label, so that running with that file again undoes nothing


def read_origins(part: pa.Table) -> NDArray[np.int8]:
    packed = part.schema.metadata.get(KEY)
    origins = np.frombuffer(zlib.decompress(base64.b64decode(packed)) if packed else b"", np.int8)
    return origins if len(origins) == len(part) else np.full(len(part), Origin.FOLDERS, np.int8)


def origins_footer(part: pa.Table) -> dict[bytes, bytes]:
    values = np.where(part["label"].is_valid(), part["origin"].fill_null(0), Origin.FOLDERS).astype(np.int8)
    return {KEY: base64.b64encode(zlib.compress(values.tobytes()))} if (values != Origin.FOLDERS).any() else {}
