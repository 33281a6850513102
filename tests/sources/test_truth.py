"""Truth files as other tools write them."""

import json
import shutil

import pyarrow as pa
import pytest
from support import SHARED, column, needs_shared, put

from embedstore import EmbedstoreError, label
from embedstore.sources.truth import TrueTags

CLASSES = {"0": "garbage truck", "1": "parachute"}


def tags_of(truth, rows):
    return truth.verdicts(truth.entries(rows))["tags"].to_pylist()


def shown(truth, source, classes=CLASSES):
    """The classes' names for each image below `source`, by its path."""
    files = sorted(source.rglob("*.jpg"))
    paths = [str(file.relative_to(source)) for file in files]
    opened = TrueTags(truth, classes)
    tags = tags_of(opened, pa.table({"uri": list(map(str, files)), "path": paths}))
    opened.report()
    return {path: each and [classes[key] for key in each] for path, each in zip(paths, tags, strict=True)}


def folder(root, stems):
    for n, stem in enumerate(stems):
        put(root / f"photos/{stem}.jpg", n)
    return root / "photos"


def coco(file, categories, images):
    data = {
        "images": [{"id": n, "file_name": name} for n, name in enumerate(images)],
        "categories": [{"id": key, "name": name} for key, name in categories.items()],
        "annotations": [{"image_id": n, "category_id": key} for n, keys in enumerate(images.values()) for key in keys],
    }
    return put(file, json.dumps(data))


def test_names_join_a_whole_file_or_numbers_do(tmp_path, caplog):
    put(tmp_path / "a.jpg", 0)
    assert shown(coco(tmp_path / "a.json", {1: "wheel", 2: "Garbage Truck"}, {"a.jpg": [1, 2]}), tmp_path) == {
        "a.jpg": ["garbage truck"]
    }
    assert "are ignored: 'wheel'" in caplog.text
    assert shown(coco(tmp_path / "a.json", {1: "Fallschirm"}, {"a.jpg": [1]}), tmp_path) == {"a.jpg": ["parachute"]}
    assert "numbers join them: 'Fallschirm = parachute'" in caplog.text


@pytest.mark.parametrize(
    "layout", ["{}/_annotations.json", "annotations/instances_{}.json", "annotations/{}_boxes.json", "{}/_classes.csv"]
)
def test_a_file_speaks_only_of_its_own_split(layout, tmp_path):
    root, names = tmp_path / "set", {"train": "garbage truck", "valid": "parachute"}
    for split, name in names.items():
        put(root / split / "1.jpg", 0)
        file = root / layout.format(split)
        put(file, f"filename,label\n1.jpg,{name}") if file.suffix == ".csv" else coco(file, {5: name}, {"1.jpg": [5]})
    assert shown(file, root) == {"train/1.jpg": None, "valid/1.jpg": ["parachute"]}
    assert shown(file, root / "train") == {"1.jpg": None}
    if file.suffix == ".json":
        expected = {f"{split}/1.jpg": [name] for split, name in names.items()}
        assert (
            shown(root, root)
            == shown(root, shutil.copytree(root, tmp_path.with_name(f"{tmp_path.name}-copy") / "x"))
            == expected
        )


@pytest.mark.parametrize("heading", ["path", "filename"])
def test_a_table_also_labels_a_copy_of_its_folder_but_not_a_namesake(heading, tmp_path):
    for name in ("monday", "tuesday"):
        put(tmp_path / name / "1.jpg", 0)
    file = put(tmp_path / "monday/l.csv", f"{heading},label\n1.jpg,parachute")
    assert shown(file, tmp_path / "tuesday") == {"1.jpg": ["parachute"]}
    both = pa.table({"uri": [f"{tmp_path}/{name}/1.jpg" for name in ("tuesday", "monday")], "path": ["1.jpg"] * 2})
    assert tags_of(TrueTags(file, CLASSES), both) == [None, ["1"]]


@pytest.mark.parametrize("truth", ["data.yaml", "coco.json", "labels"])
@pytest.mark.parametrize("is_linked", [True, False])
def test_the_images_may_lie_in_another_folder(truth, is_linked, tmp_path):
    photos = folder(tmp_path, "ab")
    put(tmp_path / "labels/a.txt", "1 .5 .5 .1 .1")
    put(tmp_path / "data.yaml", "val: images\nnames: [sky, parachute]")
    coco(tmp_path / "coco.json", {1: "parachute"}, {"a.jpg": [1], "b.jpg": []})
    if is_linked:
        (tmp_path / "images").symlink_to(photos)
    assert shown(tmp_path / truth, photos) == {"a.jpg": ["parachute"], "b.jpg": []}


