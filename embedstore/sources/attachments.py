"""Reads a user's table of extra columns, and finds the row that names each image."""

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

CHUNK_ROWS = 1 << 14  # the rows of a text table that are held as Python strings at once
# A table with these columns was written by `duplicates`, and lists only images that have copies.
DUPLICATES_COLUMNS = {"uri", "crosses_sources", "keep"}
# A table with these columns was written by embedstore, so the store already has its STORED_COLUMNS.
EXPORT_COLUMNS = {"uri", "content_hash"}
STORED_COLUMNS = ("uri", "source", "path", "label", "content_hash")


class Attachment:
    """A table whose rows name images, and whose other columns are to be added to a store."""

    def __init__(self, file: str, key: Column, without: Sequence[str] = ()) -> None:
        """Reads `file`. `key` is the column that names the images. `without` are lower-case headings to leave out."""
        self.file = file
        self.name = without_credentials(file).rpartition("/")[2]
        self.has_semicolons = False
        self.is_text = not is_parquet(file)  # so that its columns still have to be typed
        try:
            headings, columns = self._read_text(key) if self.is_text else self._read_parquet(key)
        except NoHeader as error:
            raise NoHeader(f"{error} Name another column with --path-column.") from None

        lower_headings = [heading.lower() for heading in headings]
        if repeated := {heading for heading in lower_headings if heading and lower_headings.count(heading) > 1}:
            raise EmbedstoreError(f"{file} has two columns called {a_few(repeated)}. Rename one.")
        self._lists_duplicates = DUPLICATES_COLUMNS.issubset(lower_headings)
        if self._lists_duplicates:
            without = [heading for heading in lower_headings if heading != "keep"]
        elif EXPORT_COLUMNS.issubset(lower_headings):
            without = [*without, *STORED_COLUMNS]

        key_column = columns[0]
        if key_column.null_count:
            log.warning("%d rows of %s name no image, and are left out.", key_column.null_count, file)
        self.columns = _value_columns(headings, columns, without)
        if self._lists_duplicates:
            # One more row stands for every image that the table does not list, and says to keep it.
            for heading, column in self.columns.items():
                self.columns[heading] = pa.chunked_array([*column.cast(pa.bool_()).chunks, [True]])
        self.names = NameMatcher(_image_names(key_column), file, lower_headings[0])

    def refuse_conflicts(self) -> None:
        """Raises an error if two rows name the same image and give it different values."""
        first_rows = self.names.first_rows
        repeats = np.flatnonzero(first_rows != np.arange(len(first_rows)))
        if not len(repeats):
            return
        for heading, column in self.columns.items():
            later_values = column.take(repeats).to_pylist()
            first_values = column.take(first_rows[repeats]).to_pylist()
            for row, later_value, first_value in zip(repeats, later_values, first_values, strict=True):
                if later_value != first_value:
                    name = self.names.names[row]
                    raise EmbedstoreError(f"{self.file} gives {name} two values of {heading!r}. Keep one.")

    def match(self, store: Store, *, is_manifest: bool = False) -> list[Indices]:
        """Returns, for each image of each part, the row that names it, or ABSENT."""
        rows_by_part = [self._match_part(store, part, is_manifest) for part in store.parts]
        if self._lists_duplicates:
            extra_row = len(self.names.names)
            return [np.where(rows == ABSENT, extra_row, rows) for rows in rows_by_part]
        return rows_by_part

    def names_in(self, store: Store) -> dict[str, str]:
        """Returns the name that each of the table's columns has in the store, by its heading."""
        lower_headings = {heading.lower() for heading in self.columns}
        names = {}
        for heading in self.columns:
            name = stored_name(heading, store.user_columns)
            is_renamed = name.lower() != heading.lower()
            if is_renamed and name.lower() in lower_headings:  # another column of the table has that name
                name = stored_name(f"{name}_2", store.user_columns)
            names[heading] = name
        return names

    def _match_part(self, store: Store, part: str, is_manifest: bool) -> Indices:
        images = store.read(part, ["uri", "path", "source"])
        if is_manifest:
            # A manifest's paths say nothing of another source's images, so those can match only by uri.
            is_from_manifest = pc.equal(images["source"], self.file)
            images = with_columns(images, path=pc.if_else(is_from_manifest, images["path"], images["uri"]))
        if not len(self.names.names):
            return np.full(len(images), ABSENT)
        return self.names.match(images)

    def _read_text(self, key: Column) -> tuple[list[str], list[pa.ChunkedArray]]:
        """Returns the headings and columns of a text table, with the key first. Empty cells are null."""
        headings, rows, self.has_semicolons = read_all(self.file, [key])
        chunks = []  # each is a list with one array for each column
        for chunk_rows in in_chunks(rows, CHUNK_ROWS):
            chunks.append([pa.array(cells) for cells in zip(*chunk_rows, strict=True)])
        columns = []
        for position in range(len(headings)):
            column = pa.chunked_array([chunk[position] for chunk in chunks], pa.string())
            columns.append(pc.if_else(pc.equal(column, ""), None, column))
        if is_json_lines(self.file):
            columns[1:] = [_parse_lists(column) for column in columns[1:]]
        return headings, columns

    def _read_parquet(self, key: Column) -> tuple[list[str], list[pa.ChunkedArray]]:
        """Returns the headings and columns of a Parquet table, with the key first. Binary columns are left out."""
        (key_heading,) = read_table(self.file, [key])[0]
        table = read_parquet(self.file)
        key_first = sorted(table.column_names, key=lambda name: name.strip().lower() != key_heading)
        binary_names = [name for name in key_first if holds_bytes(table[name].type)]
        if binary_names:
            log.warning("The binary columns of %s are left out: %s.", self.file, a_few(binary_names))
        key_name = key_first[0]
        value_names = [name for name in key_first[1:] if name not in binary_names]
        key_column = table[key_name].cast(pa.string())
        value_columns = [_storable(table[name]) for name in value_names]
        return [key_name.strip(), *value_names], [key_column, *value_columns]


