"""Reads a user's table of extra columns, and finds the row that names each image."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.store.fragments import FILE_URI
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.metadata import RECORDED, stored_name
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.rows import PART_COLUMNS, strip_column_credentials
from embedstore.formats.store.value_types import column_of, converted, in_microseconds
from embedstore.sources.cells import infer_type, warn_of_unread_values
from embedstore.sources.datasets import holds_bytes
from embedstore.sources.feeds import PRODUCT_HEADING, SharedImages, one_image_a_row, with_continuations
from embedstore.sources.names import NameMatcher, spelled
from embedstore.storage.credentials import CREDENTIALS_PATTERN, ambiguous_uris, told_apart, without_credentials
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
# A table with these columns holds whole rows of a store, so only the user's columns in it can be new.
WHOLE_ROW_COLUMNS = {"uri", "content_hash", "version", "encoder"}
BUILT_IN_COLUMNS = (*PART_COLUMNS, *RECORDED.names, FILE_URI)  # those of such a table that are not the user's


class Attachment:
    """A table whose rows name images, and whose other columns are to be added to a store."""

    def __init__(self, file: str, key: Column, without: Sequence[str] = ()) -> None:
        """Reads `file`. `key` is the column that names the images. `without` are lower-case headings to leave out."""
        self.file = file
        self.name = without_credentials(file).rpartition("/")[2]
        self.file_rows: dict[str, Indices] = {}  # by part, after `match`: the row that names each fragment's file
        self.has_semicolons = False
        self.is_text = not is_parquet(file)  # so that its columns still have to be typed
        try:
            if self.is_text:
                headings, columns, self.has_semicolons = read_text_columns(file, key)
            else:
                headings, columns = self._read_parquet(key)
        except NoHeader as error:
            raise NoHeader(f"{error} Name another column with --path-column.") from None

        lower_headings = [heading.lower() for heading in headings]
        refuse_repeated_headings(file, headings)
        self._lists_duplicates = DUPLICATES_COLUMNS.issubset(lower_headings)
        if self._lists_duplicates:
            without = [heading for heading in lower_headings if heading != "keep"]
        elif WHOLE_ROW_COLUMNS.issubset(lower_headings):
            without = [*without, *BUILT_IN_COLUMNS]
        elif EXPORT_COLUMNS.issubset(lower_headings):
            without = [*without, *STORED_COLUMNS]

        image_names, table_rows = one_image_a_row(columns[0], file)
        self._warn_of_rows_without_image(columns[0], table_rows)
        self.columns = with_continuations(value_columns(headings, columns, without), lower_headings[0])
        if not np.array_equal(table_rows, np.arange(len(columns[0]))):
            self.columns = {heading: column.take(table_rows) for heading, column in self.columns.items()}
        if self._lists_duplicates:
            # One more row stands for every image that the table does not list, and says to keep it.
            for heading, column in self.columns.items():
                self.columns[heading] = pa.chunked_array([*column.cast(pa.bool_()).chunks, [True]])
        self.names = NameMatcher(_image_names(image_names), file, lower_headings[0])

    def refuse_conflicts(self) -> None:
        """Raises an error if two rows give an image different values, unless they are about different products."""
        for row, headings in SharedImages(self.names.first_rows, self.columns).conflicts.items():
            if not any(map(PRODUCT_HEADING.search, headings)):
                fix = "Keep one, or tell the rows apart in a column such as sku or id."
                raise EmbedstoreError(f"{self.file} gives {self.names.names[row]} two values of {headings[0]!r}. {fix}")

    def take_out_labels(self, lower_heading: str) -> None:
        """Removes a manifest's label column, which is applied as images are listed, and warns of labels that lose."""
        labels = {name: self.columns.pop(name) for name in list(self.columns) if name.lower() == lower_heading}
        if rows := list(SharedImages(self.names.first_rows, labels).conflicts):
            message = "%s gives %d images several labels, such as %s. An image has one label, so its first row counts."
            log.warning(message, self.file, len(rows), a_few(self.names.names.take(rows[:3]).to_pylist()))

    def warn_of_bare_rows(self) -> None:
        """Warns of rows that may be meant to continue the product above them, since they name none."""
        product_columns = [column for heading, column in self.columns.items() if PRODUCT_HEADING.search(heading)]
        is_bare = np.ones(len(self.names.names), bool)
        for column in product_columns or self.columns.values():
            is_bare &= np.asarray(column.is_null())[: len(is_bare)]
        if is_bare.any() and not is_bare[0]:
            message = (
                "%d rows of %s name an image but no product or value, such as %s. Their cells stay empty. "
                "If they continue the row above, fill its values down."
            )
            log.warning(message, is_bare.sum(), self.file, a_few(self.names.names.filter(is_bare)[:3].to_pylist()))

    def merge_shared_images(self) -> None:
        """Gathers what several rows say of one image. A column in which they differ becomes a column of lists."""
        shared = SharedImages(self.names.first_rows, self.columns)
        if not shared.repeats:
            return
        list_headings = [heading for heading in self.columns if shared.needs_lists(heading)]
        for heading, column in self.columns.items():
            if heading in list_headings:
                self.columns[heading] = pa.chunked_array([shared.as_lists(heading, self._list_items(heading))])
            else:
                self.columns[heading] = shared.merged(heading, column)
        outcome = "They are merged, and no value is lost."
        if list_headings:
            outcome = f"To keep every value, these columns hold lists: {a_few(list_headings, 10)}."
        log.warning("%d rows of %s name the same image as an earlier row. %s", shared.repeats, self.file, outcome)

    def _list_items(self, heading: str) -> pa.Array:
        """Returns a column's values in the type that they have as the items of lists."""
        values = strip_column_credentials(self.columns[heading].combine_chunks())
        if pa.types.is_nested(values.type):  # a store has no lists of lists
            return converted(values, pa.string())
        if not self.is_text:
            return values
        items = infer_type(values, has_semicolons=self.has_semicolons)
        if items.type == pa.string():
            warn_of_unread_values(items, heading)
        return items

    def _warn_of_rows_without_image(self, key_column: pa.ChunkedArray, rows_with_image: Indices) -> None:
        count = len(key_column) - np.count_nonzero(np.bincount(rows_with_image))
        if count:
            log.warning("%d rows of %s name no image, and are left out.", count, self.file)

    def match(self, store: Snapshot, *, is_manifest: bool = False) -> list[Indices]:
        """Returns, for each image of each part, the row that names it, or ABSENT."""
        rows_by_part = [self._match_part(store, part, is_manifest) for part in store.parts]
        if self._lists_duplicates:
            extra_row = len(self.names.names)
            return [np.where(rows == ABSENT, extra_row, rows) for rows in rows_by_part]
        return rows_by_part

    def names_in(self, store: Snapshot) -> dict[str, str]:
        """Returns the name that each of the table's columns has in the store, by its heading."""
        return stored_names(list(self.columns), store.user_columns, store.fragment_columns)

    def _match_part(self, store: Snapshot, part: str, is_manifest: bool) -> Indices:
        images = store.read(part, ["uri", "path", "source"])
        if is_manifest:
            # A manifest's paths say nothing of another source's images, so those can match only by uri.
            is_from_manifest = pc.equal(images["source"], self.file)
            images = with_columns(images, path=pc.if_else(is_from_manifest, images["path"], images["uri"]))
        if not len(self.names.names):
            return np.full(len(images), ABSENT)
        rows, file_rows = self.names.match_with_files(images)
        if (file_rows != ABSENT).any():
            self.file_rows[part] = file_rows
        return rows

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
        key_column = pa.chunked_array([converted(table[key_name].combine_chunks(), pa.string())])
        values = [storable(table[name]) for name in value_names]
        return [key_name.strip(), *value_names], [key_column, *values]


