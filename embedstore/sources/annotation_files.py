"""Tells COCO, YOLO and Pascal VOC files apart, for the readers of true tags and of boxes."""

from pathlib import Path

from embedstore.errors import EmbedstoreError
from embedstore.sources.annotations import YAML_SUFFIXES, Annotations, parse_coco, read_yolo
from embedstore.sources.choices import read_json
from embedstore.sources.voc import is_image_set, read_voc

DARKNET_SUFFIXES = (".names", ".data")  # such a file stands for the YOLO data set in its folder


def read_annotations(file: str) -> list[Annotations]:
    """Reads COCO, YOLO or Pascal VOC files. Returns none for a table, or for Label Studio's JSON, which is a list."""
    path = Path(file)
    if path.suffix.lower() == ".json":
        data = read_json(file)
        return [parse_coco(data, file)] if isinstance(data, dict) else []
    if path.suffix.lower() == ".xml" or is_image_set(path):
        if voc := read_voc(path):
            return [voc]
        raise EmbedstoreError(f"{file} is not Pascal VOC, which has an <annotation> file for each image.")
    if not path.is_dir() and path.suffix.lower() not in (*YAML_SUFFIXES, *DARKNET_SUFFIXES):
        return []
    coco_sets = _read_coco_files(path)
    has_yolo_labels = any(path.rglob("labels/**/*.txt"))
    if coco_sets and not has_yolo_labels:
        return coco_sets
    if path.is_dir() and not has_yolo_labels and (voc := read_voc(path)):
        return [voc]
    return [read_yolo(path.parent if path.suffix in DARKNET_SUFFIXES else path)]


def _read_coco_files(folder: Path) -> list[Annotations]:
    """Reads the COCO files in a folder and in its subfolders one level down. Other JSON files are ignored."""
    annotation_sets = []
    for file in sorted([*folder.glob("*.json"), *folder.glob("*/*.json")]):
        data = read_json(str(file))
        if isinstance(data, dict) and "images" in data and "categories" in data:
            annotation_sets.append(parse_coco(data, str(file)))
    return annotation_sets
