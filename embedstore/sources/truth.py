"""The true tags of images: several classes each, or none."""

import ast
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.answers import TEXTS
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.labels import NONE_OF_THESE
from embedstore.sources.annotations import YAML, Annotations, coco, yolo
from embedstore.sources.choices import choices_in, read_choices, read_json
from embedstore.sources.columns import USUAL, ColumnNames
from embedstore.sources.names import NameMatcher, spelled
from embedstore.storage.locations import Location, absolute

log = logging.getLogger(__name__)

PLURALS = ("labels", "tags")


class TrueTags:
    """From a table, a Label Studio export, COCO JSON or YOLO label files."""

    def __init__(self, location: Location, classes: Mapping[str, str], columns: ColumnNames = USUAL) -> None:
        if location == "folders":
            raise EmbedstoreError("A folder gives an image one class. Give its tags in a table, COCO or YOLO files.")
        self.file, self._class = absolute(location), ClassMatcher(classes)
        self.unknown = Counter[str]()  # the tags that are not classes, with their numbers of images
        self._shown: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)  # by an image's name and place
        if sets := list(_annotations(self.file)):
            column = "filename"
            for each in sets:
                self._add_annotations(each)
        else:
            column = self._add_table(columns)
        if not any(self._shown.values()) and (self.unknown or not self._shown):
            raise EmbedstoreError(f"{self.file} has no tag that is a class. {self._class.mismatch(self.unknown)}")
        # A name that several splits use is of no use without its folder.
        uses = Counter(name for name, _ in self._shown)
        names = [name if uses[name] == 1 else f"{Path(place).parent.name}/{name}" for name, place in self._shown]
        places = [place if os.path.isfile(place) else "" for _, place in self._shown] if sets else []
        self._names = NameMatcher(pa.chunked_array([names]), self.file, column, places=places)
        self._tags = pa.array(map(list, self._shown.values()), TEXTS)

    def of(self, rows: pa.Table) -> pa.ListArray:
        """Null for an image that the file does not name."""
        found = self._names.match(rows)
        return self._tags.take(pa.array(found, mask=found == ABSENT))

    def report(self) -> None:
        self._names.report()
        if self.unknown:
            log.warning("%s has tags that are not classes, and are ignored: %s.", self.file, a_few(self.unknown, 10))

    def _add(self, name: str, place: str, tags: Mapping[str, str | None]) -> None:
        """`tags` go from the file's word to its class."""
        self._shown[spelled(name), place].update(dict.fromkeys(filter(None, tags.values())))
        self.unknown.update(tag for tag, key in tags.items() if not key and tag != NONE_OF_THESE)

    def _add_annotations(self, found: Annotations) -> None:
        """Either the categories' names join them to the classes, or their numbers do. Never some of each."""
        classes = {number: self._class(name) for number, name in found.categories.items()}
        if not any(classes.values()):
            classes = {number: number if number in self._class.classes else None for number in found.categories}
            if pairs := [f"{found.categories[n]} = {self._class.classes[n]}" for n in filter(None, classes.values())]:
                log.warning(
                    "No category of %s is named like a class, so numbers join them: %s.", self.file, a_few(pairs)
                )
        for name, place, numbers in found.images:
            self._add(name, str(place), {found.categories[number]: classes[number] for number in numbers})

    def _add_table(self, columns: ColumnNames) -> str:
        headings = columns.labels if columns.label else (*PLURALS, *columns.labels, "tag")
        (column, heading), rows = read_choices(self.file, columns, headings)
        for name, cell in rows:
            # An empty list is an image with no tag. An empty cell of a single label is one that nobody has filled in.
            if cell or heading in PLURALS:
                self._add(name, "", {tag: self._class(tag) for tag in self._split(cell)})
        return column

    def _split(self, cell: str) -> list[str]:
        if self._class(cell):
            return [cell]
        if (choices := choices_in(cell)) is not None:
            return choices
        if cell.startswith("["):
            with suppress(ValueError, SyntaxError, TypeError):  # "' '" is how NumPy prints a list
                return [str(each).strip() for each in ast.literal_eval(cell.replace("' '", "', '"))]
        separator = next((mark for mark in "|;," if mark in cell), None)
        parts = [each.strip() for each in re.sub(r"^\[|\]$", "", cell).split(separator)]
        return list(filter(None, parts)) if separator or all(map(self._class, parts)) else [cell]


def _annotations(file: str) -> Iterator[Annotations]:
    """None for a table, or for Label Studio's JSON, which is a list."""
    if (path := Path(file)).suffix.lower() == ".json":
        yield from [coco(data, file)] if isinstance(data := read_json(file), dict) else []
    elif path.is_dir() or path.suffix.lower() in (*YAML, ".names", ".data"):
        files = sorted([*path.glob("*.json"), *path.glob("*/*.json")])
        found = [
            coco(x, str(f))
            for f in files
            if isinstance(x := read_json(str(f)), dict) and {"images", "categories"} <= {*x}
        ]
        has_yolo = next(path.rglob("labels/**/*.txt"), None)
        yield from (
            found if found and not has_yolo else [yolo(path.parent if path.suffix in (".names", ".data") else path)]
        )
