"""Reads each image's boxes from object detection files: COCO's JSON and YOLO's text files."""

import logging
import math
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml

from embedstore.errors import EmbedstoreError
from embedstore.sources.items import named_as_image
from embedstore.sources.names import SPLIT
from embedstore.tables.reading import normalise_typed_path, read_lines

log = logging.getLogger(__name__)

CLASS_LIST_PATTERNS = ("classes.txt", "obj.names", "*.yaml", "*.yml")
YAML_SUFFIXES = (".yaml", ".yml")
SPLITS = ("train", "val", "valid", "test")
PROBED_IMAGES = 50  # how many of a COCO file's images are looked for, to tell which folder holds them
MAX_UNNAMED_CLASSES = 100_000  # the class numbers that are accepted when no file names the classes
SHARES = (1.0, 1.0)  # the canvas of a box that is given as shares of its image

Edges = tuple[float, float, float, float]  # left, top, right, bottom
Layout = Literal["corners", "xywh", "centre"]  # what a box's four numbers mean


class Box(NamedTuple):
    """An object in an image."""

    category: str
    edges: Edges | None  # None if it has no area
    canvas: tuple[float, float] | None = None  # the width and height of the image that it was drawn on, if known
    confidence: float | None = None


@dataclass(frozen=True)
class Annotations:
    """The categories of a data set, and the objects that each image shows."""

    categories: dict[str, str]  # number -> name
    # Each image's name, the file where it should lie, and its boxes, whose categories are numbers.
    images: list[tuple[str, Path, list[Box]]] = field(default_factory=list)


def edges_of(values: Any, layout: Layout) -> Edges | None:
    """Returns the edges that four numbers describe, or None if they are not four numbers or enclose no area."""
    try:
        x, y, width, height = map(float, values)
    except (TypeError, ValueError):
        return None
    if layout == "corners":
        width, height = width - x, height - y
    elif layout == "centre":
        x, y = x - width / 2, y - height / 2
    if width > 0 and height > 0 and math.isfinite(x + y + width + height):
        return x, y, x + width, y + height
    return None


def canvas_of(width: Any, height: Any) -> tuple[float, float] | None:
    """Returns the size that a file states for an image, or None if it states none."""
    edges = edges_of([0, 0, width, height], "xywh")
    return edges[2:] if edges else None


def distinct_names(images: Collection[tuple[str, str]]) -> list[str]:
    """Returns the name of each (name, file). A name that several splits use gets its folder in front."""
    uses = Counter(name for name, _ in images)
    return [name if uses[name] == 1 else f"{Path(place).parent.name}/{name}" for name, place in images]


def parse_coco(data: Any, file: str) -> Annotations:
    """Returns the annotations in `data`, which is the JSON that was read from `file`."""
    try:
        image_names = {image["id"]: normalise_typed_path(str(image["file_name"])) for image in data["images"]}
        category_names = {category["id"]: str(category["name"]) for category in data["categories"]}
        numbers = {category_id: str(category_id) for category_id in category_names}
        canvases = {image["id"]: canvas_of(image.get("width"), image.get("height")) for image in data["images"]}
        shown: dict[Any, list[Box]] = {image_id: [] for image_id in image_names}
        for annotation in data["annotations"]:
            image_id = annotation["image_id"]
            category = numbers[annotation["category_id"]]
            edges = edges_of(annotation.get("bbox"), "xywh")
            score = annotation.get("score")
            confidence = float(score) if isinstance(score, int | float) else None
            shown[image_id].append(Box(category, edges, canvases[image_id], confidence))
    except (KeyError, TypeError) as error:
        expected = "COCO JSON with images, annotations and categories"
        raise EmbedstoreError(f"{file} is not {expected} ({type(error).__name__}: {error}).") from None

    folder = _coco_image_folder(Path(file), list(image_names.values())[:PROBED_IMAGES])
    categories = {numbers[category_id]: name for category_id, name in category_names.items()}
    images = [(name, folder / name, shown[image_id]) for image_id, name in image_names.items()]
    return Annotations(categories, images)


