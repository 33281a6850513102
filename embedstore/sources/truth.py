"""Reads the true tags of images: several classes each, or none."""

import ast
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.answers import TEXTS
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.labels import NONE_OF_THESE
from embedstore.sources.annotations import YAML_SUFFIXES, Annotations, parse_coco, read_yolo
from embedstore.sources.choices import choices_in, read_choices, read_json
from embedstore.sources.columns import USUAL, ColumnNames
from embedstore.sources.names import NameMatcher, spelled
from embedstore.storage.locations import Location, absolute

log = logging.getLogger(__name__)

PLURAL_HEADINGS = ("labels", "tags")  # a cell under one of these is a list
TAG_SEPARATORS = "|;,"  # the first of these that a cell has is the one that splits it
DARKNET_SUFFIXES = (".names", ".data")  # such a file stands for the YOLO data set in its folder


class TrueTags:
    """The classes that each image shows, from a table, a Label Studio export, COCO JSON or YOLO label files."""

    def __init__(self, location: Location, classes: Mapping[str, str], columns: ColumnNames = USUAL) -> None:
        if location == "folders":
            raise EmbedstoreError("A folder gives an image one class. Give its tags in a table, COCO or YOLO files.")
        self.file = absolute(location)
        self.unknown = Counter[str]()  # the tags that are not classes, with their numbers of images
        self._class_of = ClassMatcher(classes)
        # Each image's classes as an ordered set, by its name and the file where it should lie.
        self._classes_by_image: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)

        places = []
        if annotation_sets := _read_annotations(self.file):
            for annotations in annotation_sets:
                self._add_annotations(annotations)
            name_heading = "filename"
            places = [place if os.path.isfile(place) else "" for _, place in self._classes_by_image]
        else:
            name_heading = self._add_table(columns)

        # A file may rightly say that no image shows anything, but then it names images and has no unknown tags.
        has_a_class = any(self._classes_by_image.values())
        if not has_a_class and (self.unknown or not self._classes_by_image):
            raise EmbedstoreError(f"{self.file} has no tag that is a class. {self._class_of.mismatch(self.unknown)}")
        self._names = NameMatcher(pa.chunked_array([self._image_names()]), self.file, name_heading, places=places)
        self._tags = pa.array(map(list, self._classes_by_image.values()), TEXTS)

    def of(self, rows: pa.Table) -> pa.ListArray:
        """Returns the tags of each row, or null for an image that the file does not name."""
        file_rows = self._names.match(rows)
        return self._tags.take(pa.array(file_rows, mask=file_rows == ABSENT))

    def report(self) -> None:
        """Warns of the names that matched no image, and of the tags that are not classes."""
        self._names.report()
        if self.unknown:
            log.warning("%s has tags that are not classes, and are ignored: %s.", self.file, a_few(self.unknown, 10))

    def _image_names(self) -> list[str]:
        """Returns each image's name. A name that several splits use gets its folder in front."""
        uses = Counter(name for name, _ in self._classes_by_image)
        return [
            name if uses[name] == 1 else f"{Path(place).parent.name}/{name}" for name, place in self._classes_by_image
        ]

    def _add_image(self, name: str, place: str, class_by_tag: Mapping[str, str | None]) -> None:
        """Records an image's classes. `class_by_tag` maps each of the file's words to its class, or to None."""
        image_classes = self._classes_by_image[spelled(name), place]
        for tag, class_id in class_by_tag.items():
            if class_id:
                image_classes[class_id] = None
            elif tag != NONE_OF_THESE:
                self.unknown[tag] += 1

    def _add_annotations(self, annotations: Annotations) -> None:
        class_by_number = self._match_categories(annotations.categories)
        for name, place, numbers in annotations.images:
            class_by_tag = {annotations.categories[number]: class_by_number[number] for number in numbers}
            self._add_image(name, str(place), class_by_tag)

    def _match_categories(self, categories: Mapping[str, str]) -> dict[str, str | None]:
        """Returns the class of each category number. They are matched by name or by number, never some of each."""
        by_name = {number: self._class_of(name) for number, name in categories.items()}
        if any(by_name.values()):
            return by_name
        classes = self._class_of.classes
        by_number = {number: number if number in classes else None for number in categories}
        if pairs := [f"{categories[number]} = {classes[number]}" for number in by_number.values() if number]:
            log.warning("No category of %s is named like a class, so numbers join them: %s.", self.file, a_few(pairs))
        return by_number

    def _add_table(self, columns: ColumnNames) -> str:
        """Records the rows of a table or a Label Studio export. Returns the heading of the images' names."""
        headings = columns.labels if columns.label else (*PLURAL_HEADINGS, *columns.labels, "tag")
        (name_heading, tag_heading), rows = read_choices(self.file, columns, headings)
        for name, cell in rows:
            # An empty list is an image with no tag. An empty cell of a single label is one that nobody has filled in.
            if cell or tag_heading in PLURAL_HEADINGS:
                self._add_image(name, "", {tag: self._class_of(tag) for tag in self._tags_in(cell)})
        return name_heading

    def _tags_in(self, cell: str) -> list[str]:
        """Splits a cell that holds one class, JSON, a Python list, or tags with separators between them."""
        if self._class_of(cell):
            return [cell]
        if (choices := choices_in(cell)) is not None:
            return choices
        if cell.startswith("["):
            with suppress(ValueError, SyntaxError, TypeError):
                with_commas = cell.replace("' '", "', '")  # NumPy prints a list without them
                return [str(tag).strip() for tag in ast.literal_eval(with_commas)]

        separator = next((mark for mark in TAG_SEPARATORS if mark in cell), None)
        without_brackets = re.sub(r"^\[|\]$", "", cell)
        parts = [part.strip() for part in without_brackets.split(separator)]
        # Without a separator the parts are words. They are tags only if each is a class.
        if separator or all(map(self._class_of, parts)):
            return [part for part in parts if part]
        return [cell]


def _read_annotations(file: str) -> list[Annotations]:
    """Reads COCO or YOLO files. Returns none for a table, or for Label Studio's JSON, which is a list."""
    path = Path(file)
    if path.suffix.lower() == ".json":
        data = read_json(file)
        return [parse_coco(data, file)] if isinstance(data, dict) else []
    if not path.is_dir() and path.suffix.lower() not in (*YAML_SUFFIXES, *DARKNET_SUFFIXES):
        return []
    coco_sets = _read_coco_files(path)
    has_yolo_labels = any(path.rglob("labels/**/*.txt"))
    if coco_sets and not has_yolo_labels:
        return coco_sets
    return [read_yolo(path.parent if path.suffix in DARKNET_SUFFIXES else path)]


def _read_coco_files(folder: Path) -> list[Annotations]:
    """Reads the COCO files in a folder and in its subfolders one level down. Other JSON files are ignored."""
    annotation_sets = []
    for file in sorted([*folder.glob("*.json"), *folder.glob("*/*.json")]):
        data = read_json(str(file))
        if isinstance(data, dict) and "images" in data and "categories" in data:
            annotation_sets.append(parse_coco(data, str(file)))
    return annotation_sets
