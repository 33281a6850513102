"""What a released version stored still opens and grows, and what was written against it still runs.

The released code is taken from git and run, so nothing here can drift together with today's code.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny_models
from examples import run_python_examples, run_tutorial
from PIL import Image
from support import (
    ROOT,
    column,
    cosines,
    counts,
    image_bytes,
    labels_of,
    picture,
    put,
    vectors,
    work_of,
    write_tar,
    write_unflagged_zip,
)

import embedstore

FIRST, SECOND, THIRD = "3342027", "25e77bd", "1761b79"
SCRIPT = """
import json, embedstore
assert embedstore.__file__.startswith(RELEASED_CODE)
embedstore.encode_images(["photos", "a.tar", "a.zip"], out="store", model="model", labels="fix.csv")
embedstore.encode_images("photos", out="store", labels="folders")
embedstore.build_prototypes(store="store", templates="bare", out="index")
embedstore.classify("store", index="index", out="predictions.parquet")
embedstore.encode_images("photos", out="misread", model="rescaled")
embedstore.train("pairs", captions="captions.csv", out="trained", epochs=1, freeze_backbones=True,
                 image_backbone="image", text_backbone="text")
embedstore.encode_images("pairs", out="trained-store", model="trained")

if hasattr(embedstore, "tag"):
    if hasattr(embedstore, "attach"):
        from embedstore.formats.store.inbox import Correction, post

        embedstore.encode_images("list.csv", out="columns", model="model")
        embedstore.attach("columns", "prices.csv", drop=["secret"])
        embedstore.classify("columns", index="index", out="columns.parquet")
    else:
        from embedstore.formats.store.corrections import Correction, post

    embedstore.label("store", "mine.csv")
    embedstore.refine("store", index="index", out="refined", store_labels=True)
    embedstore.tag("store", index="refined", out="tags.parquet")
    embedstore.export("predictions.parquet", out="answers.csv")
    embedstore.export("tags.parquet", out="tags.jsonl")
    embedstore.build_search("trained-store")
    uri = embedstore.sql("FROM embeddings", store="trained-store")["uri"][0].as_py()
    post("trained-store", [Correction(uri, "", "x")])

