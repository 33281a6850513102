"""One change to the user's labels and columns: a Parquet file that holds each cell as it was and as it became.

So it can be laid over rows in either direction, any number of times. A row is named by its `uri` and `content_hash`.
Each of the other columns is a struct of `before`, `after`, `origin_before` and `origin_after`, which is null where the
change leaves that cell alone. There is one row group for each *sheet*: a part, or a file of departed rows.
"""

import getpass
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embedstore.errors import Damaged, first_line
from embedstore.formats.footer import Space, read_footer, write_footer
from embedstore.formats.store.labels import Cells, Mask, Origin, origin_column
from embedstore.storage.locations import storage_for
from embedstore.vectors import Indices

KEYS = ["uri", "content_hash"]
MAX_CACHED_ROWS = 256  # a change of up to this many rows stays in memory, as those from the page do


def _user_name() -> str:
    with suppress(OSError, KeyError):  # a container's user may have no name
        return getpass.getuser()
    return ""


@dataclass(frozen=True)
class About:
    """Who made a change, when and how."""

    command: str
    detail: str = ""  # such as the file that it read
    undoes: int | None = None  # the number of the change that this one takes back
    is_listed: bool = True  # false where work only follows its picture, which is nothing for the user to undo
    user: str = field(default_factory=_user_name)
    time: str = field(default_factory=lambda: datetime.now(UTC).isoformat())


class Types(NamedTuple):
    """A column's type on both sides of a change. It is null where there is no such column."""

    before: pa.DataType
    after: pa.DataType

    @property
    def differ(self) -> bool:
        """Whether the type changes. If so, the change holds every cell of the column that is set."""
        return bool(self.before != self.after)

    @property
    def is_dropped(self) -> bool:
        """Whether the change removes a column that existed."""
        return self.differ and self.after == pa.null()


class Edit(NamedTuple):
    """One column of a change's entries: which cells the change sets, and their contents before and after."""

    is_touched: Mask
    before: Cells
    after: Cells

    @classmethod
    def of(cls, entries: pa.Table, column: str) -> "Edit":
        """Unpacks a column of a change's entries."""
        struct = entries[column].combine_chunks()
        values_before, values_after, origins_before, origins_after = struct.flatten()
        return cls(
            is_touched=np.asarray(struct.is_valid(), bool),
            before=Cells(values_before, origins_before.fill_null(Origin.NOBODY.value).to_numpy()),
            after=Cells(values_after, origins_after.fill_null(Origin.NOBODY.value).to_numpy()),
        )

    def touches(self, positions: Indices) -> Mask:
        """Returns `is_touched` at these positions. The position -1 gives false."""
        return np.asarray(np.append(self.is_touched, False)[positions])

    def as_struct(self) -> pa.StructArray:
        """Packs the edit into a column of a change's entries."""
        children = [self.before.values, self.after.values, pa.array(self.before.origins), pa.array(self.after.origins)]
        struct_type = _struct_type(Types(self.before.values.type, self.after.values.type))
        return pa.StructArray.from_arrays(children, fields=list(struct_type), mask=pa.array(~self.is_touched))


class Change:
    """A published change. Only its footer is read until a sheet needs its entries."""

    def __init__(self, number: int, file: str) -> None:
        self.number = number
        self.file = file
        try:
            with storage_for(file).open(file) as stream:
                self._metadata = pq.read_metadata(stream)
        except pa.ArrowException as error:
            fix = "Restore it from a backup, or run: embedstore verify --drop"
            raise Damaged(file, first_line(error).rstrip("."), fix) from error
        schema = self._metadata.schema.to_arrow_schema()
        _, footer = read_footer(schema, "change", file)
        self.about = About(**json.loads(footer["about"]))
        self.images = int(self._metadata.metadata[b"images"])
        self.sheets: dict[str, int] = json.loads(self._metadata.metadata[b"sheets"])  # sheet -> row group
        self.types = {
            column.name: Types(column.type["before"].type, column.type["after"].type)
            for column in schema
            if column.name not in KEYS
        }
        self._cached_entries: dict[str, pa.Table] = {}

    def affects(self, sheet: str, columns: Collection[str]) -> bool:
        """Returns whether the change matters to these columns of a sheet. A new type matters to every sheet."""
        has_entries = sheet in self.sheets
        return any(has_entries or types.differ for name, types in self.types.items() if name in columns)

    def entries(self, sheet: str, columns: Collection[str] | None = None) -> pa.Table:
        """Returns the sheet's rows in this change, with the keys and at least these columns. None means all."""
        if sheet not in self.sheets:
            return _entries_schema(self.types).empty_table()
        if sheet in self._cached_entries:
            return self._cached_entries[sheet]
        is_small = self._metadata.num_rows <= MAX_CACHED_ROWS
        names = None if is_small or columns is None else [*KEYS, *self._columns_among(columns)]
        with storage_for(self.file).open(self.file) as stream:
            parquet = pq.ParquetFile(stream, metadata=self._metadata, page_checksum_verification=True)
            entries = parquet.read_row_group(self.sheets[sheet], names, use_threads=False)
        if is_small:
            self._cached_entries[sheet] = entries
        return entries

    def applied(
        self,
        rows: pa.Table,
        sheet: str,
        columns: Collection[str],
        *,
        backward: bool = False,
        entries: pa.Table | None = None,
    ) -> pa.Table:
        """Returns a sheet's rows with these columns as they were after this change or, `backward`, before it.

        A caller that has read the sheet's `entries` already can pass them.
        """
        if entries is None:
            entries = self.entries(sheet, columns)
        positions = match_entries(rows, entries)
        for name in self._columns_among(columns):
            edit = Edit.of(entries, name)
            side = edit.before if backward else edit.after
            wanted = side.take(positions)
            is_touched = edit.touches(positions)
            if wanted.values.type == pa.null():  # the column does not exist on that side of the change
                present = [column for column in (name, origin_column(name)) if column in rows.column_names]
                rows = rows.drop_columns(present)
            elif is_touched.any() or name in rows.column_names:
                # The file may already have the type that a later change gave the column. Its values may then be lost
                # here, but that change holds all of these cells.
                untouched = Cells.of(rows, name).without(is_touched).as_type_or_empty(wanted.values.type)
                rows = untouched.where(is_touched, wanted).put_into(rows, name)
        return rows

    def _columns_among(self, columns: Collection[str]) -> list[str]:
        return [name for name in self.types if name in columns]