def _coco_image_folder(file: Path, image_names: Sequence[str]) -> Path:
    """Returns the first likely folder that holds one of the images, or else the folder of the JSON file."""
    # In COCO itself, annotations/instances_val2017.json describes the images in val2017/.
    split = file.stem.removeprefix("instances_")
    splits = [split, *(match[0] for match in SPLIT.finditer(split))]
    candidates = [file.parent]
    for subfolder in [*splits, *(f"images/{name}" for name in splits), "images", "data"]:
        candidates += [file.parent / subfolder, file.parent.parent / subfolder]
    for folder in candidates:
        if any((folder / name).is_file() for name in image_names):
            return folder
    return file.parent


def read_yolo(location: Path) -> Annotations:
    """Reads a YOLO data set from its .yaml, or from a folder. An image without a label file shows nothing."""
    config_file, config = _find_config(location)
    names = config["names"]
    numbered_names = names.items() if isinstance(names, dict) else enumerate(names)
    categories = {str(number): str(name).strip() for number, name in numbered_names}

    folder = location if location.is_dir() else location.parent
    images = []
    # A config from a folder further up gives the names, but its splits reach beyond what the user asked for.
    if config_file in (location, folder / config_file.name):
        images = sorted(set(_images_in_splits(config_file, config)))
    if not images:
        images = _images_near_label_files(folder)

    annotations = Annotations(categories)
    for image in images:
        file = _label_file_of(image)
        lines = read_lines(str(file)) if file.exists() else ()
        boxes = [_yolo_box(line, has_keypoints="kpt_shape" in config) for line in lines]
        if unknown := [box.category for box in boxes if box.category not in categories]:
            raise EmbedstoreError(
                f"{file} has a line that starts with {unknown[0]!r}, which is no class of {config_file}."
            )
        annotations.images.append((image.stem, image, boxes))
    return annotations


def _yolo_box(line: str, *, has_keypoints: bool) -> Box:
    """Reads a line: a class, then a box or an outline, and then perhaps a confidence."""
    category, *cells = line.split()
    try:
        numbers = [float(cell) for cell in (cells[:4] if has_keypoints else cells)]
    except ValueError:
        return Box(category, None)
    confidence = numbers.pop() if len(numbers) % 2 else None
    if len(numbers) <= 4:
        return Box(category, edges_of(numbers, "centre"), SHARES, confidence)
    xs, ys = numbers[::2], numbers[1::2]
    return Box(category, edges_of([min(xs), min(ys), max(xs), max(ys)], "corners"), SHARES, confidence)


def _label_file_of(image: Path) -> Path:
    """Returns the image's text file under labels/ if there is one, or else the one next to the image."""
    file = _swap_folder(image, "images", "labels").with_suffix(".txt")
    return file if file.exists() else image.with_suffix(".txt")


def _find_config(location: Path) -> tuple[Path, dict[str, Any]]:
    """Returns the file that names the classes, and its contents.

    A label file holds only class numbers, and an index may list its classes in another order.
    """
    for file in _config_candidates(location):
        text = file.read_text("utf-8-sig", errors="replace")
        if file.suffix.lower() not in YAML_SUFFIXES:
            return file, {"names": text.splitlines()}
        try:
            config = yaml.load(text, yaml.BaseLoader)
        except yaml.YAMLError:
            continue
        if isinstance(config, dict) and "names" in config:
            return file, config
    if not location.is_dir():
        raise EmbedstoreError(f"{location} is not a YOLO data set's description: it has no list of names.")
    return location, {"names": range(MAX_UNNAMED_CLASSES)}  # without names, the numbers can only be class ids


def _config_candidates(location: Path) -> Iterator[Path]:
    """Yields `location` if it is YAML, or else the possible class lists in it and in the three folders above."""
    if location.suffix.lower() in YAML_SUFFIXES:
        yield location
        return
    for folder in [location, *location.parents[:3]]:
        for pattern in CLASS_LIST_PATTERNS:
            yield from sorted(folder.glob(pattern))


