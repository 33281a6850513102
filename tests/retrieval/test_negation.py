"""Negations in queries and classes, with a text model that sees only the nouns of a prompt, as real ones do."""

import logging

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import make_store, put, unit

from embedstore import (
    EmbedstoreError,
    Searcher,
    attach,
    build_prototypes,
    classify,
    compare_templates,
    evaluate,
    search,
    tag,
)
from embedstore.models.checkpoint import choose_checkpoint
from embedstore.models.text_encoder import PromptEncoder
from embedstore.prompts.negation import Negation, parse_negation
from embedstore.prompts.vocabulary import WORDS

AXES = np.eye(32, dtype=np.float32)
NOUNS = {"dog": AXES[1], "spaniel": AXES[1] + AXES[2], "church": AXES[3], "beach": AXES[4], "parking": AXES[5]}
SCENES = ["spaniel", "church", "beach", "beach dog", "parking"]


def meaning(text):
    return sum((vector for noun, vector in NOUNS.items() if noun in text), np.zeros(32, np.float32))


@pytest.fixture
def scenes(tiny_model, store, monkeypatch):
    """A store with one image of each scene, which is its label."""
    random = np.random.default_rng(0)
    words = {f"a photo of a {word}": unit(np.r_[np.zeros(6), random.normal(size=26)]) for word in WORDS}

    def embed(self, prompts, progress=None):
        nouns = [meaning(prompt) if meaning(prompt).any() else words.get(prompt, AXES[31]) for prompt in prompts]
        return unit(np.array([2 * AXES[0] + unit(noun) for noun in nouns], np.float32))

    monkeypatch.setattr(PromptEncoder, "embed", embed)

    images = unit(np.array([unit(meaning(scene)) + 0.4 * AXES[6 + n] for n, scene in enumerate(SCENES)]))
    return make_store(store, images, SCENES, space=choose_checkpoint(tiny_model, None).space)


def answers(command, store, classes, **options):
    index, out = store.parent / "index", store.parent / "answers.parquet"
    build_prototypes(out=index, store=store, classes=classes, templates="single", overwrite=True, **options)
    command(store, index=index, out=out, overwrite=True)
    return pq.read_table(out).sort_by("path").to_pydict()


@pytest.mark.parametrize(
    ("text", "subject", "absent"),
    [
        ("no dog", "", ["dog"]),
        ("Not a dog.", "", ["a dog"]),
        ("non-dog", "", ["dog"]),
        ("photos without any dogs", "", ["dogs"]),
        ("a street with no cars and no people", "a street", ["cars", "people"]),
        ("neither cats nor dogs", "", ["cats", "dogs"]),
        ("an animal that isn't a dog", "an animal", ["a dog"]),
        ("not a dog but a cat", "a cat", ["a dog"]),
        ("non-red car", "car", ["red car"]),
        ("no stop sign", "", ["stop sign"]),
        ("a street without a no parking sign", "a street", ["a no parking sign"]),
    ],
)
def test_a_negation_is_split_into_what_is_shown_and_what_is_not(text, subject, absent):
    assert parse_negation(text) == Negation(subject, tuple(absent))


@pytest.mark.parametrize(
    "text", ["no parking sign", "no entry", '"no dog"', "a sign saying 'no dogs'", "forget-me-not", "piano keys", "no"]
)
def test_a_name_is_no_negation(text):
    assert parse_negation(text) is None


def test_a_negated_search_finds_the_other_images(scenes, caplog):
    searcher = Searcher(scenes)

    def probabilities(text):
        return searcher.search(text).sort_by("path")["probability"].to_numpy()

    with caplog.at_level(logging.INFO, "embedstore"):
        assert sorted(searcher.all_matches("no dog")["label"].to_pylist()) == ["beach", "church", "parking"]
    assert "anything but 'dog'" in caplog.text
    assert sorted(searcher.search("no dog", 3)["label"].to_pylist()) == ["beach", "church", "parking"]
    np.testing.assert_allclose(probabilities("no dog") + probabilities("dog"), 1, atol=1e-5)
    assert searcher.all_matches("a beach without a dog")["label"].to_pylist() == ["beach"]
    assert searcher.search("a beach without a dog", 1)["label"].to_pylist() == ["beach"]
    assert searcher.all_matches("no parking sign")["label"].to_pylist() == ["parking"]
    assert searcher.search('"no church"', 1)["label"].to_pylist() == ["church"]


def test_a_negated_class_takes_what_is_left(scenes):
    rows = answers(classify, scenes, ["dog", "church", "not a dog"])
    assert rows["prediction"] == ["dog", "church", "not a dog", "dog", "not a dog"]
    rows = answers(classify, scenes, ["not a dog"], allow_none=True)
    assert rows["accepted"] == [False, True, True, False, True]
    rows = answers(classify, scenes, ['"no church"', "beach"])
    assert rows["prediction"][1] == "no church"
    rows = answers(classify, scenes, ["beach with a dog", "beach without a dog"])
    assert rows["prediction"][2:4] == ["beach without a dog", "beach with a dog"]


