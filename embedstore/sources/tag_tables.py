"""Reads true tags from a table, in any of its layouts: lists of tags, vectors, a column or a row for each class."""

import ast
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

from embedstore.errors import a_few
from embedstore.formats.matching import ClassMatcher
from embedstore.sources.choices import ZERO, choices_in, read_choices_with_flags
from embedstore.sources.columns import ColumnNames
from embedstore.sources.flags import are_vectors, flag_meanings, is_flag, vector_in, vector_order
from embedstore.sources.items import suffix
from embedstore.tables.parquet import open_parquet
from embedstore.tables.reading import NoHeader, is_parquet, read_all, read_rows

log = logging.getLogger(__name__)

PLURAL_HEADINGS = ("labels", "tags")  # a cell under one of these is a list
TAG_SEPARATORS = "|;,"  # the first of these that a cell has is the one that splits it
MAX_WORDS_IN_TAG = 6  # between spaces, a class's name is looked for in so many neighbouring words

Row = tuple[str, str, str]  # an image's name, its tags, and the flag that says whether it shows them


@dataclass(frozen=True, slots=True)
class TagRow:
    """What one row of a table says about an image."""

    name: str
    shown: Sequence[str]
    absent: Sequence[str] | None = None  # None stands for every other class. Otherwise, the others are unknown.


