"""Reads the layouts of product feeds: several images in a cell, continuation rows, and products that share a photo."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.sources.items import IMAGE_SUFFIXES, named_as_image
from embedstore.tables.reading import nfc
from embedstore.vectors import Indices

SEPARATOR = re.compile(r"\s*[,;|\n][\s,;|]*|\s+")
LINK = re.compile(r"[a-z][a-z0-9]*://")
# Only a cell that has this can name several images. It is quick to test, in Python and in Arrow.
MAYBE_SEVERAL = re.compile(rf"(?i)^\[|\.({'|'.join(sorted(IMAGE_SUFFIXES))})[\s,;|]|[\s,;|][a-z0-9]+://")

HANDLE = ("handle", "url handle")  # Shopify's column that says which product a row belongs to
SHOPIFY_IMAGE = ("image src", "product image url")
IMAGE_HEADING = re.compile(r"(?i)(variant |product )?image\b.*")
VARIANT_HEADING = re.compile(r"(?i)variant .*|option\d value|sku|barcode|(compare.at )?price|cost per item")
# A heading with one of these words tells products apart.
PRODUCT_HEADING = re.compile(
    r"(?i)(?<![a-z])(sku|handle|ean|gtin|upc|isbn|asin|mpn|id|(product|item|article|variant|listing)(id|no)?)(?![a-z])"
)


def images_in(cell: str, table_file: str) -> list[str]:
    """Returns the images that a cell names: a JSON list, or names with commas, semicolons, bars or spaces between.

    A cell is cut only after an image's suffix or before a link, so `a, b.jpg` and `w_90,h_90/a.jpg` stay whole.
    """
    if not MAYBE_SEVERAL.search(cell):
        return [cell] if cell else []
    if os.path.isfile(os.path.join(os.path.dirname(table_file), cell)):
        return [cell]
    with suppress(ValueError):
        names = json.loads(cell)
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return [name for name in names if name]

    text = cell.strip(",;| \n")
    names = []
    start = 0
    for separator in SEPARATOR.finditer(text):
        name = text[start : separator.start()]
        if _ends_a_name(name, separator[0], text[separator.end() :]):
            names.append(name)
            start = separator.end()
    last_name = text[start:]
    if named_as_image(last_name) or LINK.match(last_name):
        return [*names, last_name]
    return [cell]


def _ends_a_name(name: str, separator: str, rest: str) -> bool:
    """Returns whether a separator stands between two names, and not inside one."""
    if LINK.match(rest):
        return True
    has_query = bool(LINK.match(name)) and "?" in name
    if has_query or not named_as_image(name):
        return False
    if separator.strip(" "):
        return True
    next_word = SEPARATOR.split(rest, maxsplit=1)[0]
    return named_as_image(next_word)  # which it is not in `a.jpg - Copy.png`


def one_image_a_row(cells: pa.ChunkedArray, table_file: str) -> tuple[pa.ChunkedArray, Indices]:
    """Returns each image that a column names, and the row that names it."""
    if not pc.any(pc.match_substring_regex(cells, MAYBE_SEVERAL.pattern)).as_py():
        is_named = pc.not_equal(cells, "").fill_null(False)
        return cells.filter(is_named), np.flatnonzero(is_named)
    lists = pa.array([images_in(cell or "", table_file) for cell in cells.to_pylist()], pa.list_(pa.string()))
    return pa.chunked_array([lists.flatten()]), np.asarray(pc.list_parent_indices(lists))


def with_continuations(columns: Mapping[str, pa.ChunkedArray], key_heading: str) -> dict[str, pa.ChunkedArray]:
    """Fills the rows of a Shopify export with what their product's other rows say. Other tables are unchanged.

    What describes one image is never copied. A variant's values go only to rows that are no variant themselves, and
    only if all of the product's variants agree.
    """
    by_lower_heading = {heading.lower(): column for heading, column in columns.items()}
    handles = next((by_lower_heading[name] for name in HANDLE if name in by_lower_heading), None)
    if handles is None or not is_shopify([key_heading, *by_lower_heading]):
        return dict(columns)

    rows_by_product = defaultdict(list)
    for row, handle in enumerate(handles.to_pylist()):
        if handle is not None:
            rows_by_product[nfc(str(handle)).casefold()].append(row)
    is_variant = np.zeros(len(handles), bool)
    for heading, column in columns.items():
        if VARIANT_HEADING.fullmatch(heading):
            is_variant |= np.asarray(column.is_valid())

    filled = dict(columns)
    for heading, column in columns.items():
        if IMAGE_HEADING.fullmatch(heading) or column.null_count in (0, len(column)):
            continue
        # The rows that speak for themselves in this column, even with an empty cell.
        has_say = is_variant if VARIANT_HEADING.fullmatch(heading) else np.asarray(column.is_valid())
        filled[heading] = _filled(column, list(rows_by_product.values()), has_say.tolist())
    return filled


def is_shopify(lower_headings: Sequence[str]) -> bool:
    """Returns whether a table that has a handle is in Shopify's layout."""
    return any(heading in (*SHOPIFY_IMAGE, "variant sku", "variant price") for heading in lower_headings)


