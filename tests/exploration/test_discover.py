import numpy as np
import pyarrow.parquet as pq
import pytest
from support import make_store, picture, put, unit

from embedstore import Embedder, EmbedstoreError, attach, classify, discover, duplicates, info, refine, sql, tag
from embedstore.cli import run
from embedstore.exploration.clusters import cluster_centres
from embedstore.formats.index import read_index
from embedstore.formats.matching import ClassMatcher
from embedstore.models.checkpoint import open_checkpoint

NAMES = ["owl", "fox", "hen", "elk"]


@pytest.mark.parametrize("count", [3, 12, 40])
def test_the_number_of_groups_is_found(count):
    random, truth = np.random.default_rng(0), np.arange(800) % count
    vectors = unit(unit(random.normal(size=(count, 64)))[truth] + random.normal(0, 0.06, (800, 64)))
    groups = (vectors @ cluster_centres(vectors, None).T).argmax(1)
    assert len(set(groups)) == len(set(zip(groups, truth, strict=True))) == count


def test_groups_are_named_used_renamed_and_merged(tiny_model, tmp_path):
    texts, truth = Embedder(tiny_model).texts([f"a photo of a {x}" for x in NAMES]), np.repeat([0, 1, 2], [60, 40, 20])
    vectors = unit(unit(texts - texts.mean(0))[truth] + np.random.default_rng(0).normal(0, 0.02, (120, texts.shape[1])))
    store, out = (
        make_store(tmp_path / "store", vectors, space=open_checkpoint(str(tiny_model)).space),
        tmp_path / "groups",
    )
    words = put(tmp_path / "words.txt", "\ufeff" + "\r\n".join([*NAMES, "", "owl"]))

    def answers():
        classify(store, index=out, out=tmp_path / "p.parquet")
        return pq.read_table(tmp_path / "p.parquet")["prediction"].to_pylist()

    found = discover(store, out=out, vocabulary=words, html=tmp_path / "groups.html")
    assert (found["name"].to_pylist(), found["images"].to_pylist()) == (NAMES[:3], [60, 40, 20])
    assert found == discover(store, out=out, vocabulary=words) and answers() == [NAMES[n] for n in truth]
    assert "fox <small>40 images, 33%</small></h2>" in (tmp_path / "groups.html").read_text()
    discover(store, index=out, rename=["Owl=bird", "hen=bird"], out=out)
    assert answers() == [["bird", "fox", "bird"][n] for n in truth]
    assert refine(store, index=out, out=tmp_path / "refined").changed == 0
    with pytest.raises(EmbedstoreError, match="cannot be tags"):
        tag(store, index=out, out=tmp_path / "t.parquet")
    with pytest.raises(EmbedstoreError, match="OLD is one of 'bird'"):
        discover(store, index=out, rename=["cat=dog"], out=out)
    assert ClassMatcher(read_index(out).class_names)("hen") == "bird"
    with pytest.raises(EmbedstoreError, match="your names for the groups 'bird'"):
        discover(store, out=out, rename=["fox=dog"])
    put(words, "cat\nCat\ncat 2")
    found = discover(store, out=out, count=6, vocabulary=words, where="path < '000060'", overwrite=True)
    assert sum(found["images"].to_pylist()) == 60 and len({name.lower() for name in info(out).classes}) == 6


def test_copies_count_toward_a_groups_size(encode, photos, store, tmp_path):
    for n in range(9):
        put(photos / f"{n}.jpg", 0)
    encode(photos)
    found = discover(store, out=tmp_path / "groups", count=3, vocabulary=put(tmp_path / "words.txt", "a\nb\nc"))
    assert sorted(found["images"].to_pylist()) == [1, 1, 10]


def test_the_copies_can_be_left_out_of_any_command(encode, photos, store, tmp_path, capsys):
    put(photos / "copy.jpg", 0)
    put(photos / "a copy.jpg", 1)
    picture(5, (30, 20)).save(photos / "other.png")
    encode(photos, labels=put(tmp_path / "labels.csv", "path,label\ncopy.jpg,hen\n"))
    assert [row["path"] for row in duplicates(store, threshold=1).to_pylist() if row["keep"]] == [
        "a copy.jpg",
        "copy.jpg",
    ]
    run(["duplicates", str(store), "--threshold", "1", "--format", "csv"])
    assert attach(store, put(tmp_path / "copies.csv", capsys.readouterr().out)).columns == ["keep"]
    kept = sql("SELECT path FROM embeddings WHERE keep ORDER BY 1", store=store)[0].to_pylist()
    assert kept == ["a copy.jpg", "copy.jpg", "foxes/fox.jpg", "other.png"]
    attach(store, put(tmp_path / "none.csv", (tmp_path / "copies.csv").read_text().splitlines()[0]))
    assert sql("SELECT bool_and(keep) FROM embeddings", store=store)[0].to_pylist() == [True]