class TagTable:
    """A table of true tags, or a Label Studio export. The layout is told from the whole table, not cell by cell."""

    def __init__(self, file: str, class_of: ClassMatcher, columns: ColumnNames) -> None:
        self._file = file
        self._class_of = class_of
        self._columns = columns

    def read(self) -> tuple[str, Iterable[TagRow]]:
        """Returns the heading of the images' names, and the rows."""
        columns = self._columns
        tag_headings = columns.labels if columns.label else (*PLURAL_HEADINGS, *columns.labels, "tag")
        try:
            headings, cells = read_choices_with_flags(self._file, columns, tag_headings)
        except NoHeader:
            if not columns.label and (by_columns := self._read_class_columns()):
                return by_columns
            raise
        name_heading, tag_heading, flag_heading = headings
        rows = list(cells)

        if flag_heading:
            flags = self._row_flags(rows, flag_heading)
            if flag_heading != "confidence" or False in flags.values():
                return name_heading, self._flagged_rows(rows, flags)
            if tag_heading == "labelname":
                log.warning("%s verifies no class as absent, so every class without a row is taken to be.", self._file)
        if self._are_answers(rows):
            answers = [(name, [cell]) for name, cell, _ in rows if cell]
            return name_heading, self._rows_of_flags(answers, list(self._class_of.classes))
        if are_vectors([cell for _, cell, _ in rows if cell], self._class_of.classes, self._file):
            return name_heading, self._vector_rows(rows)
        return name_heading, self._listed_rows(rows, is_plural=tag_heading in PLURAL_HEADINGS)

    def _are_answers(self, rows: Sequence[Row]) -> bool:
        """Returns whether the cells say yes or no, in words, to the only class."""
        cells = {cell for _, cell, _ in rows if cell}
        if len(self._class_of.classes) != 1 or any(map(self._class_of, cells)):
            return False
        return any(cell.isalpha() for cell in cells) and all(map(is_flag, cells))

    def _read_class_columns(self) -> tuple[str, Iterable[TagRow]] | None:
        """Reads a table with a column of flags for each class. Returns None if no column is named like a class."""
        all_headings = self._all_headings()
        name_headings = [name.lower() for name in self._columns.names]
        name_heading = next((name for name in name_headings if name in map(str.lower, all_headings)), None)
        headings = [heading for heading in all_headings if heading.lower() != name_heading]
        class_by_heading = {heading: class_id for heading in headings if (class_id := self._class_named(heading))}
        if not name_heading or not class_by_heading:
            return None
        if ignored := [heading for heading in headings if heading and heading not in class_by_heading]:
            log.warning("%s has columns that are not classes, and are ignored: %s.", self._file, a_few(ignored, 10))

        rows = read_rows(self._file, [(name_heading,)], [(heading,) for heading in class_by_heading])
        flags_by_image = [(name, flags) for name, *flags in rows if name]
        return name_heading, self._rows_of_flags(flags_by_image, list(class_by_heading.values()))

    def _all_headings(self) -> list[str]:
        """Returns the table's headings as they are written, or none if it has no column of names."""
        if is_parquet(self._file):
            with open_parquet(self._file) as parquet:
                return [name.strip() for name in parquet.schema_arrow.names]
        if suffix(self._file) != "json":
            with suppress(NoHeader):
                return read_all(self._file, [self._columns.names])[0]
        return []

    def _vector_rows(self, rows: Sequence[Row]) -> Iterator[TagRow]:
        classes = self._class_of.classes
        class_ids = vector_order(classes)
        names = [classes[class_id] for class_id in class_ids]
        log.warning("%s has vectors of 0 and 1. Their places are read as %s.", self._file, a_few(names, 10))
        return self._rows_of_flags([(name, vector_in(cell)) for name, cell, _ in rows if cell], class_ids)

    def _rows_of_flags(self, flags_by_image: Sequence[tuple[str, list[str]]], class_ids: list[str]) -> Iterator[TagRow]:
        """Yields a row for each image, whose flags are in the order of `class_ids`."""
        distinct_flags = dict.fromkeys(chain.from_iterable(flags for _, flags in flags_by_image))
        meanings = flag_meanings(distinct_flags, self._file)
        for name, flags in flags_by_image:
            verdicts = list(zip(class_ids, map(meanings.get, flags), strict=True))
            shown = [class_id for class_id, is_shown in verdicts if is_shown]
            absent = [class_id for class_id, is_shown in verdicts if is_shown is False]
            if len({*shown, *absent}) == len(self._class_of.classes):
                yield TagRow(name, shown)
            elif shown or absent:
                yield TagRow(name, shown, absent)

    def _row_flags(self, rows: Sequence[Row], flag_heading: str) -> dict[str, bool | None]:
        """Returns what each value of the flag column says. Any confidence but 0 says that the class is shown."""
        flags = dict.fromkeys(flag for _, _, flag in rows)
        if flag_heading == "confidence":
            return {flag: not ZERO.fullmatch(flag) for flag in flags}
        return flag_meanings(flags, self._file)

    def _flagged_rows(self, rows: Sequence[Row], flags: dict[str, bool | None]) -> Iterator[TagRow]:
        """Yields the rows of a table with a flag column. If it lists absent classes, the unlisted are unknown."""
        lists_absences = any(cell and flags[flag] is False for _, cell, flag in rows)
        for name, cell, flag in rows:
            if not cell or flags[flag] is None:
                continue
            tags = self._tags_in(cell, has_spaces_between=False)
            if flags[flag]:
                yield TagRow(name, tags, () if lists_absences else None)
            else:
                yield TagRow(name, (), tags)

    def _listed_rows(self, rows: Sequence[Row], *, is_plural: bool) -> Iterator[TagRow]:
        has_spaces_between = self._has_spaces_between_tags(rows, is_plural=is_plural)
        for name, cell, _ in rows:
            # An empty list is an image with no tag. An empty cell of a single label is one that nobody has filled in.
            if cell or is_plural:
                yield TagRow(name, self._tags_in(cell, has_spaces_between=has_spaces_between))

    def _has_spaces_between_tags(self, rows: Sequence[Row], *, is_plural: bool) -> bool:
        """Returns whether spaces separate the table's tags, as in `dog grass`, or are part of them, as in `hot dog`."""
        cells = [cell for cell in {cell for _, cell, _ in rows} if not self._class_of(cell)]
        if any(mark in cell for cell in cells for mark in TAG_SEPARATORS):
            return False
        for cell in cells:
            is_class = [bool(self._class_of(tag)) for tag in self._split_at_spaces(cell)]
            if len(is_class) > 1 and all(is_class):
                return True
            # A name of several words ends in its noun, so a class before the last word is a tag by itself.
            if is_plural and any(is_class[:-1]):
                return True
        return False

    def _tags_in(self, cell: str, *, has_spaces_between: bool) -> list[str]:
        """Splits a cell that holds one class, JSON, a Python list, or tags with separators between them."""
        if self._class_of(cell):
            return [cell]
        if (choices := choices_in(cell)) is not None:
            return choices
        if cell.startswith("["):
            with suppress(ValueError, SyntaxError, TypeError):
                with_commas = cell.replace("' '", "', '")  # NumPy prints a list without them
                return [str(tag).strip() for tag in ast.literal_eval(with_commas)]

        without_brackets = re.sub(r"^\[|\]$", "", cell)
        if separator := next((mark for mark in TAG_SEPARATORS if mark in cell), None):
            return [part for part in map(str.strip, without_brackets.split(separator)) if part]
        tags = self._split_at_spaces(without_brackets)
        if has_spaces_between or all(map(self._class_of, tags)):
            return tags
        return [cell]

    def _split_at_spaces(self, cell: str) -> list[str]:
        """Returns a cell's words. Neighbouring words that name a class stay together, and become its id."""
        words = cell.split()
        tags = []
        while words:
            for length in range(min(len(words), MAX_WORDS_IN_TAG), 0, -1):
                if class_id := self._class_named(" ".join(words[:length])):
                    break
            tags.append(class_id or words[0])
            del words[:length]
        return tags

    def _class_named(self, text: str) -> str | None:
        """Returns the class that a heading or a word means. There, an underscore may stand for a space."""
        return self._class_of(text) or self._class_of(text.replace("_", " "))
