"""The cells of `label` and of the user's columns. Each has a value and an origin, which decides which value wins.

In memory, a column's origins are an int8 column beside it. On disk they are packed into the file's footer, a byte a
row, because the columns of a part are fixed and those of `metadata/` are the user's to read.
"""

import base64
import json
import zlib
from collections.abc import Iterable
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedstore.formats.store.value_types import are_equal, converted
from embedstore.vectors import with_columns

LABEL = "label"  # the default question, and the only column of the user's that lies in the parts
NONE_OF_THESE = "(none)"  # the label of an image that is of no class
ORIGIN_PREFIX = "origin\x1f"  # starts the name of a column of origins. No heading has that control character.

# The keys of a footer that hold the origins of `label`, and those of all other columns.
LABEL_ORIGINS = b"label_origins"
COLUMN_ORIGINS = b"column_origins"

Origins = NDArray[np.int8]
Mask = NDArray[np.bool_]


class Origin(IntEnum):
    """Who set a value. A higher origin outranks a lower one, except for the last two."""

    NOBODY = -1  # the cell is empty
    CONTAINER = 0  # a tar's .cls or .json, or a data set's own column
    MANIFEST = 1
    FOLDERS = 2  # also any label of a part that does not say, which may be the user's
    FILE = 3
    CORRECTION = 4  # the page, and `label` where it changes a label that the user set
    INHERITED = 5  # a fragment has what the user set for its file. It ranks just below FILE, which is a fragment's own.
    KEPT = 6  # a label that review doubted and the user kept. It ranks as a CORRECTION.


class Rule(Enum):
    """When an offered value replaces the present one."""

    BY_RANK = auto()  # if its origin is the same or higher
    CORRECTING = auto()  # likewise, but it counts as a correction where it differs from a value of the user's
    REPLACING = auto()  # always, but a value that stays the same keeps a higher origin
    ALWAYS = auto()
    UNLESS_USERS = auto()  # if the user has not set the cell


class Cells(NamedTuple):
    """One column of some rows, with its origins. A null with a user's origin is a value that the user has cleared."""

    values: pa.Array
    origins: Origins

    @classmethod
    def empty(cls, count: int, kind: pa.DataType) -> "Cells":
        return cls(pa.nulls(count, kind), np.full(count, Origin.NOBODY, np.int8))

    @classmethod
    def of(cls, rows: pa.Table, column: str) -> "Cells":
        """Takes a column out of a table. A missing column is empty, and one without origins counts as a container's."""
        if column not in rows.column_names:
            return cls.empty(len(rows), pa.null())
        values = rows[column].combine_chunks()
        if origin_column(column) in rows.column_names:
            origins = rows[origin_column(column)].cast(pa.int8()).fill_null(Origin.CONTAINER.value).to_numpy()
        else:
            origins = np.full(len(rows), Origin.CONTAINER, np.int8)
        is_empty = np.asarray(values.is_null(), bool) & ~is_set_by_user(origins)
        return cls(values, np.where(is_empty, np.int8(Origin.NOBODY), origins))

    def put_into(self, rows: pa.Table, column: str) -> pa.Table:
        """Returns the table with these cells as that column and its origins."""
        return with_columns(rows, **{column: self.values, origin_column(column): self.origins})

    def take(self, positions: NDArray[np.int64]) -> "Cells":
        """Returns the cells at these positions. A negative position gives an empty cell."""
        is_absent = positions < 0
        values = self.values.take(pa.array(positions, mask=is_absent))
        padded_origins = np.append(self.origins, np.int8(Origin.NOBODY))  # the position -1 reads the padding
        return Cells(values, padded_origins[np.where(is_absent, -1, positions)])

    def as_type(self, kind: pa.DataType) -> "Cells":
        """Converts the values to another type. Raises `pa.ArrowException` if that would change one."""
        return Cells(converted(self.values, kind), self.origins)

    def as_type_or_empty(self, kind: pa.DataType) -> "Cells":
        """Converts the values to another type, or returns empty cells if that would change one."""
        try:
            return self.as_type(kind)
        except pa.ArrowException:
            return Cells.empty(len(self.origins), kind)

    def where(self, mask: Mask, others: "Cells") -> "Cells":
        """Returns these cells, with the `others` in their place where the mask is true. Both are of one type."""
        if mask.all():
            return others
        if not mask.any():
            return self
        return Cells(pc.if_else(mask, others.values, self.values), np.where(mask, others.origins, self.origins))

    def without(self, mask: Mask) -> "Cells":
        """Returns these cells, emptied where the mask is true."""
        return self.where(mask, Cells.empty(len(mask), self.values.type))

    def equals(self, others: "Cells") -> Mask:
        """Returns whether each cell has the same value and the same origin as the other."""
        return np.asarray(are_equal(self.values, others.values) & (self.origins == others.origins))

    @property
    def is_set(self) -> Mask:
        """Whether each cell has a value, or has been cleared by the user."""
        return np.asarray(self.origins != Origin.NOBODY)


