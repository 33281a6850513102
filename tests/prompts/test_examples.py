"""Classes that are defined by a description or by example images."""

import hashlib

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import make_store, prototypes, put, unit

from embedstore import EmbedstoreError, build_prototypes, calibrate, classify, export, refine, tag
from embedstore.cli import run
from embedstore.formats.index import read_index
from embedstore.models.checkpoint import open_checkpoint
from embedstore.models.image_encoder import ImageEncoder


def test_a_description_shapes_the_prototype_and_is_not_exported(encode, photos, store, tmp_path, caplog):
    encode(photos)
    table = 'id,name,description\nA,hen,a brown bird\nB,fox,\nC,7,an owl\nD,fox,"a jar, not a hen"\n'
    build_prototypes(store=store, classes=put(tmp_path / "c.csv", table), templates="single", out=tmp_path / "index")
    names = ["hen|a brown bird", "fox", "an owl", "a jar|fox"]
    build_prototypes(store=store, classes=names, templates="single", out=tmp_path / "names")
    assert prototypes(tmp_path / "index") == pytest.approx(prototypes(tmp_path / "names"), abs=1e-6)
    assert "only a number" not in caplog.text

    classify(store, index=tmp_path / "index", out=tmp_path / "p.parquet")
    export(tmp_path / "p.parquet", out=tmp_path / "p.csv")
    assert read_index(tmp_path / "index").class_names == {"A": "hen", "B": "fox", "C": "7", "D": "fox"}
    assert "brown" not in (tmp_path / "p.csv").read_text()

    build_prototypes(store=store, classes=tmp_path / "index", out=tmp_path / "rebuilt")
    assert prototypes(tmp_path / "rebuilt") == pytest.approx(prototypes(tmp_path / "names"), abs=1e-6)


class Kinds:
    """A store of 40 images of each of four kinds. The model gives an example the next vector of its folder's kind."""

    def __init__(self, root, model, monkeypatch):
        space = open_checkpoint(str(model)).space
        random = np.random.default_rng(0)
        centres = unit(random.normal(size=(4, space.dimension))) + unit(random.normal(size=(1, space.dimension)))
        self.root = root
        self.kinds = np.arange(160) // 40
        self.draw = lambda kinds: unit(centres[kinds] + random.normal(0, 0.04, (len(kinds), space.dimension)))
        self.store = make_store(root / "store", self.draw(self.kinds), space=space)
        kinds_in_order = iter([0, 1] * 9)
        embed = ImageEncoder.embed

        def embed_as_next_kind(encoder, pixels):
            embedded = embed(encoder, pixels)
            embedded.vectors[:] = self.draw([next(kinds_in_order)] * len(pixels))
            return embedded

        monkeypatch.setattr(ImageEncoder, "embed", embed_as_next_kind)
        for seed, name in enumerate(["Fido/1.jpg", "Fido/2.jpg", "Fido/3.jpg", "Rex/1.jpg"]):
            put(root / "examples" / name, seed)

    def build(self, **options):
        options = {"store": self.store, "examples": self.root / "examples", "templates": "bare"} | options
        return build_prototypes(out=self.root / "index", **options)

    def answers(self, job=classify, index="index"):
        job(self.store, index=self.root / index, out=self.root / "answers.parquet")
        return pq.read_table(self.root / "answers.parquet").to_pydict()


@pytest.fixture
def kinds(tmp_path, tiny_model, monkeypatch):
    return Kinds(tmp_path, tiny_model, monkeypatch)


def test_examples_alone_define_classes_for_classify_tag_and_allow_none(kinds):
    assert kinds.build(allow_none=True).examples == 4
    answers = kinds.answers()
    assert answers["prediction"][:80] == ["Fido"] * 40 + ["Rex"] * 40
    assert answers["accepted"] == [True] * 80 + [False] * 80
    assert kinds.answers(tag)["tags"] == [["Fido"]] * 40 + [["Rex"]] * 40 + [[]] * 80