def test_a_kind_of_dog_is_not_tagged_as_no_dog(scenes):
    rows = answers(tag, scenes, ["no dog", "spaniel"])
    assert ["no dog" in tags for tags in rows["tags"]] == [False, True, True, False, True]
    assert rows["tags"][0] == ["spaniel"]


@pytest.fixture
def albums(scenes):
    """The scenes in three albums, of which only the second has no dog."""
    albums = ["spaniel, church", "spaniel, church", "beach", "beach dog, parking", "beach dog, parking"]
    attach(scenes, pa.table({"path": [f"{n:06}.jpg" for n in range(5)], "album": albums}))
    return scenes


def test_a_group_has_no_dog_only_if_none_of_its_images_has_one(albums, tmp_path):
    classes = ["dog", "no dog", "church without a dog", "beach without a church"]
    build_prototypes(out=tmp_path / "index", store=albums, classes=classes, templates="single")
    tag(albums, index=tmp_path / "index", out=tmp_path / "tags.parquet", group_by="album")
    rows = pq.read_table(tmp_path / "tags.parquet").to_pylist()
    assert {row["album"]: set(row["tags"]) for row in rows} == {
        "spaniel, church": {"dog"},
        "beach": {"no dog", "beach without a church"},
        "beach dog, parking": {"dog", "beach without a church"},
    }

    searcher = Searcher(albums)
    assert searcher.all_matches("no dog", group_by="album")["album"].to_pylist() == ["beach"]
    assert len(searcher.all_matches("a church without a dog", group_by="album")) == 0
    assert len(searcher.all_matches("no dog", where="label = 'none'", group_by="album")) == 0
    # An image that --where leaves out has no say.
    matches = searcher.all_matches("no dog", where="label != 'spaniel'", group_by="album")
    assert sorted(matches["album"].to_pylist()) == ["beach", "spaniel, church"]


def test_the_true_tags_of_a_group_follow_the_same_rule(albums, tmp_path):
    lines = [f"{n:06}.jpg,{label}\n" for n, label in enumerate(["dog", "no dog", "no dog", "dog", "no dog"])]
    truth = put(tmp_path / "truth.csv", "path,label\n" + "".join(lines))
    build_prototypes(out=tmp_path / "index", store=albums, classes=["dog", "no dog"], templates="single")
    options = {"index": tmp_path / "index", "out": tmp_path / "tags.parquet", "group_by": "album"}
    tag(albums, **options)
    assert evaluate(tmp_path / "tags.parquet", labels=truth).overall["micro_f1"].to_pylist() == [1]
    tag(albums, labels=truth, **options)
    rows = pq.read_table(tmp_path / "tags.parquet").sort_by("album")
    assert rows["user_tags"].to_pylist() == [["no dog"], ["dog"], ["dog"]]


def test_what_is_absent_has_no_box(encode, photos, store, tmp_path):
    encode(photos, regions=True)
    searcher = Searcher(store)
    assert searcher.search(["no dog", "dog"])["box"].is_valid().to_pylist() == [False] * 3 + [True] * 3
    assert searcher.all_matches("no dog", 1e-6)["box"].to_pylist() == [None] * 3
    build_prototypes(out=tmp_path / "index", store=store, classes=["no dog", "hen"], templates="single")
    tag(store, index=tmp_path / "index", out=tmp_path / "tags.parquet", min_probability=1e-6)
    for row in pq.read_table(tmp_path / "tags.parquet").to_pylist():
        has_box = {name: box is not None for name, box in zip(row["tags"], row["boxes"], strict=True)}
        assert has_box == {"no dog": False, "hen": True}


def test_a_negated_search_ranks_by_the_whole_image(encode, photos, store):
    encode(photos, regions=True)
    searcher = Searcher(store)
    hits = searcher.search("no dog")
    encode(photos, out=store.parent / "plain")
    np.testing.assert_allclose(hits["score"], search(store.parent / "plain", "no dog")["score"], atol=1e-4)
    assert len(searcher.all_matches("no dog", 1e-6)) == 3


def test_all_refuses_predictions_without_a_condition(scenes, tmp_path):
    with pytest.raises(EmbedstoreError, match="only gives --where more columns"):
        search(scenes, "dog", all=True, predictions=tmp_path / "answers.parquet")


def test_comparing_templates_leaves_a_negated_class_out(scenes, caplog):
    comparison = compare_templates(scenes, classes=["church", "beach", "no dog"])
    assert set(comparison.sets["accuracy"].to_pylist()) == {1}
    assert "are left out: 'no dog'" in caplog.text
