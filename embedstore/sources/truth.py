"""Reads the true tags of images: several classes each, or none."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from itertools import islice

import numpy as np
import pyarrow as pa

from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.answers import TEXTS
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.labels import NONE_OF_THESE
from embedstore.sources.annotation_files import read_annotations
from embedstore.sources.annotations import Annotations, distinct_names
from embedstore.sources.columns import USUAL, ColumnNames
from embedstore.sources.names import NameMatcher, spelled
from embedstore.sources.tag_tables import TagTable
from embedstore.storage.locations import Location, absolute

log = logging.getLogger(__name__)


class TrueTags:
    """The classes that each image shows, from a table, a Label Studio export, or COCO, YOLO or Pascal VOC files."""

    def __init__(
        self,
        location: Location,
        classes: Mapping[str, str],
        columns: ColumnNames = USUAL,
        absences: Collection[str] = (),
    ) -> None:
        """`absences` are the ids of classes such as "no dog", which a group loses if any image lacks them."""
        if location == "folders":
            raise EmbedstoreError("A folder gives an image one class. Give its tags in a table, COCO, YOLO or VOC.")
        self.file = absolute(location)
        self.unknown = Counter[str]()  # the tags that are not classes, with their numbers of images
        self._class_of = ClassMatcher(classes)
        self._absences = absences
        # Each image's classes as an ordered set, by its name and the file where it should lie.
        self._classes_by_image: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        # The classes that an image is said not to show, if the file leaves its other classes unknown.
        self._absent_by_image: dict[tuple[str, str], set[str]] = defaultdict(set)

        places = []
        if annotation_sets := read_annotations(self.file):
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
        names = pa.chunked_array([distinct_names(self._classes_by_image)])
        self._names = NameMatcher(names, self.file, name_heading, places=places)
        self._tags = pa.array(map(list, self._classes_by_image.values()), TEXTS)
        self._verified = pa.array(map(self._verified_classes, self._classes_by_image), TEXTS)

    def entries(self, rows: pa.Table) -> pa.ListArray:
        """Returns a list for each row with its position in the file, or null. `verdicts` looks such lists up."""
        positions = self._names.match(rows)
        offsets = np.arange(len(positions) + 1, dtype=np.int32)
        return pa.ListArray.from_arrays(offsets, pa.array(positions), mask=pa.array(positions == ABSENT))

    def verdicts(self, entries: pa.ListArray) -> pa.Table:
        """Returns the columns `tags` and `verified`, for the `entries` of images or of groups of images.

        `verified` lists the classes that are known to be present or absent. It is null where all of them are.
        """
        positions = entries.flatten()
        images = zip(self._tags.take(positions).to_pylist(), self._verified.take(positions).to_pylist(), strict=True)
        tags: list[list[str] | None] = []
        verified: list[list[str] | None] = []
        for image_count in entries.value_lengths().fill_null(0).to_pylist():
            members = list(islice(images, image_count))
            shown = list(dict.fromkeys(tag for image_tags, _ in members for tag in image_tags))
            refuted = [tag for tag in self._absences if any(_lacks(tag, *member) for member in members)]
            tags.append([tag for tag in shown if tag not in refuted] if members else None)
            # A class is absent from a group only if it is absent from each image.
            partly_known = [set(classes) for _, classes in members if classes is not None]
            verified.append(sorted(set.intersection(*partly_known).union(shown, refuted)) if partly_known else None)
        return pa.table({"tags": pa.array(tags, TEXTS), "verified": pa.array(verified, TEXTS)})

    def report(self) -> None:
        """Warns of the names that matched no image, and of the tags that are not classes."""
        self._names.report()
        if self.unknown:
            log.warning("%s has tags that are not classes, and are ignored: %s.", self.file, a_few(self.unknown, 10))

    def _verified_classes(self, image: tuple[str, str]) -> list[str] | None:
        """Returns the classes that an image is known to show or not to show, or None if that is all of them."""
        if image not in self._absent_by_image:
            return None
        verified = self._absent_by_image[image].union(self._classes_by_image[image])
        return sorted(verified) if len(verified) < len(self._class_of.classes) else None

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
        for name, place, boxes in annotations.images:
            numbers = [box.category for box in boxes]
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
        name_heading, rows = TagTable(self.file, self._class_of, columns).read()
        for row in rows:
            self._add_image(row.name, "", {tag: self._class_of(tag) for tag in row.shown})
            if row.absent is not None:
                absent_classes = filter(None, map(self._class_of, row.absent))
                self._absent_by_image[spelled(row.name), ""].update(absent_classes)
        return name_heading


def _lacks(tag: str, tags: list[str], verified: list[str] | None) -> bool:
    """Returns whether an image is known not to have the tag."""
    return tag not in tags and (verified is None or tag in verified)
