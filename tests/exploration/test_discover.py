import numpy as np
import pyarrow.parquet as pq
import pytest
from support import make_store, picture, put, unit

from embedstore import Embedder, EmbedstoreError, attach, classify, discover, duplicates, info, refine, sql, tag
from embedstore.cli import run
from embedstore.exploration.clusters import cluster
from embedstore.exploration.naming import keywords_of, name_groups, vote_shares
from embedstore.formats.index import read_index
from embedstore.formats.matching import ClassMatcher
from embedstore.models.checkpoint import open_checkpoint

NAMES = ["owl", "fox", "hen", "elk"]


@pytest.mark.parametrize("count", [3, 12, 40])
def test_the_number_of_groups_is_found(count):
    random, truth = np.random.default_rng(0), np.arange(800) % count
    vectors = unit(unit(random.normal(size=(count, 64)))[truth] + random.normal(0, 0.06, (800, 64)))
    centres, groups = cluster(vectors, None)
    assert groups.tolist() == (vectors @ centres.T).argmax(1).tolist()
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

    nothing = discover(store, out=tmp_path / "none", where="false", html=tmp_path / "none.html")
    assert nothing == found[:0] and not list(tmp_path.glob("none*"))
    one = discover(store, index=out, out=tmp_path / "one", where="path = '000000.jpg'")
    assert sorted(one["images"].to_pylist()) == [0, 0, 0, 0, 0, 1]


def test_groups_that_stand_apart_within_two_families_are_not_merged():
    random, truth = np.random.default_rng(0), np.arange(600) % 30
    families, kinds = unit(random.normal(size=(2, 64))), unit(random.normal(size=(30, 64)))
    vectors = unit(0.8 * families[truth % 2] + kinds[truth] + random.normal(0, 0.12, (600, 64)))
    _, groups = cluster(vectors, None)
    assert len(set(groups)) <= 45
    assert all(len(set(truth[groups == group])) == 1 for group in set(groups))


def test_a_groups_words_are_those_of_its_images():
    words = ["dog", "wolf", "jar", "glass bottle", "tin can", "fox"]
    axes = np.eye(6, dtype=np.float32)
    word_vectors = unit(axes + 0.9 * axes[0] * np.isin(words, ["wolf", "fox"])[:, None])
    vectors = np.repeat(axes[[0, 2, 3, 4, 0, 0, 0]], [20, 5, 12, 3, 10, 10, 10], axis=0)
    shares = vote_shares(vectors, np.repeat(np.arange(5), [20, 20, 10, 10, 10]), word_vectors)
    assert keywords_of(shares[1], words) == ["glass bottle", "jar", "tin can"]
    assert keywords_of(shares[0], words) == ["dog", "wolf"]
    names = name_groups(shares, words)
    assert names[1] == "glass bottle"
    assert sorted(names) == ["dog", "dog 2", "dog 3", "dog 4", "glass bottle"]


@pytest.mark.parametrize("without_layer", [0, 6])
def test_the_middle_layer_finds_groups_that_the_embedding_hides(without_layer, tiny_model, tmp_path):
    random, truth = np.random.default_rng(0), np.arange(120) % 3
    space = open_checkpoint(str(tiny_model)).space
    vectors = unit(1 + random.normal(0, 0.1, (120, space.dimension)))
    layers = [*(np.eye(3).repeat(8, axis=1)[truth] + random.normal(0, 0.1, (120, 24)))]
    layers[:without_layer] = [None] * without_layer
    store, out = make_store(tmp_path / "store", vectors, space=space, layers=layers), tmp_path / "groups"

    def pairs():
        classify(store, index=out, out=tmp_path / "p.parquet")
        answers = pq.read_table(tmp_path / "p.parquet")["prediction"].to_pylist()
        assert len(answers) == 120
        return set(zip(answers[without_layer:], truth[without_layer:], strict=True))

    found = discover(store, out=out, count=3, vocabulary=put(tmp_path / "words.txt", "\n".join(NAMES)))
    before = pairs()
    assert len(before) == len({name for name, _ in before}) == 3
    assert all(len(words) in (2, 3) for words in found["words"].to_pylist())

    first, second, third = found["name"].to_pylist()
    merged = discover(store, index=out, rename=[f"{first}=both", f"{second}=both"], out=out)
    assert pairs() == {(name if name == third else "both", kind) for name, kind in before}
    old_words, new_words = found["words"].to_pylist(), merged["words"].to_pylist()
    assert {old_words[0][0], old_words[1][0]} <= set(new_words[0])
    assert new_words[1] == old_words[2]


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
