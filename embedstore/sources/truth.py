"""The true tags of images: several classes each, or none."""

import ast
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path

import pyarrow as pa

from embedstore.errors import EmbedstoreError, a_few
from embedstore.files.locations import Location, absolute
from embedstore.formats.answers import TEXTS
from embedstore.formats.matching import Matcher
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.labels import NONE_OF_THESE
from embedstore.sources.annotations import Annotated, coco, yolo
from embedstore.sources.columns import USUAL, Columns, read_users_table
from embedstore.sources.names import YOLO, Names, spelled

log = logging.getLogger(__name__)

PLURALS = ("labels", "tags")


class Truth:
    """From a table, COCO JSON or YOLO label files. A tag is a class's id or, in any letter case, its name."""

    def __init__(self, location: Location, classes: Mapping[str, str], columns: Columns = USUAL) -> None:
        if location == "folders":
            raise EmbedstoreError("A folder gives an image one class. Give its tags in a table, COCO or YOLO files.")
        self.file, self._class = absolute(location), Matcher(classes)
        self.unknown = Counter[str]()  # the tags that are not classes, with their numbers of images
        column, rows = self._read(columns)
        found: dict[str, dict[str, None]] = defaultdict(dict)
        for name, tags in rows:
            shown = found[spelled(name)]
            for spellings in dict.fromkeys(tags):
                if key := next(filter(None, map(self._class, spellings)), None):
                    shown[key] = None
                elif spellings[0] != NONE_OF_THESE:
                    self.unknown[spellings[0]] += 1
        if not any(found.values()) and (self.unknown or not found):
            raise EmbedstoreError(f"{self.file} has no tag that is a class. {self._class.mismatch(self.unknown)}")
        self._names = Names(pa.chunked_array([list(found)]), self.file, column)
        self._tags = pa.array(map(list, found.values()), TEXTS)

    def of(self, rows: pa.Table) -> pa.ListArray:
        """Null for an image that the file does not name."""
        found = self._names.match(rows)
        return self._tags.take(pa.array(found, mask=found == ABSENT))

    def report(self) -> None:
        self._names.report()
        if self.unknown:
            log.warning("%s has tags that are not classes, and are ignored: %s.", self.file, a_few(self.unknown))

    def _read(self, columns: Columns) -> tuple[str, Iterable[Annotated]]:
        path = Path(self.file)
        if path.suffix.lower() == ".json":
            return "filename", coco(self.file)
        if path.is_dir() and not any(path.rglob("*.txt")):
            return "filename", chain.from_iterable(coco(str(file)) for file in sorted(path.glob("*.json")))
        if path.is_dir() or path.suffix.lower() in (".yaml", ".yml"):
            return YOLO, yolo(path)
        headings = columns.labels if columns.label else (*PLURALS, "label", "tag")
        (column, heading), rows = read_users_table(self.file, [columns.names, headings])
        # An empty list is an image with no tag. An empty cell of a single label is one that nobody has filled in.
        filled = ((name, cell) for name, cell in rows if name and (cell or heading in PLURALS))
        return column, ((name, [(each,) for each in self._split(cell)]) for name, cell in filled)

    def _split(self, cell: str) -> list[str]:
        if self._class(cell):
            return [cell]
        if cell.startswith("["):
            with suppress(ValueError, SyntaxError, TypeError):  # "' '" is how NumPy prints a list
                return [str(each).strip() for each in ast.literal_eval(cell.replace("' '", "', '"))]
        separator = next((mark for mark in "|;," if mark in cell), None)
        parts = [each.strip() for each in re.sub(r"^\[|\]$", "", cell).split(separator)]
        return list(filter(None, parts)) if separator or all(map(self._class, parts)) else [cell]
