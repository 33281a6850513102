"""A label is a column. Each of its cells has a value and an origin, and this module says which value wins.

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
ORIGIN_PREFIX = "origin\x1f"  # with a control character, which no heading has
LABEL_ORIGINS, COLUMN_ORIGINS = b"label_origins", b"column_origins"  # keys of a footer

Origins = NDArray[np.int8]
Mask = NDArray[np.bool_]


class Origin(IntEnum):
    """Who set a value. The manual prints this table."""

    NOBODY = -1  # the cell is empty
    CONTAINER = 0  # a tar's .cls or .json, or a data set's own column
    MANIFEST = 1
    FOLDERS = 2  # also any label of a part that does not say, which may be the user's
    FILE = 3
    CORRECTION = 4  # the page, and `label` where it changes a label that the user set


class Rule(Enum):
    """When an offered value replaces the present one."""

    BY_RANK = auto()  # if its origin is the same or higher
    CORRECTING = auto()  # likewise, but it counts as a correction where it differs from a value of the user's
    REPLACING = auto()  # always, but a value that stays the same keeps a higher origin
    ALWAYS = auto()
    UNLESS_USERS = auto()  # if the user has not set the cell


class Cells(NamedTuple):
    """One column of some rows. A null with a user's origin is a value that the user has cleared."""

    values: pa.Array
    origins: Origins

    @classmethod
    def empty(cls, count: int, kind: pa.DataType) -> "Cells":
        return cls(pa.nulls(count, kind), np.full(count, Origin.NOBODY, np.int8))

    @classmethod
    def of(cls, rows: pa.Table, column: str) -> "Cells":
        """A column that the rows lack is empty, and one without origins counts as a container's."""
        if column not in rows.column_names:
            return cls.empty(len(rows), pa.null())
        values = rows[column].combine_chunks()
        origins = np.full(len(rows), Origin.CONTAINER, np.int8)
        if origin_column(column) in rows.column_names:
            origins = rows[origin_column(column)].cast(pa.int8()).fill_null(Origin.CONTAINER.value).to_numpy()
        is_empty = np.asarray(values.is_null(), bool) & ~is_users(origins)
        return cls(values, np.where(is_empty, np.int8(Origin.NOBODY), origins))

    def put_into(self, rows: pa.Table, column: str) -> pa.Table:
        return with_columns(rows, **{column: self.values, origin_column(column): self.origins})

    def take(self, positions: NDArray[np.int64]) -> "Cells":
        """The cells at those positions. A negative position gives an empty cell."""
        is_absent = positions < 0
        origins = np.append(self.origins, np.int8(Origin.NOBODY))[np.where(is_absent, -1, positions)]
        return Cells(self.values.take(pa.array(positions, mask=is_absent)), origins)

    def as_type(self, kind: pa.DataType) -> "Cells":
        return Cells(converted(self.values, kind), self.origins)

    def where(self, mask: Mask, others: "Cells") -> "Cells":
        """These cells, with the `others` in their place where the mask is true. Both are of one type."""
        if mask.all():
            return others
        if not mask.any():
            return self
        return Cells(pc.if_else(mask, others.values, self.values), np.where(mask, others.origins, self.origins))

    def without(self, mask: Mask) -> "Cells":
        return self.where(mask, Cells.empty(len(mask), self.values.type))

    def equals(self, others: "Cells") -> Mask:
        return np.asarray(are_equal(self.values, others.values) & (self.origins == others.origins))

    @property
    def is_set(self) -> Mask:
        return np.asarray(self.origins != Origin.NOBODY)


def is_users(origins: Any) -> Any:
    return np.asarray(origins) >= Origin.FILE


def outranks(new: Any, old: Any) -> Any:
    """Whether a value of one origin replaces a value of another. Each may be an array."""
    return new >= old


def after_offer(present: Cells, offer: Cells, is_given: Mask, rule: Rule = Rule.BY_RANK) -> Cells:
    """The cells once they have been offered values. All that sets a label or a column decides here."""
    is_given = is_given & (present.is_set | np.asarray(offer.values.is_valid(), bool))  # an empty cell is not cleared
    if rule is Rule.CORRECTING:
        corrects = is_users(present.origins) & ~are_equal(offer.values, present.values)
        offer = Cells(offer.values, np.where(corrects, np.int8(Origin.CORRECTION), offer.origins))
    if rule is Rule.REPLACING:
        is_same = are_equal(offer.values, present.values) & outranks(present.origins, offer.origins)
        return present.where(is_given & ~is_same, offer)
    if rule is Rule.ALWAYS:
        return present.where(is_given, offer)
    if rule is Rule.UNLESS_USERS:
        return present.where(is_given & ~is_users(present.origins), offer)
    return present.where(is_given & outranks(offer.origins, present.origins), offer)


def origin_column(column: str) -> str:
    return "origin" if column == LABEL else ORIGIN_PREFIX + column


def column_behind(name: str) -> str:
    """The column whose origins have this name. Any other name is returned as it is."""
    return LABEL if name == "origin" else name.removeprefix(ORIGIN_PREFIX)


def origins_footer(rows: pa.Table, columns: Iterable[str]) -> dict[bytes, bytes]:
    packed = {column: _packed(Cells.of(rows, column).origins) for column in columns}
    footer = {LABEL_ORIGINS: packed.pop(LABEL).encode()} if LABEL in packed else {}
    return footer | {COLUMN_ORIGINS: json.dumps(packed).encode()}


def with_origins(rows: pa.Table, columns: Iterable[str]) -> pa.Table:
    """A whole file's rows, with the origins of those columns unpacked from its footer."""
    footer = rows.schema.metadata or {}
    packed = json.loads(footer.get(COLUMN_ORIGINS, "{}")) | {LABEL: footer.get(LABEL_ORIGINS)}
    for column in columns:
        origins = _unpacked(packed.get(column))
        if len(origins) != len(rows):  # another program has rewritten the file
            origins = np.full(len(rows), Origin.FOLDERS if column == LABEL else Origin.CONTAINER, np.int8)
        as_stored = with_columns(rows.select([column]), **{origin_column(column): origins})
        rows = Cells.of(as_stored, column).put_into(rows, column)
    return rows


def _packed(origins: Origins) -> str:
    return base64.b64encode(zlib.compress(origins.astype(np.int8).tobytes(), 1)).decode()


def _unpacked(packed: str | bytes | None) -> Origins:
    return np.frombuffer(zlib.decompress(base64.b64decode(packed)) if packed else b"", np.int8)
