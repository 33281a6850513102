"""Which classes each image shows, from the files of object detection: COCO's JSON and YOLO's text files."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from embedstore.errors import EmbedstoreError
from embedstore.sources.items import named_as_image
from embedstore.sources.names import SPLIT
from embedstore.tables.reading import read_lines, typed_path

log = logging.getLogger(__name__)

NAME_LISTS = ("classes.txt", "obj.names", "*.yaml", "*.yml")
YAML, SPLITS = (".yaml", ".yml"), ("train", "val", "valid", "test")


@dataclass(frozen=True)
class Annotations:
    categories: dict[str, str]  # number -> name
    # Each image's name, the file where it should lie, and its categories' numbers.
    images: list[tuple[str, Path, list[str]]] = field(default_factory=list)


def coco(data: Any, file: str) -> Annotations:
    try:
        names = {each["id"]: typed_path(str(each["file_name"])) for each in data["images"]}
        shown: dict[Any, list[str]] = {key: [] for key in names}
        categories = {each["id"]: str(each["name"]) for each in data["categories"]}
        numbers = {key: str(key) for key in categories}
        for each in data["annotations"]:
            shown[each["image_id"]].append(numbers[each["category_id"]])
    except (KeyError, TypeError) as error:
        expected = "COCO JSON with images, annotations and categories"
        raise EmbedstoreError(f"{file} is not {expected} ({type(error).__name__}: {error}).") from None
    # Beside the file, or as in COCO itself: annotations/instances_val2017.json speaks of val2017/.
    here, split = Path(file).parent, Path(file).stem.removeprefix("instances_")
    splits = [split, *(found[0] for found in SPLIT.finditer(split))]
    below = [*splits, *(f"images/{each}" for each in splits), "images", "data"]
    folders = [here, *(top / name for name in below for top in (here, here.parent))]
    home = next((each for each in folders if any((each / name).is_file() for name in [*names.values()][:50])), here)
    images = [(name, home / name, shown[key]) for key, name in names.items()]
    return Annotations({numbers[key]: name for key, name in categories.items()}, images)


def yolo(location: Path) -> Annotations:
    """`location` is the data set's .yaml, or a folder with label files. An image without one shows nothing."""
    listing, about = _description(location)
    names = about["names"].items() if isinstance(about["names"], dict) else enumerate(about["names"])
    found = Annotations({str(number): str(name).strip() for number, name in names})
    folder = location if location.is_dir() else location.parent
    images = sorted(set(_of_splits(listing, about))) if listing in (location, folder / listing.name) else []
    for image in images or _of_label_files(folder):
        file = _counterpart(image, "images", "labels").with_suffix(".txt")
        file = file if file.exists() else image.with_suffix(".txt")
        numbers = [line.split()[0] for line in read_lines(str(file))] if file.exists() else []
        if unknown := [number for number in numbers if number not in found.categories]:
            raise EmbedstoreError(f"{file} has a line that starts with {unknown[0]!r}, which is no class of {listing}.")
        found.images.append((image.stem, image, numbers))
    return found


def _description(location: Path) -> tuple[Path, dict[str, Any]]:
    """A label file holds only numbers, and the order of an index's classes need not be theirs."""
    near = (file for top in [location, *location.parents[:3]] for each in NAME_LISTS for file in sorted(top.glob(each)))
    for file in [location] if location.suffix.lower() in YAML else near:
        text = file.read_text("utf-8-sig", errors="replace")
        try:
            about = yaml.load(text, yaml.BaseLoader) if file.suffix.lower() in YAML else {"names": text.splitlines()}
        except yaml.YAMLError:
            continue
        if isinstance(about, dict) and "names" in about:
            return file, about
    if not location.is_dir():
        raise EmbedstoreError(f"{location} is not a YOLO data set's description: it has no list of names.")
    return location, {"names": range(100_000)}  # then they can only be the ids


def _of_splits(listing: Path, about: dict[str, Any]) -> Iterator[Path]:
    """Each split is one or more folders, or text files that list images. They start at `path`."""
    named = Path(about.get("path", ".")).expanduser()
    roots = [listing.parent / named, named.absolute(), listing.parent]
    for entry in (x for key in SPLITS if (some := about.get(key)) for x in ([some] if isinstance(some, str) else some)):
        if not isinstance(entry, str):
            raise EmbedstoreError(f"{listing} has {entry} where a split's folder or list of images was expected.")
        # Roboflow writes ../train/images for what lies beside the file.
        tries = (Path(os.path.normpath(root / each)) for root in roots for each in (entry, entry.removeprefix("../")))
        if place := next((each for each in tries if each.exists()), None):
            files = place.rglob("*") if place.is_dir() else _listed(place)
            yield from (file for file in files if named_as_image(file.name) and file.name[0] != ".")
        else:
            log.warning("%s names %s, which does not exist.", listing, entry)


def _listed(file: Path) -> Iterator[Path]:
    for line in map(typed_path, read_lines(str(file))):  # CVAT puts data/ before each
        tries = [file.parent / line, Path(line).absolute(), file.parent / line.removeprefix("data/")]
        yield Path(os.path.normpath(next((each for each in tries if each.exists()), tries[-1])))


def _of_label_files(folder: Path) -> list[Path]:
    """The images in the folders that the label files speak of. One that is not there has only its stem."""
    texts = [file for file in sorted(folder.rglob("*.txt")) if file.name != "classes.txt" and file.name[0] != "."]
    lists = [file for file in texts if file.stem.lower() in SPLITS and named_as_image(next(read_lines(str(file)), ""))]
    texts = [file for file in texts if "labels" in file.relative_to(folder).parts] or sorted({*texts} - {*lists})
    images = [_counterpart(file, "labels", "images") for file in texts]
    others = [file for home in {each.parent for each in [*images, *texts]} for file in home.glob("[!.]*")]
    others += [file for each in lists for file in _listed(each)]
    if not any(named_as_image(file.name) for file in others):  # their folder is not called images
        stems, tops = {file.stem for file in texts}, {file.parent.parent for file in texts}
        beside = [file for top in tops for file in top.glob("*/*") if named_as_image(file.name)]
        homes = {file.parent for file in beside if file.stem in stems}
        others += [file for file in beside if file.parent in homes and file.stem not in stems]
    known = [*images, *(file for file in others if named_as_image(file.name))]
    return sorted({_counterpart(file, "images", "labels").with_suffix(""): file for file in known}.values())


def _counterpart(file: Path, old: str, new: str) -> Path:
    return Path(f"/{new}/".join(file.as_posix().rsplit(f"/{old}/", 1)))
