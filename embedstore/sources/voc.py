"""Reads the objects that each image shows from Pascal VOC's XML files."""

from collections import Counter
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

from embedstore.errors import EmbedstoreError, first_line
from embedstore.sources.annotations import Annotations, Box, canvas_of, edges_of
from embedstore.sources.items import named_as_image
from embedstore.tables.reading import normalise_typed_path, read_lines

IMAGE_FOLDERS = ("JPEGImages", "images", "img")  # next to the folder of XML files


def is_image_set(file: Path) -> bool:
    """Returns whether a file is a list of a split's images, such as ImageSets/Main/val.txt."""
    return file.suffix == ".txt" and file.parent.parent.name == "ImageSets"


def read_voc(location: Path) -> Annotations | None:
    """Reads an XML file, an image set, or the XML files below a folder. Returns None if none of them is VOC's."""
    described = []  # each XML file, the file name that it gives, and its objects
    for file in _xml_files(location):
        root = _parse(file)
        if root.tag == "annotation":
            filename = normalise_typed_path(root.findtext("filename", "").strip())
            described.append((file, filename.rpartition("/")[2], _objects(root, file)))
    if not described:
        return None

    images_in = cache(_images_by_stem)
    uses = Counter((file.parent, filename) for file, filename, _ in described)
    annotations = Annotations({box.category: box.category for _, _, boxes in described for box in boxes})
    for file, filename, boxes in described:
        # Renaming an image and its XML file leaves the old name inside, so the XML file's own name comes first.
        stems = [file.stem]
        is_usable = bool(filename) and uses[file.parent, filename] == 1
        if is_usable:
            stems.append(Path(filename).stem)
        folders = [file.parent, *(file.parent.parent / name for name in IMAGE_FOLDERS)]
        nearby = [images_in(folder)[stem] for stem in stems for folder in folders if stem in images_in(folder)]
        stand_in = file.parent / (filename if is_usable else file.stem)
        image = nearby[0] if nearby else stand_in
        annotations.images.append((image.name, image, boxes))
    return annotations


def _xml_files(location: Path) -> list[Path]:
    if location.is_dir():
        return sorted(location.rglob("[!.]*.[xX][mM][lL]"))
    if not is_image_set(location):
        return [location]
    folder = location.parents[2] / "Annotations"
    return [folder / f"{line.split()[0]}.xml" for line in read_lines(str(location))]


def _parse(file: Path) -> ElementTree.Element:
    try:
        return ElementTree.parse(file).getroot()
    except (OSError, ValueError, ElementTree.ParseError) as error:
        raise EmbedstoreError(f"Cannot read {file} as Pascal VOC: {first_line(error)}.") from error


def _objects(root: ElementTree.Element, file: Path) -> list[Box]:
    """Returns the class and the box of each object. An object's parts, such as a person's hands, are not objects."""
    canvas = canvas_of(root.findtext("size/width"), root.findtext("size/height"))
    boxes = []
    for element in root.findall("object"):
        name = element.findtext("name", "").strip()
        if not name:
            raise EmbedstoreError(f"{file} has an <object> without a <name>.")
        corners = [element.findtext(f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax")]
        boxes.append(Box(name, edges_of(corners, "corners"), canvas))
    return boxes


def _images_by_stem(folder: Path) -> dict[str, Path]:
    return {file.stem: file for file in sorted(folder.glob("[!.]*")) if named_as_image(file.name)}
