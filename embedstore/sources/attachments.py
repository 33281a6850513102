"""A user's table of other columns, joined to a store's images."""

import logging
from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError, a_few
from embedstore.files.parquet import read_parquet
from embedstore.files.tables import Column, NoHeader, in_chunks, is_parquet, read_all, read_table
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.history import History
from embedstore.formats.store.metadata import common_type, in_microseconds, own_name, plain
from embedstore.formats.store.reader import Store
from embedstore.formats.store.rows import public_column
from embedstore.formats.store.writer import Writer
from embedstore.sources.cells import typed
from embedstore.sources.datasets import holds_bytes
from embedstore.sources.names import Names, spelled
from embedstore.vectors import Indices, with_columns

log = logging.getLogger(__name__)


class Attachment:
    def __init__(self, file: str, key: Column, without: Sequence[str] = ()) -> None:
        """`key` is the column that names the images. `without` are headings to leave out, in lower case."""
        self.file, self._has_semicolons, self._is_text = file, False, not is_parquet(file)
        try:
            headings, columns = self._read_text(key) if self._is_text else self._read_parquet(key)
        except NoHeader as error:
            raise NoHeader(f"{error} Name another column with --path-column.") from None
        lower = [heading.lower() for heading in headings]
        if twice := {heading for heading in lower if heading and lower.count(heading) > 1}:
            raise EmbedstoreError(f"{file} has two columns called {a_few(twice)}. Rename one.")
        self._of_copies = {"uri", "crosses_sources", "keep"} <= {*lower}  # from `duplicates`, which lists only copies
        if self._of_copies:
            without = [heading for heading in lower if heading != "keep"]
        elif {"uri", "content_hash"} <= {*lower}:  # a table of ours, whose other columns the store has already
            without = [*without, "uri", "source", "path", "label", "content_hash"]
        named = columns[0].is_valid()
        if nameless := columns[0].null_count:
            log.warning("%d rows of %s name no image, and are left out.", nameless, file)
        self.columns = {
            heading or f"column_{n + 1}": column.filter(named) if nameless else column
            for n, (heading, column) in enumerate(zip(headings, columns, strict=True))
            if n and lower[n] not in without and (heading or column.null_count < len(column))
        }
        names = [pa.array(map(spelled, each.to_pylist()), pa.string()) for each in columns[0].drop_null().chunks]
        self.names = Names(pa.chunked_array(names or [[]], pa.string()), file, lower[0])

    def refuse_conflicts(self) -> None:
        again = np.flatnonzero(self.names.firsts != np.arange(len(self.names.firsts)))
        for heading, column in self.columns.items() if len(again) else ():
            later, first = (column.take(rows).to_pylist() for rows in (again, self.names.firsts[again]))
            for row in [row for row, a, b in zip(again, later, first, strict=True) if a != b][:1]:
                raise EmbedstoreError(f"{self.file} gives {self.names.names[row]} two values of {heading!r}. Keep one.")

    def match(self, store: Store, *, is_manifest: bool = False) -> list[Indices]:
        """For each image of each part, the row that names it, or ABSENT."""

        def named(part: str) -> Indices:
            rows = store.read(part, ["uri", "path", "source"])
            if is_manifest:  # whose paths say nothing of another source's images
                rows = with_columns(
                    rows, path=pc.if_else(pc.equal(rows["source"], self.file), rows["path"], rows["uri"])
                )
            return self.names.match(rows) if len(self.names.names) else np.full(len(rows), ABSENT)

        found = list(map(named, store.parts))
        return [np.where(rows == ABSENT, len(self.names.names), rows) for rows in found] if self._of_copies else found

    def join(self, writer: Writer, found: list[Indices], only_empty: Collection[str] = ()) -> list[str]:
        """Gives the names of its columns in the store. Of those in `only_empty`, no value is replaced."""
        store, columns = writer.store, {}
        for heading, name in self.names_in(store).items():
            if name.lower() != heading.lower():
                log.warning("embedstore has a column %r of its own, so yours is called %r.", heading, name)
            old = store.metadata.field(name).type if name in store.metadata.names else None
            others_stay = old and any(
                (np.asarray(store.read(part, [name])[0].is_valid()) & ((rows == ABSENT) | (name in only_empty))).any()
                for part, rows in zip(store.parts, found, strict=True)
            )
            column = self.columns.pop(heading)
            if self._of_copies:  # any other image is kept, by one more row
                column = pa.chunked_array([*column.cast(pa.bool_()).chunks, [True]])
            elif self._is_text and not (others_stay and old == pa.string()):
                column = typed(column, name, has_semicolons=self._has_semicolons)
            if others_stay and old != common_type([old, column.type]) == pa.string():
                log.warning("The column %r becomes text, because the values in %s are not %s.", name, self.file, old)
            columns[name] = public_column(column.combine_chunks())
        for part, rows in enumerate(found):
            if (rows != ABSENT).any():
                writer.change_columns(part, partial(_updated, columns, rows, only_empty))
        return list(columns)

    def join_as_manifest(self, writer: Writer, history: History) -> None:
        """It brings back no column that was dropped, and only fills the gaps of one that was attached."""
        names = self.names_in(store := writer.store)
        self.columns = {key: each for key, each in self.columns.items() if not history.was("dropped", names[key])}
        if attached := [name for name in names.values() if history.was("attached", name)]:
            message = "You have attached %s, so %s only fills the gaps. To replace the values, `attach` it."
            log.warning(message, a_few(attached), self.file)
        if self.columns:
            self.join(writer, self.match(store, is_manifest=True), attached)

    def names_in(self, store: Store) -> dict[str, str]:
        names = {heading: own_name(heading, store.users_columns) for heading in self.columns}
        lower = {heading.lower() for heading in names}
        return {
            heading: own_name(f"{name}_2", store.users_columns) if heading.lower() != name.lower() in lower else name
            for heading, name in names.items()
        }

    def _read_text(self, key: Column) -> tuple[list[str], list[pa.ChunkedArray]]:
        headings, rows, self._has_semicolons = read_all(self.file, [key])
        chunks = [[pa.array(cells) for cells in zip(*chunk, strict=True)] for chunk in in_chunks(rows, 1 << 14)]
        columns = (pa.chunked_array([chunk[n] for chunk in chunks], pa.string()) for n in range(len(headings)))
        return headings, [pc.if_else(pc.equal(column, ""), None, column) for column in columns]

    def _read_parquet(self, key: Column) -> tuple[list[str], list[pa.ChunkedArray]]:
        (heading,), table = read_table(self.file, [key])[0], read_parquet(self.file)
        names = sorted(table.column_names, key=lambda name: name.strip().lower() != heading)
        if binary := [name for name in names if holds_bytes(table[name].type)]:
            log.warning("The binary columns of %s are left out: %s.", self.file, a_few(binary))
        kept, usual = [name for name in names[1:] if name not in binary], (pa.string(), pa.int64(), pa.float64())
        others = [table[name].cast(in_microseconds(table[name].type), safe=False) for name in kept]
        others = [each if each.type in usual else pa.chunked_array([plain(each.to_pylist())]) for each in others]
        return [names[0].strip(), *kept], [table[names[0]].cast(pa.string()), *others]


def _updated(columns: dict[str, pa.Array], rows: Indices, only_empty: Collection[str], old: pa.Table) -> pa.Table:
    for name, column in columns.items():
        new = column.take(pa.array(rows, mask=rows == ABSENT))
        if (
            name in old.column_names
            and (kept := pc.and_(old[name].is_valid(), (rows == ABSENT) | (name in only_empty))).to_numpy().any()
        ):
            kind = common_type([old[name].type, new.type])
            new = pc.if_else(kept, old[name].cast(kind, safe=False), new.cast(kind, safe=False))
        old = with_columns(old, **{name: new})
    return old