def test_an_index_of_examples_with_allow_none_can_be_built_again(kinds):
    kinds.build(allow_none=True)
    kinds.build(classes=kinds.root / "index")
    assert kinds.answers()["accepted"] == [True] * 80 + [False] * 80


def test_calibrate_leaves_the_examples_out_even_after_refine_has_had_their_labels(encode, photos, store, tmp_path):
    put(photos / "foxes/cub.jpg", 3)
    encode(photos, labels="folders")
    example = put(tmp_path / "foxes/fox.jpg", (photos / "foxes/fox.jpg").read_bytes())
    index = tmp_path / "index"
    build_prototypes(store=store, classes=["birds"], examples=example.parent, templates="bare", out=index)
    assert refine(store, index=index, store_labels=True, out=index).labelled == 4
    assert calibrate(store, index=index, min_probability=0.5, out=index).rows == 3
    assert hashlib.sha256(example.read_bytes()).hexdigest() not in read_index(index).calibrated_on


def test_they_compete_with_named_classes_and_take_their_names_from_the_table(kinds, caplog):
    table = put(kinds.root / "c.csv", "id,name\n1,hen\n2,fido\n3,not an owl\n")
    kinds.build(classes=table)
    index = read_index(kinds.root / "index")
    assert index.class_names == {"1": "hen", "2": "fido", "3": "not an owl", "Rex": "Rex"}
    assert index.ids[min(index.complements)] == "3"
    refine(kinds.store, index=kinds.root / "index", out=kinds.root / "refined")
    for name in ("index", "refined"):
        predictions = kinds.answers(index=name)["prediction"]
        assert predictions[:80] == ["2"] * 40 + ["Rex"] * 40
        assert set(predictions[80:]) <= {"1", "3"}
    assert "earlier release" not in caplog.text


def test_two_classes_of_examples_need_no_store(kinds, tiny_model):
    kinds.build(store=None, model=tiny_model)
    assert kinds.answers()["prediction"][:80] == ["Fido"] * 40 + ["Rex"] * 40


def test_a_folder_of_images_is_one_class_and_its_stored_images_are_not_scored(encode, photos, store, tmp_path, caplog):
    encode(photos)
    put(photos / "foxes/broken.jpg", b"no image")
    index = tmp_path / "index"
    command = ["build-prototypes", "--store", store, "--examples", photos / "foxes", "--class", "bird", "--out", index]
    for _ in range(2):  # the index holds nothing that a second build would lose
        assert run([*map(str, command), "--templates", "bare"]) == 0
    assert "broken.jpg" in caplog.text
    assert read_index(index).refined_on == {hashlib.sha256((photos / "foxes/fox.jpg").read_bytes()).hexdigest()}
    classify(store, index=index, out=tmp_path / "p.parquet")
    rows = pq.read_table(tmp_path / "p.parquet").sort_by("path")
    assert rows["used_for_fit"].to_pylist() == [False, False, True]
    assert rows["prediction"][2].as_py() == "foxes"


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"a/notes.txt": "text"}, {}, "no image in"),
        ({"a/1.jpg": 0}, {}, "--store"),
        ({"a/1.jpg": 0, "b/1.jpg": 1}, {"classes": ["hen"]}, "--store"),
        ({"a/1.jpg": 0, "b/1.jpg": 0}, {}, "same examples"),
        ({"a/1.jpg": 0, "b/1.jpg": b"broken"}, {}, "No example of 'b'"),
        ({"a/1.jpg": 0, "a/b/1.jpg": 1}, {"tree": True}, "classes below it"),
        ({}, {}, "not a folder"),
    ],
)
def test_examples_that_define_nothing_are_refused(files, options, message, tiny_model, tmp_path):
    for name, content in files.items():
        put(tmp_path / "examples" / name, content)
    with pytest.raises(EmbedstoreError, match=message):
        build_prototypes(examples=tmp_path / "examples", model=tiny_model, out=tmp_path / "index", **options)
    assert not (tmp_path / "index").exists()
