"""A detector's boxes as rows of a store."""

import io
import json
import logging

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageOps
from support import column, cosines, image_bytes, labels_of, picture, put, rows, vectors, work_of, write_zip

from embedstore import Embedder, EmbedstoreError, attach, build_prototypes, classify, export, label
from embedstore.formats.store.fragments import Rectangle
from embedstore.images.crops import MARGIN, CropSource
from embedstore.sources.boxes import BoxFile
from embedstore.sources.items import Item

SIZE = (200, 100)
CORNERS = "<xmin>20</xmin><ymin>10</ymin><xmax>70</xmax><ymax>50</ymax>"
COCO = {
    "images": [{"id": 7, "file_name": "a.png", "width": 400, "height": 200}],  # the image has been shrunk since
    "categories": [{"id": 3, "name": "fox"}],
    "annotations": [{"image_id": 7, "category_id": 3, "bbox": [40, 20, 100, 80], "score": 0.5}],
}


def megadetector(detections_by_file):
    images = [
        {"file": file, "detections": [{"category": "1", "conf": conf, "bbox": box} for conf, box in detections]}
        for file, detections in detections_by_file.items()
    ]
    return json.dumps({"images": [*images, {"file": "x.jpg", "failure": "?"}], "detection_categories": {"1": "fox"}})


@pytest.mark.parametrize(
    ("files", "confidence"),
    [
        ({"coco.json": json.dumps(COCO)}, 0.5),
        ({"md.json": megadetector({"images\\a.png": [(0.5, [0.1, 0.1, 0.25, 0.4])]})}, 0.5),
        ({"data.yaml": "names: [fox]\ntrain: images", "labels/a.txt": "0 0.225 0.3 0.25 0.4 0.5"}, 0.5),
        ({"data.yaml": "names: [fox]\ntrain: images", "labels/a.txt": "0 .1 .1 .35 .2 .2 .5"}, None),
        ({"xml/a.xml": f"<annotation><object><name>fox</name><bndbox>{CORNERS}</bndbox></object></annotation>"}, None),
        ({"t.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\na.png,200,100,fox,20,10,70,50"}, None),
        ({"t.csv": "path;x;y;w;h;label;score\na.png;0,1;0,1;0,25;0,4;fox;0,5"}, 0.5),
        ({"t.jsonl": '{"path": "a.png", "bbox": [20, 10, 50, 40], "category": "fox"}'}, None),
    ],
)
def test_every_format_gives_the_same_box(files, confidence, tmp_path):
    image = put(tmp_path / "images/a.png", image_bytes(1, SIZE, "PNG"))
    named, *_ = [put(tmp_path / name, text) for name, text in files.items()]
    [[box]] = BoxFile(named, as_labels=False).of([Item(str(image), str(image.parent), "a.png", 1, "")]).values()
    source = CropSource(image.read_bytes())
    assert source.inside(source.place(box.edges, box.canvas)) == (20, 10, 50, 40)
    assert (box.category, box.confidence) == ("fox", confidence)


@pytest.mark.parametrize(
    ("name", "text", "error"),
    [
        ("t.csv", "path,label\na.png,fox", "not a table of boxes"),
        ("t.csv", "path,x,y,w,h\na.png,1,2,wide,4", "numbers were expected"),
        ("results.json", "[]", "Expected COCO's or MegaDetector's"),
        ("md.json", '{"images": [{"detections": []}]}', "not MegaDetector's"),
    ],
)
def test_a_wrong_file_is_refused(name, text, error, tmp_path):
    with pytest.raises(EmbedstoreError, match=error):
        BoxFile(put(tmp_path / name, text), as_labels=False)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_a_box_finds_its_object_whether_or_not_its_tool_applied_the_rotation(orientation):
    image = Image.new("RGB", SIZE)
    image.paste("white", (20, 10, 70, 50))
    image.getexif()[274] = orientation
    image.save(buffer := io.BytesIO(), "PNG", exif=image.getexif())
    left, top, right, bottom = edges = ImageOps.exif_transpose(Image.open(buffer)).getbbox()
    source = CropSource(buffer.getvalue())
    for drawn, canvas in [((20, 10, 70, 50), SIZE), (edges, SIZE[::-1]), (edges, None)]:
        assert source.inside(source.place(drawn, canvas)) == (left, top, right - left, bottom - top)
    assert source.crop(Rectangle(left, top, right - left, bottom - top)).pixels.min() == 255