@pytest.mark.parametrize(
    "splits", ["path: ../set\nval: images/val", "val: [../set/images/val]", "path: ../set\ntrain: list.txt", None]
)
def test_yolo_scores_an_image_without_a_label_file_as_showing_nothing(splits, tmp_path):
    for name in ("val/a.1.jpg", "val/empty.jpg", "unlisted/a.1.jpg"):
        put(tmp_path / "set/images" / name, 0)
    put(tmp_path / "set/labels/val/a.1.txt", "1 .5 .5 .1 .1\n")
    put(tmp_path / "set/list.txt", "./images/val/a.1.jpg\n./images/val/empty.jpg\n")
    file = put(
        tmp_path / ("config/data.yaml" if splits else "data.yaml"), f"{splits or ''}\nnames: [sky, garbage truck]"
    )
    expected = {"unlisted/a.1.jpg": None, "val/a.1.jpg": ["garbage truck"], "val/empty.jpg": []}
    assert shown(file if splits else tmp_path / "set/labels", tmp_path / "set/images") == expected


@pytest.mark.parametrize("named", ["", "obj.names"])
def test_cvats_export_without_its_images(named, tmp_path):
    export = put(tmp_path / "a/export/obj.names", "parachute\nsky\n").parent
    put(export / "train.txt", "data/obj_train_data/a.jpg\ndata/obj_train_data/b.jpg\n")
    put(export / "obj_train_data/a.txt", "0 .5 .5 .1 .1")
    photos = folder(tmp_path, "abc")
    assert shown(export / named, photos) == {"a.jpg": ["parachute"], "b.jpg": [], "c.jpg": None}


def test_a_confidence_of_zero_says_absent(tmp_path):
    photos = folder(tmp_path, "ab")
    file = put(tmp_path / "l.csv", "ImageID,Source,LabelName,Confidence\na,x,0,1\na,x,1,0\nb,x,1,0.0\n")
    assert shown(file, photos) == {"a.jpg": ["garbage truck"], "b.jpg": []}


UPLOADED, LOCAL = "/data/upload/3/5f0c2a9e-my_a1.jpg", "/data/local-files/?d=photos/b%20b.jpg"
BOTH = {"choices": ["parachute", "garbage truck"]}


def task(image, value, **more):
    return {"data": {"image": image}, "annotations": [{"result": [{"value": value}], **more}]}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.csv",
            f'id,choice,image\n1,parachute,{UPLOADED}\n2,"{json.dumps(BOTH).replace(chr(34), 2 * chr(34))}",{LOCAL}',
        ),
        (
            "a.json",
            [
                task(UPLOADED, {"rectanglelabels": ["parachute"], "x": 1}),
                task(LOCAL, BOTH),
                task("c.jpg", BOTH, was_cancelled=True),
            ],
        ),
        (
            "a.json",
            [{"id": 1, "image": UPLOADED, "choice": "parachute"}, {"image": LOCAL, "choice": BOTH}, {"image": "c.jpg"}],
        ),
    ],
    ids=["csv", "json", "json-min"],
)
def test_label_studios_exports(name, text, encode, store, tmp_path):
    photos = folder(tmp_path, ["my a(1)", "b b", "c"])
    file = put(tmp_path / name, text if isinstance(text, str) else json.dumps(text))
    assert shown(file, photos) == {"b b.jpg": BOTH["choices"], "c.jpg": None, "my a(1).jpg": ["parachute"]}
    encode(photos)
    with pytest.raises(EmbedstoreError, match=r"b%20b\.jpg several choices"):
        label(store, file)
    label(store, put(file, file.read_text().replace(', "garbage truck"', "").replace(', ""garbage truck""', "")))
    assert column(store, "label") == ["parachute", None, "parachute"]


@needs_shared
@pytest.mark.parametrize(
    ("truth", "source", "expected"),
    [
        ("coco-numbers/annotations.json", "coco-numbers/images", [["garbage truck"], ["parachute"]]),
        ("coco-splits", "coco-splits", [["garbage truck"], ["parachute"]]),
        ("yolo/config/data.yaml", "yolo/set", [["garbage truck"], ["parachute"], []]),
        ("label-studio/export.csv", "label-studio/images", [["garbage truck"], ["parachute"]]),
        ("open-images/labels.csv", "open-images/images", [["garbage truck"], ["parachute"]]),
    ],
)
def test_the_truth_from_the_field(truth, source, expected):
    classes = {"/m/01": "garbage truck", "/m/02": "parachute"} if "open" in truth else CLASSES
    assert list(shown(SHARED / "field/truth" / truth, SHARED / "field/truth" / source, classes).values()) == expected