def _images_in_splits(config_file: Path, config: dict[str, Any]) -> Iterator[Path]:
    """Yields the images of every split. A split's entries are relative to the config's `path`."""
    dataset_path = Path(config.get("path", ".")).expanduser()
    roots = [config_file.parent / dataset_path, dataset_path.absolute(), config_file.parent]
    for entry in _split_entries(config_file, config):
        candidates = []
        for root in roots:
            # Roboflow writes ../train/images for a folder that is next to the config.
            candidates += [root / entry, root / entry.removeprefix("../")]
        place = _first_existing(map(_normalized, candidates))
        if place is None:
            log.warning("%s names %s, which does not exist.", config_file, entry)
            continue
        files = place.rglob("*") if place.is_dir() else _read_image_list(place)
        yield from (file for file in files if named_as_image(file.name) and not file.name.startswith("."))


def _split_entries(config_file: Path, config: dict[str, Any]) -> Iterator[str]:
    """Yields what the splits consist of: folders, or text files that list images."""
    for split in SPLITS:
        entries = config.get(split) or []
        if isinstance(entries, str):
            entries = [entries]
        for entry in entries:
            if not isinstance(entry, str):
                raise EmbedstoreError(
                    f"{config_file} has {entry} where a split's folder or list of images was expected."
                )
            yield entry


def _read_image_list(file: Path) -> Iterator[Path]:
    """Yields the images that a text file lists, one on each line."""
    for line in map(normalise_typed_path, read_lines(str(file))):
        without_prefix = file.parent / line.removeprefix("data/")  # CVAT puts data/ before each path
        image = _first_existing([file.parent / line, Path(line).absolute()])
        yield _normalized(image or without_prefix)


def _images_near_label_files(folder: Path) -> list[Path]:
    """Returns the images in the folders that the label files describe.

    An image that is not there is represented by its label file's name, so only its stem is right.
    """
    label_files, image_lists = _find_text_files(folder)
    expected_images = [_swap_folder(file, "labels", "images") for file in label_files]

    nearby_files: list[Path] = []
    for parent in {file.parent for file in [*expected_images, *label_files]}:
        nearby_files += parent.glob("[!.]*")
    for image_list in image_lists:
        nearby_files += _read_image_list(image_list)
    images = [file for file in nearby_files if named_as_image(file.name)]
    if not images:  # their folder is not called images
        images = _unlabelled_images_in_sibling_folders(label_files)

    # An image that exists comes later, and so replaces the stand-in with the same label file.
    by_label_file = {
        _swap_folder(image, "images", "labels").with_suffix(""): image for image in [*expected_images, *images]
    }
    return sorted(by_label_file.values())


def _find_text_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """Returns the label files under `folder`, and the files such as train.txt that list images."""
    text_files = sorted(folder.rglob("*.txt"))
    text_files = [file for file in text_files if file.name != "classes.txt" and not file.name.startswith(".")]
    image_lists = [file for file in text_files if _is_image_list(file)]
    label_files = [file for file in text_files if "labels" in file.relative_to(folder).parts]
    if not label_files:
        label_files = sorted(set(text_files) - set(image_lists))
    return label_files, image_lists


def _is_image_list(file: Path) -> bool:
    if file.stem.lower() not in SPLITS:
        return False
    first_line = next(read_lines(str(file)), "")
    return named_as_image(first_line)


def _unlabelled_images_in_sibling_folders(label_files: Sequence[Path]) -> list[Path]:
    """Returns the images without a label file, from those sibling folders that hold some labelled image."""
    labelled_stems = {file.stem for file in label_files}
    images: list[Path] = []
    for grandparent in {file.parent.parent for file in label_files}:
        images += [file for file in grandparent.glob("*/*") if named_as_image(file.name)]
    image_folders = {image.parent for image in images if image.stem in labelled_stems}
    return [image for image in images if image.parent in image_folders and image.stem not in labelled_stems]


def _swap_folder(file: Path, old: str, new: str) -> Path:
    """Returns the path with its last folder called `old` renamed to `new`."""
    before_and_after = file.as_posix().rsplit(f"/{old}/", 1)
    return Path(f"/{new}/".join(before_and_after))


def _first_existing(paths: Iterable[Path]) -> Path | None:
    return next((path for path in paths if path.exists()), None)


def _normalized(path: Path) -> Path:
    return Path(os.path.normpath(path))
