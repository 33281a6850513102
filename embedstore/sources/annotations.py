"""Which classes each image shows, from the files of object detection: COCO's JSON and YOLO's text files."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from embedstore.errors import EmbedstoreError, first_line
from embedstore.files.locations import storage_for
from embedstore.files.tables import read_lines

Annotated = tuple[str, list[tuple[str, ...]]]  # an image's name, and for each tag the names that it goes by

NAME_LISTS = ("classes.txt", "obj.names", "*.yaml", "*.yml")


def coco(file: str) -> Iterator[Annotated]:
    try:
        data = json.loads(storage_for(file).read(file))
        names = {each["id"]: (str(each["name"]), str(each["id"])) for each in data["categories"]}
        images: dict[Any, Annotated] = {each["id"]: (str(each["file_name"]), []) for each in data["images"]}
        for each in data["annotations"]:
            images[each["image_id"]][1].append(names[each["category_id"]])
    except OSError as error:
        raise EmbedstoreError(f"Cannot read {file}: {first_line(error)}.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise EmbedstoreError(
            f"{file} is not COCO JSON with images, annotations and categories ({type(error).__name__}: {error})."
        ) from None
    yield from images.values()


def yolo(location: Path) -> Iterator[Annotated]:
    """`location` is the data set's .yaml, or a folder with label files in or below it."""
    folder = location if location.is_dir() else location.parent
    listing, names = _class_names(location)
    texts = [file for file in sorted(folder.rglob("*.txt")) if file.name != "classes.txt" and file.name[0] != "."]
    files = [file for file in texts if "labels" in file.relative_to(folder).parts] or texts
    stems = Counter(file.stem for file in files)
    for file in files:
        numbers = [line.split()[0] for line in read_lines(str(file))]
        if unknown := [number for number in numbers if number not in names]:
            raise EmbedstoreError(f"{file} has a line that starts with {unknown[0]!r}, which is no class of {listing}.")
        beside = "/images/".join(file.with_suffix("").as_posix().rsplit("/labels/", 1))
        yield file.stem if stems[file.stem] == 1 else beside, [(names[number], number) for number in numbers]


def _class_names(location: Path) -> tuple[Path | str, dict[str, str]]:
    """A label file holds only numbers, and the order of an index's classes need not be theirs."""
    folders = [location, *location.parents[:3]]
    near = (file for folder in folders for pattern in NAME_LISTS for file in sorted(folder.glob(pattern)))
    for file in near if location.is_dir() else [location]:
        lines = file.read_text("utf-8-sig", errors="replace")
        try:
            names = (
                yaml.load(lines, yaml.BaseLoader)["names"] if file.suffix in (".yaml", ".yml") else lines.splitlines()
            )
        except (yaml.YAMLError, KeyError, TypeError):
            continue
        numbered = names.items() if isinstance(names, dict) else enumerate(names)
        return file, {str(number): str(name).strip() for number, name in numbered}
    if not location.is_dir():
        raise EmbedstoreError(f"{location} is not a YOLO data set's description: it has no list of names.")
    return "any list", {str(number): str(number) for number in range(100_000)}  # then they can only be the ids