def test_boxes_take_the_place_of_their_image(encode, store, tiny_model, tmp_path, caplog):
    folder = tmp_path / "traps"
    for seed, name in enumerate(["a.png", "empty.png"]):
        put(folder / name, image_bytes(seed, SIZE, "PNG"))
    archive = write_zip(tmp_path / "more.zip", {"z.png": image_bytes(2, SIZE, "PNG")})
    encode(folder, archive)
    label(store, pa.table({"path": ["a.png"], "label": ["den"]}))
    attach(store, pa.table({"path": ["a.png"], "category": ["mine"]}))

    first, beyond, outside, faint = [0.1, 0.2, 0.25, 0.4], [0.5, 0.5, 0.9, 0.2], [1.5, 0, 0.1, 0.1], [0, 0, 0.5, 0.5]
    detections = {"a.png": [(0.9, first), (0.3, first), (0.8, beyond), (0.7, outside), (0.01, faint)], "empty.png": []}
    boxes = put(tmp_path / "md.json", megadetector(detections | {"z.png": [(0.6, first)]}))
    with caplog.at_level(logging.INFO):
        assert encode(folder, archive, boxes=boxes, min_confidence=0.1) == {"encoded": 3, "unchanged": 1}
    for said in ("1 boxes lie outside", "1 boxes reach beyond", "1 boxes have the same edges", "1 boxes of"):
        assert said in caplog.text
    work = {
        "a.png#xywh=100,50,100,20": ("den", "mine", "fox", 0.8),
        "a.png#xywh=20,20,50,40": ("den", "mine", "fox", 0.9),
        "empty.png": (None, None, None, None),
        "z.png#xywh=20,20,50,40": (None, None, "fox", 0.6),
    }
    assert work_of(store, "label", "category", "box_category", "confidence") == work
    assert (rows(store)[1]["width"], rows(store)[1]["height"]) == (50, 40)
    x_margin, y_margin = round(50 * MARGIN), round(40 * MARGIN)
    crop = picture(0, SIZE).crop((20 - x_margin, 20 - y_margin, 70 + x_margin, 60 + y_margin))
    assert cosines(vectors(store)[1], Embedder(tiny_model).images(crop)[0]) > 0.99999

    assert encode(folder, archive, boxes=boxes, min_confidence=0.1) == {"unchanged": 4}
    (folder / "a.png").touch()
    assert encode(folder, archive, prune=True) == {"unchanged": 2, "reused": 2}  # the boxes stay without their file
    assert work_of(store, "label", "category", "box_category", "confidence") == work

    build_prototypes(store=store, classes=["fox"], templates="bare", out=tmp_path / "index")
    classify(store, index=tmp_path / "index", out=tmp_path / "p.parquet", where="confidence > 0.85")
    export(tmp_path / "p.parquet", folders=tmp_path / "crops", link=True)
    [file] = tmp_path.glob("crops/fox/*")
    assert file.name == "a_20_20_50_40.png"
    assert np.array_equal(Image.open(file), picture(0, SIZE).crop((20, 20, 70, 60)))

    put(boxes, megadetector({"a.png": [], "z.png": [(0.6, first), (0.5, faint)]}))
    encode(folder, archive, boxes=boxes, labels="boxes")
    expected = {"a.png": "den", "empty.png": None, "z.png#xywh=0,0,100,50": "fox", "z.png#xywh=20,20,50,40": "fox"}
    assert labels_of(store) == expected and not column(store, "uri", "failures")
    with pytest.raises(EmbedstoreError, match="names no image of the sources"):
        encode(folder, boxes=put(boxes, megadetector({"other.png": []})))
