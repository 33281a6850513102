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
KEPT_ROWS = 256  # a change of up to so many rows stays in memory, as those from the page do


def _user_name() -> str:
    with suppress(OSError, KeyError):  # a container's user may have no name
        return getpass.getuser()
    return ""


@dataclass(frozen=True)
class About:
    """Who made a change, when and how."""

    command: str
    detail: str = ""  # such as the file that it read
    undoes: int | None = None
    is_listed: bool = True  # false where work only follows its picture, which is nothing for the user to undo
    user: str = field(default_factory=_user_name)
    time: str = field(default_factory=lambda: datetime.now(UTC).isoformat())


class Types(NamedTuple):
    """A column's type on both sides of a change. It is null where there is no such column."""

    before: pa.DataType
    after: pa.DataType

    @property
    def differ(self) -> bool:
        """If they do, the change holds every cell of the column that is set."""
        return bool(self.before != self.after)


class Edit(NamedTuple):
    """One column of a change's entries."""

    is_touched: Mask
    before: Cells
    after: Cells

    @classmethod
    def of(cls, entries: pa.Table, column: str) -> "Edit":
        struct = entries[column].combine_chunks()
        before, after, *origins = struct.flatten()
        origins_before, origins_after = (each.fill_null(Origin.NOBODY.value).to_numpy() for each in origins)
        return cls(np.asarray(struct.is_valid(), bool), Cells(before, origins_before), Cells(after, origins_after))

    def as_struct(self) -> pa.StructArray:
        children = [self.before.values, self.after.values, pa.array(self.before.origins), pa.array(self.after.origins)]
        fields = _struct_type(Types(self.before.values.type, self.after.values.type))
        return pa.StructArray.from_arrays(children, fields=list(fields), mask=pa.array(~self.is_touched))


class Change:
    """A published change. Only its footer is read until a sheet needs its entries."""

    def __init__(self, number: int, file: str) -> None:
        self.number = number
        self.file = file
        try:
            with storage_for(file).open(file) as stream:
                self._metadata = pq.read_metadata(stream)
        except pa.ArrowException as error:
            raise Damaged(
                file, first_line(error).rstrip("."), "Restore it from a backup, or run: embedstore verify --drop"
            ) from error
        schema = self._metadata.schema.to_arrow_schema()
        footer = read_footer(schema, "change", file)[1]
        self.about = About(**json.loads(footer["about"]))
        self.images = int(self._metadata.metadata[b"images"])
        self.sheets: dict[str, int] = json.loads(self._metadata.metadata[b"sheets"])  # each one's row group
        self.types = {
            field.name: Types(field.type["before"].type, field.type["after"].type)
            for field in schema
            if field.name not in KEYS
        }
        self._kept: dict[str, pa.Table] = {}

    def affects(self, sheet: str, columns: Collection[str]) -> bool:
        return any(name in columns and (sheet in self.sheets or types.differ) for name, types in self.types.items())

    def entries(self, sheet: str, columns: Collection[str] | None = None) -> pa.Table:
        """The sheet's rows in this change, with at least those columns."""
        if sheet not in self.sheets:
            return _schema(self.types).empty_table()
        if sheet in self._kept:
            return self._kept[sheet]
        is_small = self._metadata.num_rows <= KEPT_ROWS
        names = None if is_small or columns is None else [*KEYS, *(name for name in self.types if name in columns)]
        with storage_for(self.file).open(self.file) as stream:
            file = pq.ParquetFile(stream, metadata=self._metadata, page_checksum_verification=True)
            entries = file.read_row_group(self.sheets[sheet], names, use_threads=False)
        if is_small:
            self._kept[sheet] = entries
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
        """A sheet's rows with those columns as they were after this change or, `backward`, before it."""
        if entries is None:
            entries = self.entries(sheet, columns)
        positions = matching(rows, entries)
        for name in (name for name in self.types if name in columns):
            edit = Edit.of(entries, name)
            wanted = (edit.before if backward else edit.after).take(positions)
            is_touched = np.append(edit.is_touched, False)[positions]
            if wanted.values.type == pa.null():
                rows = rows.drop_columns([each for each in (name, origin_column(name)) if each in rows.column_names])
            elif is_touched.any() or name in rows.column_names:
                others = _as_type_or_empty(Cells.of(rows, name).without(is_touched), wanted.values.type)
                rows = others.where(is_touched, wanted).put_into(rows, name)
        return rows


class Draft:
    """A change that is being written, sheet by sheet, into memory."""

    def __init__(self, space: Space, about: About, types: Mapping[str, Types]) -> None:
        self.types = types
        self.sheets: dict[str, int] = {}
        self.images = 0
        self._schema = _schema(types).with_metadata(write_footer("change", space, about=json.dumps(asdict(about))))
        self._sink = pa.BufferOutputStream()
        options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
        self._writer = pq.ParquetWriter(self._sink, self._schema, **options)

    def add(self, sheet: str, rows: pa.Table, edits: Mapping[str, Edit]) -> int:
        """Keeps the rows that some edit touches, and gives their number."""
        is_touched = np.logical_or.reduce([edit.is_touched for edit in edits.values()])
        if not is_touched.any():
            return 0
        columns = [*(rows[key] for key in KEYS), *(edits[name].as_struct() for name in self.types)]
        entries = pa.table(columns, schema=self._schema)
        if not is_touched.all():
            entries = entries.filter(is_touched)
        self._writer.write_table(entries, row_group_size=len(entries))
        self.sheets[sheet] = len(self.sheets)
        return len(entries)

    def serialised(self) -> memoryview:
        self._writer.add_key_value_metadata({"sheets": json.dumps(self.sheets), "images": str(self.images)})
        self._writer.close()
        return memoryview(self._sink.getvalue())


def matching(rows: pa.Table, entries: pa.Table) -> Indices:
    """For each row, the position of the entry with its uri and its bytes, or -1."""
    if not len(entries):
        return np.full(len(rows), -1)
    if all(rows[key].equals(entries[key]) for key in KEYS):
        return np.arange(len(rows))
    if len(entries["uri"].unique()) < len(entries):  # as among departed rows
        found = pc.index_in(identities(rows), identities(entries))
    else:
        found = pc.index_in(rows["uri"], entries["uri"].combine_chunks())
        found = pc.if_else(pc.equal(entries["content_hash"].take(found), rows["content_hash"]), found, None)
    return np.asarray(found.fill_null(-1), np.int64)


def identities(rows: pa.Table) -> pa.Array:
    """One text for each row's uri and bytes together."""
    return pc.binary_join_element_wise(rows["content_hash"], rows["uri"], " ").combine_chunks()


def _as_type_or_empty(cells: Cells, kind: pa.DataType) -> Cells:
    """A file may already have the type that a later change gave the column. That change holds all of these cells."""
    try:
        return cells.as_type(kind)
    except pa.ArrowException:
        return Cells.empty(len(cells.origins), kind)


def _struct_type(types: Types) -> pa.StructType:
    origins = {"origin_before": pa.int8(), "origin_after": pa.int8()}
    return pa.struct({"before": types.before, "after": types.after} | origins)


def _schema(types: Mapping[str, Types]) -> pa.Schema:
    return pa.schema(dict.fromkeys(KEYS, pa.string()) | {name: _struct_type(each) for name, each in types.items()})