def _filled(column: pa.ChunkedArray, products: Sequence[list[int]], has_say: Sequence[bool]) -> pa.ChunkedArray:
    """Gives each row without a say the value on which its product's other rows agree."""
    values = column.to_pylist()
    source_rows = np.arange(len(column))
    for rows in products:
        givers = [row for row in rows if has_say[row]]
        if givers and all(values[row] == values[givers[0]] for row in givers):
            source_rows[[row for row in rows if not has_say[row]]] = givers[0]
    return column.take(source_rows)


class SharedImages:
    """The images that several rows of a table name, and what those rows say."""

    def __init__(self, first_rows: Indices, columns: Mapping[str, pa.ChunkedArray]) -> None:
        """`first_rows` gives, for each row, the first row that names the same image."""
        repeats = np.flatnonzero(first_rows != np.arange(len(first_rows)))
        self.repeats = len(repeats)
        self._rows: dict[int, list[int]] = {}  # by an image's first row: all of its rows
        for row, first_row in zip(repeats.tolist(), first_rows[repeats].tolist(), strict=True):
            self._rows.setdefault(first_row, [first_row]).append(row)

        shared_rows = np.union1d(repeats, first_rows[repeats])
        self._values: dict[str, dict[int, Any]] = {}  # by heading and row, in a form that can be compared
        for heading, column in columns.items():
            values = [None if value is None else repr(value) for value in column.take(shared_rows).to_pylist()]
            self._values[heading] = dict(zip(shared_rows.tolist(), values, strict=True))

        # By an image's first row: the headings under which its rows have different values.
        self.conflicts: dict[int, list[str]] = {}
        for first_row, rows in self._rows.items():
            if headings := [heading for heading in columns if len(self._distinct(heading, rows) - {None}) > 1]:
                self.conflicts[first_row] = headings
                self._rows[first_row] = self._without_copies(rows)

    def needs_lists(self, heading: str) -> bool:
        """Returns whether a single value for each image would lose, or misplace, something in this column."""
        return any(len(self._distinct(heading, self._rows[first_row])) > 1 for first_row in self.conflicts)

    def merged(self, heading: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
        """Returns the column with each image's value in its first row, whichever of its rows had the value."""
        source_rows = np.arange(len(column))
        for first_row, rows in self._rows.items():
            source_rows[first_row] = next((row for row in rows if self._values[heading][row] is not None), first_row)
        return column.take(source_rows)

    def as_lists(self, heading: str, values: pa.Array) -> pa.Array:
        """Returns a list for each row. An image's lists have an item for each of its products, in the same order."""
        merged_rows = self.merged(heading, pa.chunked_array([np.arange(len(values))])).to_pylist()
        item_rows = [self._rows[row] if row in self.conflicts else [merged_rows[row]] for row in range(len(values))]
        offsets = np.cumsum([0, *map(len, item_rows)])
        items = values.take(np.concatenate(item_rows))
        has_value = np.logical_or.reduceat(np.asarray(items.is_valid()), offsets[:-1])
        return pa.ListArray.from_arrays(offsets, items, mask=pa.array(~has_value))

    def _distinct(self, heading: str, rows: Sequence[int]) -> set[str | None]:
        return {self._values[heading][row] for row in rows}

    def _without_copies(self, rows: Sequence[int]) -> list[int]:
        """Leaves out the rows that repeat an earlier one in every column."""
        first_by_content: dict[tuple[str | None, ...], int] = {}
        for row in rows:
            content = tuple(values[row] for values in self._values.values())
            first_by_content.setdefault(content, row)
        return list(first_by_content.values())
