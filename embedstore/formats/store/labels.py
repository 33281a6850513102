"""Who gave each label, and which label wins. All that sets a label asks here.

A store's columns are fixed, so the origins lie in each part's footer, a byte a row, and change together with it.
"""

import base64
import zlib
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.vectors import with_columns

NONE_OF_THESE = "(none)"  # the label of an image that is of no class
KEY = b"label_origins"


class Origin(IntEnum):
    """The rule: a label replaces one of the same origin or of a lower one. The manual prints this table."""

    NOBODY = -1  # the image has no label
    CONTAINER = 0  # a tar's .cls, or a data set's own column
    MANIFEST = 1
    FOLDERS = 2  # also any label of a part that does not say, which may be the user's
    FILE = 3
    CORRECTION = 4  # `review`, and `label` where it changes a label that the user set


def replaces(new: Any, old: Any) -> Any:
    """Of two origins, or of two arrays of them."""
    return new >= old


def is_users(origins: Any) -> Any:
    return np.asarray(origins) >= Origin.FILE


def settled(rows: pa.Table, labels: pa.Array, origin: Origin, *, correcting: bool = False) -> pa.Table:
    """The rows once they have been offered these labels. A null offers nothing. `label` is `correcting`."""
    old, differs = rows["origin"].to_numpy(), np.asarray(pc.not_equal(labels, rows["label"]).fill_null(False))
    new = np.where(correcting & differs & is_users(old), Origin.CORRECTION, origin)
    taken = np.asarray(labels.is_valid()) & replaces(new, old)
    return with_columns(
        rows, label=pc.if_else(taken, labels, rows["label"]), origin=np.where(taken, new, old).astype("i1")
    )


def with_origins(part: pa.Table) -> pa.Table:
    """A whole part's rows, with the column `origin`: as it is, or else from the footer."""
    if "origin" in part.column_names:
        origins = part["origin"].fill_null(0).to_numpy()
    else:
        packed = part.schema.metadata.get(KEY)
        origins = np.frombuffer(zlib.decompress(base64.b64decode(packed)) if packed else b"", np.int8)
    known = origins if len(origins) == len(part) else Origin.FOLDERS
    return with_columns(part, origin=np.where(part["label"].is_valid(), known, Origin.NOBODY).astype("i1"))


def origins_footer(part: pa.Table) -> dict[bytes, bytes]:
    values = np.where(part["label"].is_valid(), part["origin"], Origin.FOLDERS).astype(np.int8)
    return {KEY: base64.b64encode(zlib.compress(values.tobytes()))} if (values != Origin.FOLDERS).any() else {}
