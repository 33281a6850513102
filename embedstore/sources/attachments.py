"""A user's table of other columns: reading it, and finding the row that names each image."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.metadata import stored_name
from embedstore.formats.store.reader import Store
from embedstore.formats.store.value_types import column_of, in_microseconds
from embedstore.sources.datasets import holds_bytes
from embedstore.sources.names import NameMatcher, spelled
from embedstore.storage.credentials import without_credentials
from embedstore.tables.parquet import read_parquet
from embedstore.tables.reading import Column, NoHeader, in_chunks, is_json_lines, is_parquet, read_all, read_table
from embedstore.vectors import Indices, with_columns

log = logging.getLogger(__name__)


class Attachment:
    def __init__(self, file: str, key: Column, without: Sequence[str] = ()) -> None:
        """`key` is the column that names the images. `without` are headings to leave out, in lower case."""
        self.file = file
        self.name = without_credentials(file).rpartition("/")[2]
        self.has_semicolons = False
        self.is_text = not is_parquet(file)  # so that its columns still have to be typed
        try:
            headings, columns = self._read_text(key) if self.is_text else self._read_parquet(key)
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
        if self._of_copies:  # any other image is kept, by one more row
            self.columns = {
                key: pa.chunked_array([*each.cast(pa.bool_()).chunks, [True]]) for key, each in self.columns.items()
            }
        names = [pa.array(map(spelled, each.to_pylist()), pa.string()) for each in columns[0].drop_null().chunks]
        self.names = NameMatcher(pa.chunked_array(names or [[]], pa.string()), file, lower[0])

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

    def names_in(self, store: Store) -> dict[str, str]:
        names = {heading: stored_name(heading, store.users_columns) for heading in self.columns}
        lower = {heading.lower() for heading in names}
        return {
            heading: stored_name(f"{name}_2", store.users_columns) if heading.lower() != name.lower() in lower else name
            for heading, name in names.items()
        }

    def _read_text(self, key: Column) -> tuple[list[str], list[pa.ChunkedArray]]:
        headings, rows, self.has_semicolons = read_all(self.file, [key])
        chunks = [[pa.array(cells) for cells in zip(*chunk, strict=True)] for chunk in in_chunks(rows, 1 << 14)]
        columns = (pa.chunked_array([chunk[n] for chunk in chunks], pa.string()) for n in range(len(headings)))
        texts = [pc.if_else(pc.equal(column, ""), None, column) for column in columns]
        return headings, [texts[0], *map(_with_lists, texts[1:])] if is_json_lines(self.file) else texts

    def _read_parquet(self, key: Column) -> tuple[list[str], list[pa.ChunkedArray]]:
        (heading,), table = read_table(self.file, [key])[0], read_parquet(self.file)
        names = sorted(table.column_names, key=lambda name: name.strip().lower() != heading)
        if binary := [name for name in names if holds_bytes(table[name].type)]:
            log.warning("The binary columns of %s are left out: %s.", self.file, a_few(binary))
        kept = [name for name in names[1:] if name not in binary]
        return [names[0].strip(), *kept], [table[names[0]].cast(pa.string()), *(_storable(table[x]) for x in kept)]


def _storable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A Parquet column in one of the types that a store holds."""
    is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
    kind = column.type.value_type if is_list else column.type
    if kind in (pa.string(), pa.int64(), pa.float64(), pa.float32()):
        return column.cast(pa.list_(kind)) if is_list else column
    return pa.chunked_array([column_of(column.cast(in_microseconds(column.type), safe=False).to_pylist())])


def _with_lists(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """A column of JSON Lines as lists, if each of its cells is one."""
    if pc.all(pc.starts_with(texts, "[")).as_py():
        with suppress(ValueError):
            return pa.chunked_array([column_of([text and json.loads(text) for text in texts.to_pylist()])])
    return texts