def is_set_by_user(origins: Any) -> Any:
    """Returns whether the user set a value of this origin. It may be an array."""
    return np.asarray(origins) >= Origin.FILE


def rank(origins: Any) -> Any:
    """Returns a number that orders origins. It may be an array."""
    return np.where(origins == Origin.INHERITED, Origin.FILE - 0.5, np.minimum(origins, Origin.CORRECTION.value))


def outranks(new: Any, old: Any) -> Any:
    """Returns whether a value of one origin replaces a value of another. Each may be an array."""
    return rank(new) >= rank(old)


def after_offer(present: Cells, offer: Cells, is_offered: Mask, rule: Rule = Rule.BY_RANK) -> Cells:
    """Returns the cells once they have been offered values. All code that sets a label or a column decides here."""
    has_value = np.asarray(offer.values.is_valid(), bool)
    is_offered = is_offered & (present.is_set | has_value)  # an empty cell is not cleared
    is_inherited = offer.origins == Origin.INHERITED
    is_offered &= ~is_inherited | outranks(offer.origins, present.origins)  # a fragment's own value always stays
    if rule is Rule.CORRECTING:
        corrects = is_set_by_user(present.origins) & ~are_equal(offer.values, present.values) & ~is_inherited
        offer = Cells(offer.values, np.where(corrects, np.int8(Origin.CORRECTION), offer.origins))
    if rule is Rule.REPLACING:
        is_same = are_equal(offer.values, present.values) & outranks(present.origins, offer.origins)
        return present.where(is_offered & ~is_same, offer)
    if rule is Rule.ALWAYS:
        return present.where(is_offered, offer)
    if rule is Rule.UNLESS_USERS:
        return present.where(is_offered & ~is_set_by_user(present.origins), offer)
    return present.where(is_offered & outranks(offer.origins, present.origins), offer)


def origin_column(column: str) -> str:
    """Returns the name of the column that holds this column's origins in memory."""
    return "origin" if column == LABEL else ORIGIN_PREFIX + column


def column_behind(name: str) -> str:
    """Returns the column whose origins have this name. Any other name is returned as it is."""
    return LABEL if name == "origin" else name.removeprefix(ORIGIN_PREFIX)


def origins_footer(rows: pa.Table, columns: Iterable[str]) -> dict[bytes, bytes]:
    """Returns the footer fields that store the origins of these columns."""
    packed = {column: _pack_origins(Cells.of(rows, column).origins) for column in columns}
    footer = {}
    if LABEL in packed:
        footer[LABEL_ORIGINS] = packed.pop(LABEL).encode()
    footer[COLUMN_ORIGINS] = json.dumps(packed).encode()
    return footer


def with_origins(rows: pa.Table, columns: Iterable[str]) -> pa.Table:
    """Returns a whole file's rows, with the origins of these columns unpacked from its footer."""
    footer = rows.schema.metadata or {}
    packed = json.loads(footer.get(COLUMN_ORIGINS, "{}"))
    packed[LABEL] = footer.get(LABEL_ORIGINS)
    for column in columns:
        origins = _unpack_origins(packed.get(column))
        if len(origins) != len(rows):  # another program has rewritten the file
            default_origin = Origin.FOLDERS if column == LABEL else Origin.CONTAINER
            origins = np.full(len(rows), default_origin, np.int8)
        as_stored = with_columns(rows.select([column]), **{origin_column(column): origins})
        rows = Cells.of(as_stored, column).put_into(rows, column)  # which marks the empty cells as nobody's
    return rows


def _pack_origins(origins: Origins) -> str:
    compressed = zlib.compress(origins.astype(np.int8).tobytes(), level=1)
    return base64.b64encode(compressed).decode()


def _unpack_origins(packed: str | bytes | None) -> Origins:
    data = zlib.decompress(base64.b64decode(packed)) if packed else b""
    return np.frombuffer(data, np.int8)
