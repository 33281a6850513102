"""predict and Classifier, each against the batch job."""

import csv
import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import MEMBERS, column, image_bytes, put, run, write_tar

from embedstore import Classifier, EmbedstoreError, build_prototypes, classify, info, label, predict, tag

NAMES = ["birds", "foxes", "elks"]


@pytest.fixture
def batch(photos, encode, store, tmp_path):
    encode(photos)
    build_prototypes(store=store, classes=NAMES, templates="bare", out=tmp_path / "index")
    classify(store, index=tmp_path / "index", out=tmp_path / "p.parquet")
    return pq.read_table(tmp_path / "p.parquet").sort_by("path")


def test_predict_gives_the_batch_jobs_answers_and_saves_what_it_prints(batch, photos, tiny_model, tmp_path):
    classes = [word for name in NAMES for word in ("--class", name)]
    options = ["--templates", "bare", "--model", tiny_model, "--format", "json", "--out", tmp_path / "a.csv"]
    printed = json.loads(run("predict", photos, *classes, *options, check=True).stdout)
    for name in ("path", "prediction"):
        assert [row[name] for row in printed] == batch[name].to_pylist()
    assert [row["probability"] for row in printed] == pytest.approx(batch["probability"].to_pylist(), abs=1e-3)
    with open(tmp_path / "a.csv") as saved:
        assert list(csv.DictReader(saved)) == [{key: str(value) for key, value in row.items()} for row in printed]


def test_other_classes_encode_no_image_again(photos, tiny_model, monkeypatch):
    predict(photos, classes=NAMES, templates="bare", model=tiny_model)
    monkeypatch.setattr("embedstore.models.image_encoder.ImageEncoder.embed", None)
    assert predict(photos, classes=["owl"], templates="bare", model=tiny_model)["prediction"].to_pylist() == ["owl"] * 3


def test_only_the_named_images_are_answered_for(batch, photos, store, tmp_path):
    index, shard = tmp_path / "index", write_tar(tmp_path / "a.tar", MEMBERS)
    assert predict(put(tmp_path / "new.jpg", 7), index=index, store=store)["path"].to_pylist() == ["new.jpg"]
    assert predict(photos / "birds", index=index, store=store)["path"].to_pylist() == ["hen.jpg", "owl.jpg"]
    assert predict(shard, index=index, store=store)["uri"].to_pylist() == [f"{shard}#{name}" for name in MEMBERS]
    (photos / "birds/owl.jpg").unlink()
    assert len(predict(photos, index=index, store=store)) == 2


def test_the_users_label_is_preferred_unless_told_not_to(batch, photos, store, tmp_path):
    mine = next(name for name in info(tmp_path / "index").classes if name != batch["prediction"][0].as_py())
    label(store, put(tmp_path / "l.csv", f"path,label\nbirds/hen.jpg,{mine}\nbirds/owl.jpg,(none)\n"))
    table = predict(photos, index=tmp_path / "index", store=store)
    assert table["prediction"].to_pylist() == [mine, None, batch["prediction"][2].as_py()]
    assert table["answered_by"].to_pylist() == ["user", "user", "model"]
    assert predict(photos, index=tmp_path / "index", store=store, user_labels=False)["prediction"].equals(
        batch["prediction"]
    )


@pytest.mark.parametrize("named", ["list.txt", ".", "photos/birds/hen.jpg"])
@pytest.mark.parametrize("changed", [False, True])
def test_predict_takes_no_row_from_its_source(named, changed, batch, photos, store, encode, tmp_path):
    put(tmp_path / "list.txt", "photos/birds/hen.jpg")
    put(photos / "birds/hen.jpg", 9) if changed else None
    before = column(store, "source"), column(store, "path")
    assert predict(tmp_path / named, index=tmp_path / "index", store=store)["path"][0].as_py().endswith("hen.jpg")
    assert (column(store, "source"), column(store, "path")) == before
    encode(tmp_path / "list.txt")
    assert "pruned" not in encode(put(tmp_path / "list.txt", "photos/birds/owl.jpg"), prune=True)


def test_classes_may_be_a_list(photos, tiny_model):
    options = {"templates": "bare", "model": tiny_model}
    assert predict(photos, classes=NAMES, **options).equals(predict(photos, classes=tuple(NAMES), **options))


def test_predict_looks_for_the_model_where_the_store_last_saw_it(photos, encode, store, tiny_model, tmp_path, caplog):
    encode(photos, model=(model := shutil.copytree(tiny_model, tmp_path / "old")))
    build_prototypes(store=store, classes=["owl"], templates="bare", out=tmp_path / "index")
    encode(put(tmp_path / "elk.jpg", 10), model=model.rename(tmp_path / "new"))
    assert len(predict(put(tmp_path / "yak.jpg", 11), index=tmp_path / "index", store=store)) == 1
    assert "only one class" in caplog.text


@pytest.mark.parametrize("options", [{}, {"index": "x", "classes": ["a"]}, {"index": ["a", "b"]}])
def test_either_an_index_or_classes(options, photos):
    with pytest.raises(EmbedstoreError, match=r"either --index|list of names"):
        predict(photos, **options)


def test_a_classifier_takes_any_kind_of_image_and_reports_a_bad_one_alone(batch, photos, tmp_path):
    hen = photos / "birds/hen.jpg"
    images = [
        hen,
        b"no image",
        str(hen),
        hen.read_bytes(),
        tmp_path / "gone.jpg",
        Image.open(hen),
        np.array(Image.open(hen)),
    ]
    classifier = Classifier(tmp_path / "index")
    rows = classifier.predict(images).to_pylist()
    assert [bool(row["error"]) for row in rows] == [False, True, False, False, True, False, False]
    for row in rows:
        expected = (
            (None, None, False) if row["error"] else (batch["prediction"][0].as_py(), batch["score"][0].as_py(), True)
        )
        assert (row["prediction"], row["score"], row["accepted"]) == pytest.approx(expected, abs=1e-4)
    assert (len(classifier.predict(hen)), len(classifier.predict([])), len(classifier.tag([]))) == (1, 0, 0)
    assert classifier.predict(io.BytesIO(hen.read_bytes())).equals(classifier.predict(hen))


def test_a_classifier_from_names_tags_as_the_job_does_from_several_threads(batch, photos, store, tiny_model, tmp_path):
    tag(store, index=tmp_path / "index", out=tmp_path / "t.parquet", min_probability=0.01)
    expected = pq.read_table(tmp_path / "t.parquet").sort_by("path").to_pylist() * 3
    classifier = Classifier(classes=NAMES, templates="bare", model=tiny_model)
    with ThreadPoolExecutor(4) as threads:
        found = threads.map(lambda n: classifier.tag(image_bytes(n % 3), min_probability=0.01).to_pylist()[0], range(9))
    for row, expected_row in zip(found, expected, strict=True):
        assert row["tags"] == expected_row["tags"]
        assert row["top_k"] == [pytest.approx(candidate, abs=1e-3) for candidate in expected_row["top_k"]]


def test_a_classifier_honours_a_threshold(batch, photos, tmp_path):
    from dataclasses import replace

    from embedstore.formats.index import read_index, write_index

    write_index(replace(read_index(tmp_path / "index"), min_probability=1, temperature=1), tmp_path / "sure")
    assert Classifier(tmp_path / "sure").predict(photos / "birds/hen.jpg")["accepted"].to_pylist() == [False]
