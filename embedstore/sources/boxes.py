"""Reads the boxes of --boxes, from a detector's or a labelling tool's file, and finds those of each image."""

import json
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from embedstore.errors import EmbedstoreError, check_fraction
from embedstore.formats.store.hash_index import ABSENT
from embedstore.sources.annotation_files import read_annotations
from embedstore.sources.annotations import SHARES, Annotations, Box, Layout, distinct_names, edges_of, parse_coco
from embedstore.sources.choices import read_json
from embedstore.sources.columns import USUAL
from embedstore.sources.items import Item, suffix
from embedstore.sources.names import NameMatcher, spelled
from embedstore.storage.locations import Location, absolute, storage_for
from embedstore.tables.in_memory import open_in_memory
from embedstore.tables.reading import Column, NoHeader, nfc, read_table

log = logging.getLogger(__name__)

# The headings that a table's columns may have.
LEFT = ("xmin", "x_min", "x1", "left")
TOP = ("ymin", "y_min", "y1", "top")
CORNERS = [LEFT, TOP, ("xmax", "x_max", "x2", "right"), ("ymax", "y_max", "y2", "bottom")]
CORNER_AND_SIZE = [("x", *LEFT), ("y", *TOP), ("w", "width"), ("h", "height")]
AS_LIST = [("bbox",)]  # [x, y, width, height]
LAYOUTS: list[tuple[Sequence[Column], Layout]] = [(CORNERS, "corners"), (CORNER_AND_SIZE, "xywh"), (AS_LIST, "xywh")]
CATEGORY = ("category", "class", "label", "labelname", "class_name", "name")
CONFIDENCE = ("confidence", "conf", "score")
MAX_SHARE = 1.5  # if no edge of a table lies beyond this, its numbers are shares of the image and not pixels

ImageBoxes = dict[tuple[str, str], list[Box]]  # by an image's name, and the file where it should lie or ""


class BoxFile:
    """The boxes in a COCO, YOLO, Pascal VOC or MegaDetector file, or in a table. Threads may share it."""

    def __init__(
        self, location: Location, folders: Sequence[str] = (), min_confidence: float | None = None, *, as_labels: bool
    ) -> None:
        """Names may be relative to any of `folders`. With `as_labels`, each box is labelled with its category."""
        check_fraction("min-confidence", min_confidence)
        self.file = absolute(location)
        self.as_labels = as_labels
        if not open_in_memory(self.file) and not storage_for(self.file).exists(self.file):
            raise EmbedstoreError(f"The file of boxes {location} does not exist.")
        name_heading, boxes_by_image = _read(self.file)
        if not boxes_by_image:
            raise EmbedstoreError(f"{self.file} names no image.")

        self._boxes = _usable_boxes(list(boxes_by_image.values()), min_confidence or 0, self.file)
        names = pa.chunked_array([distinct_names(boxes_by_image)])
        places = [place if os.path.isfile(place) else "" for _, place in boxes_by_image]
        self._names = NameMatcher(names, self.file, name_heading, folders, places if any(places) else ())
        self._rows: dict[str, int] = {}  # by uri. The matcher counts its matches, so it is asked only once.
        self._lock = threading.Lock()

    def of(self, items: Sequence[Item]) -> dict[int, tuple[Box, ...]]:
        """Returns the boxes, perhaps none, of each item that the file names, by the item's position."""
        with self._lock:
            if unknown := {item.uri: item.path for item in items if item.uri not in self._rows}:
                rows = self._names.match(pa.table({"uri": list(unknown), "path": list(unknown.values())}))
                self._rows |= {uri: row for uri, row in zip(unknown, rows.tolist(), strict=True) if row != ABSENT}
        named = ((position, self._rows.get(item.uri)) for position, item in enumerate(items))
        return {position: self._boxes[row] for position, row in named if row is not None}

    def report(self) -> None:
        """Warns of the names that matched no image. If none did, that is an error."""
        if not self._rows:
            example = self._names.names[0]
            raise EmbedstoreError(
                f"{self.file} names no image of the sources, so they were encoded whole. "
                f"It has names such as {example}, which must be relative to a source folder or to the file."
            )
        self._names.report()