class Draft:
    """A change that is being written, sheet by sheet, into memory."""

    def __init__(self, space: Space, about: About, types: Mapping[str, Types]) -> None:
        self.types = types
        self.sheets: dict[str, int] = {}  # sheet -> row group
        self.images = 0
        footer = write_footer("change", space, about=json.dumps(asdict(about)))
        self._schema = _entries_schema(types).with_metadata(footer)
        self._sink = pa.BufferOutputStream()
        self._writer = pq.ParquetWriter(
            self._sink, self._schema, use_dictionary=False, write_statistics=False, write_page_checksum=True
        )

    @property
    def is_empty(self) -> bool:
        """Whether the draft sets no cell and drops no column."""
        return not self.sheets and not any(types.is_dropped for types in self.types.values())

    @property
    def changes_a_type(self) -> bool:
        return any(types.differ for types in self.types.values())

    def add(self, sheet: str, rows: pa.Table, edits: Mapping[str, Edit]) -> int:
        """Adds those of a sheet's rows that some edit touches, and returns how many they are."""
        is_touched = np.logical_or.reduce([edit.is_touched for edit in edits.values()])
        if not is_touched.any():
            return 0
        keys = [rows[key] for key in KEYS]
        structs = [edits[name].as_struct() for name in self.types]
        entries = pa.table(keys + structs, schema=self._schema)
        if not is_touched.all():
            entries = entries.filter(is_touched)
        self._writer.write_table(entries, row_group_size=len(entries))
        self.sheets[sheet] = len(self.sheets)
        return len(entries)

    def serialised(self) -> memoryview:
        """Finishes the draft and returns the file's bytes. Nothing can be added afterwards."""
        self._writer.add_key_value_metadata({"sheets": json.dumps(self.sheets), "images": str(self.images)})
        self._writer.close()
        return memoryview(self._sink.getvalue())


def match_entries(rows: pa.Table, entries: pa.Table) -> Indices:
    """Returns for each row the position of the entry with its uri and its content hash, or -1."""
    if not len(entries):
        return np.full(len(rows), -1)
    if all(rows[key].equals(entries[key]) for key in KEYS):
        return np.arange(len(rows))
    if len(entries["uri"].unique()) < len(entries):  # a uri can repeat among departed rows
        positions = pc.index_in(joined_keys(rows), joined_keys(entries))
    else:
        positions = pc.index_in(rows["uri"], entries["uri"].combine_chunks())
        has_same_bytes = pc.equal(entries["content_hash"].take(positions), rows["content_hash"])
        positions = pc.if_else(has_same_bytes, positions, None)
    return np.asarray(positions.fill_null(-1), np.int64)


def unmatched_entries(positions: Indices, entry_count: int) -> Mask:
    """Returns for each entry whether it is missing from the positions that `match_entries` gave."""
    is_unmatched = np.ones(entry_count + 1, bool)  # the extra element takes the position -1
    is_unmatched[positions] = False
    return is_unmatched[:-1]


def joined_keys(rows: pa.Table) -> pa.Array:
    """Joins each row's content hash and uri into one text."""
    return pc.binary_join_element_wise(rows["content_hash"], rows["uri"], " ").combine_chunks()


def _struct_type(types: Types) -> pa.StructType:
    fields = {"before": types.before, "after": types.after, "origin_before": pa.int8(), "origin_after": pa.int8()}
    return pa.struct(fields)


def _entries_schema(column_types: Mapping[str, Types]) -> pa.Schema:
    keys = dict.fromkeys(KEYS, pa.string())
    structs = {name: _struct_type(types) for name, types in column_types.items()}
    return pa.schema(keys | structs)