def _value_columns(
    headings: Sequence[str], columns: Sequence[pa.ChunkedArray], without: Sequence[str]
) -> dict[str, pa.ChunkedArray]:
    """Returns the columns after the key by their headings, without the rows that name no image."""
    key_column = columns[0]
    names_an_image = key_column.is_valid()
    by_heading = {}
    for number, (heading, column) in enumerate(zip(headings[1:], columns[1:], strict=True), start=2):
        is_blank = not heading and column.null_count == len(column)
        if is_blank or heading.lower() in without:
            continue
        by_heading[heading or f"column_{number}"] = column.filter(names_an_image) if key_column.null_count else column
    return by_heading


def _image_names(key_column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns the key's cells that are not empty, in the form in which names are compared."""
    chunks = [pa.array(map(spelled, chunk.to_pylist()), pa.string()) for chunk in key_column.drop_null().chunks]
    return pa.chunked_array(chunks or [[]], pa.string())


def _storable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Converts a Parquet column to one of the types that a store holds."""
    is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
    value_type = column.type.value_type if is_list else column.type
    if value_type in (pa.string(), pa.int64(), pa.float64(), pa.float32()):
        return column.cast(pa.list_(value_type)) if is_list else column
    values = column.cast(in_microseconds(column.type), safe=False).to_pylist()
    return pa.chunked_array([column_of(values)])


def _parse_lists(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    """Converts a column of JSON Lines to lists if each of its cells is one, and otherwise returns it as it is."""
    if pc.all(pc.starts_with(texts, "[")).as_py():
        with suppress(ValueError):
            lists = [json.loads(text) if text else None for text in texts.to_pylist()]
            return pa.chunked_array([column_of(lists)])
    return texts