top1 = embedstore.evaluate("predictions.parquet").overall["top1"][0].as_py()
json.dump({"top1": top1}, open("released.json", "w"))
"""


@pytest.fixture(scope="module", params=[FIRST, SECOND, THIRD])
def release(request):
    return request.param


@pytest.fixture(scope="module")
def written(release, tmp_path_factory, tiny_model):
    code, work = tmp_path_factory.mktemp("released"), tmp_path_factory.mktemp("written")
    archive = subprocess.run(["git", "archive", release, "embedstore"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(code, filter="data")

    for seed, name in enumerate(["birds/hen.jpg", "birds/owl.jpg", unicodedata.normalize("NFD", "füchse/fox.jpg")]):
        put(work / "photos" / name, seed)
    Image.fromarray(np.asarray(picture(0))[..., 0].astype(np.uint16) << 2).save(work / "photos/birds/deep.png")
    write_tar(work / "a.tar", {"1.jpg": image_bytes(11), "1.cls": b"7"})
    write_unflagged_zip(work / "a.zip", "Müllwagen/a.jpg", image_bytes(12))
    put(work / "fix.csv", "path,label\n1.jpg,birds")
    put(work / "mine.csv", "path,label\nbirds/owl.jpg,birds")
    put(work / "list.csv", "path,price,stock,secret\npairs/0.jpg,1,1,x\npairs/1.jpg,2,2,x")
    put(work / "prices.csv", "path,price,updated\npairs/0.jpg,10,in May")
    shutil.copytree(tiny_model, work / "model")
    config = shutil.copytree(tiny_model, work / "rescaled") / "preprocessor_config.json"
    put(config, json.dumps(json.loads(config.read_text()) | {"rescale_factor": 0.01}))
    put(
        work / "captions.csv",
        "path,caption\n" + "".join(f"{put(work / f'pairs/{n}.jpg', n).name},blob {n}\n" for n in range(12)),
    )
    tiny_models.timm_backbone(work / "image")
    tiny_models.text_backbone(work / "text")

    environment = os.environ | {"PYTHONPATH": str(code), "EMBEDSTORE_CACHE": str(code / "cache")}
    subprocess.run(
        [sys.executable, "-c", f"RELEASED_CODE = {str(code)!r}{SCRIPT}"], cwd=work, env=environment, check=True
    )
    return work


@pytest.fixture
def released(written, monkeypatch):
    monkeypatch.chdir(written)
    return json.loads((written / "released.json").read_text())


@pytest.mark.parametrize("example", [run_tutorial, run_python_examples])
def test_the_last_releases_examples_still_run(example, new_user, capsys):
    def page(name):
        shown = subprocess.run(["git", "show", f"{THIRD}:{name}"], cwd=ROOT, capture_output=True, text=True)
        return shown.stdout or pytest.skip("needs the git history")

    example(page, capsys)


def test_a_released_index_and_predictions_give_the_same_answers(release, released, tmp_path):
    embedstore.classify("store", index="index", out=tmp_path / "now.parquet")
    assert (
        embedstore.evaluate(["predictions.parquet", tmp_path / "now.parquet"]).overall["top1"].to_pylist()
        == [released["top1"]] * 2
    )
    by_folders, wagon = embedstore.evaluate("predictions.parquet", labels="folders"), {FIRST: "M├╝llwagen"}
    assert by_folders.unknown_labels == {wagon.get(release, "Müllwagen"): 1}
    assert by_folders.classes["count"].to_pylist() == [4, 1]  # the accent of füchse is matched
    np.testing.assert_allclose(
        *(pq.read_table(file)["score"] for file in ("predictions.parquet", tmp_path / "now.parquet")), atol=1e-6
    )


def test_a_released_store_grows_and_keeps_its_labels(release, released, store, tmp_path):
    shutil.copytree("store", store)
    assert embedstore.encode_images("photos", out=store, labels="folders").unchanged == (3 if release == FIRST else 4)
    manifest = f"path,label\n{os.path.abspath('photos')}/birds/hen.jpg,other"
    embedstore.encode_images(put(tmp_path / "list.csv", manifest), out=store)
    assert "other" not in column(store, "label")
    for container in ("a.tar", "a.zip"):
        os.utime(container, (1, 1))
    summary = embedstore.encode_images(["a.tar", "a.zip", put(tmp_path / "new.jpg", 20)], out=store)
    assert counts(summary) == {"encoded": 1, "reused": 2}
    assert (len(column(store, "uri")), labels_of(store)["1.jpg"], labels_of(store)["Müllwagen/a.jpg"]) == (
        7,
        "birds",
        None,
    )
    assert embedstore.verify(store).faults == {}


def test_all_that_the_second_release_added_still_opens(release, released, tmp_path):
    if release == FIRST:
        pytest.skip("it had none of these")
    embedstore.tag("store", index="refined", out=tmp_path / "tags.parquet")
    assert pq.read_table(tmp_path / "tags.parquet")["label"].equals(pq.read_table("tags.parquet")["label"])
    assert embedstore.evaluate("tags.parquet").overall["count"].to_pylist() == [5]
    assert embedstore.refine("store", index="refined", out=tmp_path / "again").labelled == 5
    about = embedstore.info("trained-store")
    assert (about.search.indexed, about.labels) == (12, {"x": 1})
    assert embedstore.search("trained-store", image="pairs/3.jpg")["path"][0].as_py() == "3.jpg"
    for answers, table in (("predictions.parquet", "answers.csv"), ("tags.parquet", "tags.jsonl")):
        before = Path(table).read_bytes()
        embedstore.export(answers, out=table)  # its own earlier output, which needs no --overwrite
        assert Path(table).read_bytes() == before


def test_released_columns_keep_their_rank_and_get_a_history(release, released, store, tmp_path):
    if release != THIRD:
        pytest.skip("it had no columns")
    shutil.copytree("columns", store)
    put(Path("list.csv"), "path,price,stock,secret\npairs/0.jpg,5,5,y\npairs/1.jpg,6,6,y")
    embedstore.encode_images("list.csv", out=store)
    assert list(work_of(store, "price", "stock", "secret").values()) == [(10, 5, None), (2, 6, None)]
    embedstore.undo(store)
    assert list(work_of(store, "stock").values()) == [1, 2]


def test_a_released_store_gets_updated_and_keeps_the_users_column_of_that_name(release, released, store, tmp_path):
    if release != THIRD:
        pytest.skip("it had no columns")
    shutil.copytree("columns", store)
    query = "SELECT updated_user FROM embeddings WHERE updated = added ORDER BY path"
    assert embedstore.sql(query, store=store)[0].to_pylist() == ["in May", None]
    embedstore.attach(store, drop=["stock"])  # any write
    in_the_files = work_of(store, "updated_user", "updated", "added").values()
    assert [own for own, updated, added in in_the_files if added and updated == added] == ["in May", None]
    embedstore.export("columns.parquet", out=tmp_path / "answers.csv")
    assert "in May" in (tmp_path / "answers.csv").read_text()


def test_released_predictions_are_replaced_with_a_copy_kept(released, tmp_path):
    shutil.copy("predictions.parquet", tmp_path)
    embedstore.classify("store", index="index", out=tmp_path / "predictions.parquet")
    (copy,) = tmp_path.glob("predictions.*.parquet")
    assert copy.read_bytes() == Path("predictions.parquet").read_bytes()


def test_the_next_run_encodes_the_misread_pictures_again_and_only_once(release, released, store):
    if release != FIRST:
        pytest.skip("only the first release misread these")
    shutil.copytree("store", store)
    embedstore.label(store, "mine.csv")  # which respells the zip's member
    before = dict(zip(column(store, "path"), vectors(store), strict=True))
    assert counts(embedstore.encode_images("photos", out=store)) == {"encoded": 1, "unchanged": 3}
    assert counts(embedstore.encode_images("photos", out=store)) == {"unchanged": 4}
    assert [
        path for path, now in zip(column(store, "path"), vectors(store), strict=True) if (now != before[path]).any()
    ] == ["birds/deep.png"]
    assert labels_of(store)["birds/deep.png"] == "birds"


def test_a_store_of_a_misread_model_is_usable_and_says_how_to_grow(release, released, tmp_path):
    if release != FIRST:
        pytest.skip("only the first release misread it")
    embedstore.build_prototypes(store="misread", classes=["owl"], templates="bare", out=tmp_path / "index")
    assert embedstore.classify("misread", index=tmp_path / "index", out=tmp_path / "p.parquet").images == 4
    with pytest.raises(embedstore.SpaceMismatch, match="into a new store"):
        embedstore.encode_images(put(tmp_path / "new.jpg", 20), out="misread")


def test_a_released_trained_model_gives_the_same_vectors(released, store):
    embedstore.encode_images("pairs", out=store, model="trained")
    assert embedstore.info(store).space_id == embedstore.info("trained-store").space_id
    assert cosines(vectors(store), vectors("trained-store")).min() > 0.999