def _usable_boxes(boxes_by_image: list[list[Box]], min_confidence: float, file: str) -> list[tuple[Box, ...]]:
    """Returns each image's boxes that have an area and are confident enough, and says how many are left out."""
    usable_by_image = []
    empty = 0
    doubtful = 0
    for boxes in boxes_by_image:
        with_area = [box for box in boxes if box.edges]
        usable = [box for box in with_area if box.confidence is None or box.confidence >= min_confidence]
        empty += len(boxes) - len(with_area)
        doubtful += len(with_area) - len(usable)
        usable_by_image.append(tuple(usable))
    if empty:
        log.warning("%d boxes of %s have no area, or no four numbers, and are left out.", empty, file)
    if doubtful:
        log.info("%d boxes of %s are below --min-confidence, and are left out.", doubtful, file)
    return usable_by_image


def _read(file: str) -> tuple[str, ImageBoxes]:
    """Returns the heading that the images' names stand under, and each image's boxes with their categories' names."""
    if suffix(file) == "json":
        data = read_json(file)
        if not isinstance(data, dict):
            raise EmbedstoreError(f"{file} is a list. Expected COCO's or MegaDetector's JSON, which has `images`.")
        annotation_sets = [_parse_megadetector(data, file)] if _is_megadetector(data) else [parse_coco(data, file)]
    else:
        annotation_sets = read_annotations(file)
    if not annotation_sets:
        return _read_table(file)

    boxes_by_image: ImageBoxes = defaultdict(list)
    for annotations in annotation_sets:
        for name, place, boxes in annotations.images:
            named = [box._replace(category=annotations.categories.get(box.category, box.category)) for box in boxes]
            boxes_by_image[spelled(name), str(place)] += named
    return "filename", boxes_by_image


def _is_megadetector(data: dict[str, Any]) -> bool:
    """Returns whether a JSON object is MegaDetector's. Its early versions did not name their categories."""
    has_coco_keys = "annotations" in data or "categories" in data
    return "images" in data and not has_coco_keys


def _parse_megadetector(data: dict[str, Any], file: str) -> Annotations:
    """Reads MegaDetector's output. An image that it failed on has no detections."""
    try:
        annotations = Annotations({key: str(name) for key, name in data.get("detection_categories", {}).items()})
        for image in data["images"]:
            boxes = []
            for detection in image.get("detections") or []:
                edges = edges_of(detection["bbox"], "xywh")
                boxes.append(Box(str(detection["category"]), edges, SHARES, float(detection["conf"])))
            name = spelled(image["file"])
            annotations.images.append((name, Path(file).parent / name, boxes))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise EmbedstoreError(f"{file} is not MegaDetector's output ({type(error).__name__}: {error}).") from None
    return annotations


def _read_table(file: str) -> tuple[str, ImageBoxes]:
    """Reads a table with a row for each box."""
    name_heading, rows = _table_rows(file)
    named_boxes = list(rows)
    is_in_shares = all(max(box.edges) <= MAX_SHARE for _, box in named_boxes if box and box.edges)
    boxes_by_image: ImageBoxes = {}
    for name, box in named_boxes:
        boxes = boxes_by_image.setdefault((spelled(name), ""), [])
        if box:
            boxes.append(box._replace(canvas=SHARES) if is_in_shares else box)
    return name_heading, boxes_by_image


def _table_rows(file: str) -> tuple[str, Iterator[tuple[str, Box | None]]]:
    """Returns the heading of a table's names, and each row's name and box. A row with empty cells has no box."""
    for columns, layout in LAYOUTS:
        with suppress(NoHeader):
            headings, rows = read_table(file, [USUAL.names, *columns], [CATEGORY, CONFIDENCE])
            return headings[0], ((row[0], _box_in(row[1:], layout, file)) for row in rows if row[0])
    raise EmbedstoreError(
        f"{file} is not a table of boxes. Expected the column path, and then xmin, ymin, xmax and ymax, "
        "or x, y, width and height, or bbox."
    )


def _box_in(cells: list[str], layout: Layout, file: str) -> Box | None:
    """Returns the box in a row's cells, which end with its category and its confidence."""
    *numbers, category, confidence = cells
    if not any(numbers):
        return None
    try:
        values = json.loads(numbers[0]) if len(numbers) == 1 else [_number(cell) for cell in numbers]
        return Box(nfc(category), edges_of(values, layout), None, _number(confidence) if confidence else None)
    except ValueError:
        raise EmbedstoreError(f"{file} has a row with {', '.join(cells)}, where numbers were expected.") from None


def _number(cell: str) -> float:
    return float(cell.replace(",", "."))