def refuse_repeated_headings(file: str, headings: Sequence[str]) -> None:
    """Raises an error if two headings are the same but for letter case, which SQL ignores."""
    lower_headings = [heading.lower() for heading in headings]
    if repeated := {heading for heading in lower_headings if heading and lower_headings.count(heading) > 1}:
        raise EmbedstoreError(f"{file} has two columns called {a_few(repeated)}. Rename one.")


def stored_names(headings: Sequence[str], taken: Sequence[str], derived: Sequence[str] = ()) -> dict[str, str]:
    """Returns the name of each of a table's columns in a store whose user's columns are `taken`."""
    lower_headings = {heading.lower() for heading in headings}
    names = {}
    for heading in headings:
        name = stored_name(heading, taken, derived)
        is_renamed = name.lower() != heading.lower()
        if is_renamed and name.lower() in lower_headings:  # another column of the table has that name
            name = stored_name(f"{name}_2", taken)
        names[heading] = name
    return names


def warn_of_renamed_columns(names: dict[str, str]) -> None:
    """Logs the columns to which `stored_names` has given another name."""
    if renamed := [f"{old} is {new}" for old, new in names.items() if old.lower() != new.lower()]:
        log.warning("Columns that are named like embedstore's own are renamed: %s.", ", ".join(renamed))


def read_text_columns(file: str, key: Column) -> tuple[list[str], list[pa.ChunkedArray], bool]:
    """Returns the headings and columns of a text table, with the key first, and whether it has semicolons.

    Empty cells are null.
    """
    headings, rows, has_semicolons = read_all(file, [key])
    chunks = []  # each is a list with one array for each column
    for chunk_rows in in_chunks(rows, CHUNK_ROWS):
        chunks.append([pa.array(cells) for cells in zip(*chunk_rows, strict=True)])
    columns = []
    for position in range(len(headings)):
        column = pa.chunked_array([chunk[position] for chunk in chunks], pa.string())
        columns.append(pc.if_else(pc.equal(column, ""), None, column))
    if is_json_lines(file):
        columns[1:] = [_parse_lists(column) for column in columns[1:]]
    return headings, columns, has_semicolons


def value_columns(
    headings: Sequence[str], columns: Sequence[pa.ChunkedArray], without: Sequence[str]
) -> dict[str, pa.ChunkedArray]:
    """Returns the columns after the key by their headings."""
    by_heading = {}
    for number, (heading, column) in enumerate(zip(headings[1:], columns[1:], strict=True), start=2):
        is_blank = not heading and column.null_count == len(column)
        if is_blank or heading.lower() in without:
            continue
        by_heading[heading or f"column_{number}"] = column
    return by_heading


def _image_names(key_column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns the key's cells in the form in which names are compared."""
    secret_links = key_column.filter(pc.match_substring_regex(key_column, CREDENTIALS_PATTERN))
    if ambiguous := ambiguous_uris(secret_links.to_pylist()):
        cells = [cell and told_apart(cell, ambiguous) for cell in key_column.to_pylist()]
        key_column = pa.chunked_array([cells], pa.string())
    chunks = [pa.array(map(spelled, chunk.to_pylist()), pa.string()) for chunk in key_column.chunks]
    return pa.chunked_array(chunks or [[]], pa.string())


def storable(column: pa.ChunkedArray) -> pa.ChunkedArray:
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
