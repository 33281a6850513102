from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import World, make_index, make_store, put, unit

from embedstore import (
    Classifier,
    EmbedstoreError,
    build_prototypes,
    calibrate,
    classify,
    export,
    predict,
    refine,
    report,
)
from embedstore.classification.open_set import OpenSetRule, none_rule
from embedstore.classification.tagger import Tagger
from embedstore.formats.index import NoneRule, read_index, write_index


@pytest.fixture
def pile(tmp_path):
    """100 images each of two classes, and of a third thing that only the vocabulary has. It has the first class too."""
    random, things = np.random.default_rng(0), np.eye(32, dtype=np.float32)
    make_store(tmp_path / "store", unit(things[np.arange(300) // 100] + random.normal(0, 0.08, (300, 32))))
    index = read_index(make_index(tmp_path / "plain", things[:2], temperature=0.05))
    index = replace(index, vocabulary=things[[0, *range(2, 32)]], none_rule=none_rule(index, 0.05, None))
    write_index(index, tmp_path / "plain")
    write_index(replace(index, allow_none=True), tmp_path / "index")
    return tmp_path


def reasons(pile, index="index", **options):
    classify(pile / "store", index=pile / index, out=pile / "p.parquet", **options)
    return pq.read_table(pile / "p.parquet")["reason"].to_pylist()


def labels(pile, rows):
    return put(
        pile / "l.csv", "path,label\n" + "".join(f"{n:06}.jpg,{['c0', 'c1', '(none)'][n // 100]}\n" for n in rows)
    )


def test_images_of_no_class_are_turned_away_and_kept_apart_from_doubtful_ones(pile, caplog):
    assert reasons(pile) == [None] * 200 + ["none of these"] * 100
    found = reasons(pile, min_probability=1)
    summary = export(pile / "p.parquet", out=pile / "p.csv")
    assert (summary.none_of_these, summary.not_sure) == (100, found.count("not sure"))
    report(pile / "p.parquet", out=pile / "r.html")
    assert "<h2>None of these</h2>" in (pile / "r.html").read_text()
    with caplog.at_level("INFO"):
        assert classify(pile / "store", index=pile / "plain", out=pile / "p.parquet").accepted == 300
    assert "33% of a sample" in caplog.text


@pytest.mark.parametrize("job", [refine, calibrate])
def test_it_survives_learning_and_labels_of_none_tune_it(job, pile):
    index = read_index(pile / "index")
    write_index(
        replace(index, none_rule=index.none_rule._replace(default_threshold=-22, threshold=-22)), pile / "index"
    )
    assert "none of these" not in reasons(pile)
    job(pile / "store", index=pile / "index", labels=labels(pile, range(0, 300, 2)), out=pile / "tuned")
    assert [reason == "none of these" for reason in reasons(pile, "tuned")] == [False] * 200 + [True] * 100


def test_one_label_of_none_turns_few_images_away_and_is_remembered(pile, caplog):
    refine(
        pile / "store",
        index=pile / "index",
        labels=put(pile / "l.csv", "path,label\n000001.jpg,(none)"),
        out=pile / "a",
    )
    assert reasons(pile, "a").count(None) > 190 and "It was 33%" in caplog.text
    assert refine(pile / "store", index=pile / "a", labels=labels(pile, [250]), out=pile / "b").labelled == 2
    reasons(pile, "b")
    assert np.flatnonzero(pq.read_table(pile / "p.parquet")["used_for_fit"]).tolist() == [1, 250]


def test_a_background_is_none_of_these_too(pile):
    make_index(pile / "index", np.eye(32, dtype=np.float32)[:3], backgrounds=1)
    assert reasons(pile) == [None] * 200 + ["none of these"] * 100


def test_every_way_of_naming_classes_takes_it(photos, tiny_model, encode, store, tmp_path, monkeypatch):
    monkeypatch.setattr("embedstore.classification.open_set.THRESHOLD_WITH_SIGMOID", 1e4)
    options = {"classes": ["hen"], "templates": "bare", "model": tiny_model, "allow_none": True}
    assert predict(photos, **options)["reason"].to_pylist() == ["none of these"] * 3
    assert Classifier(**options).predict(photos / "foxes/fox.jpg")["accepted"].to_pylist() == [False]
    encode(photos)
    build_prototypes(out=tmp_path / "index", **options)
    assert reasons(tmp_path) == ["none of these"] * 3
    export(tmp_path / "p.parquet", folders=tmp_path / "sorted")
    assert len(list(tmp_path.glob("sorted/none of these/*.jpg"))) == 3
    build_prototypes(out=tmp_path / "index", **options | {"allow_none": False})
    with pytest.raises(EmbedstoreError, match="built without"):
        predict(photos, index=tmp_path / "index", allow_none=True)


@pytest.fixture
def breeds(tmp_path):
    """A hundred classes that share the vocabulary's first word, for a model with SigLIP's temperature and bias."""
    axes = np.eye(304, dtype=np.float32)
    words = unit(3 * axes[0] + axes[1:201])
    prototypes = unit(3 * axes[0] + axes[1] + axes[201:301])
    index = replace(read_index(make_index(tmp_path, prototypes)), vocabulary=words)
    return replace(index, none_rule=none_rule(index, 1 / 112, -16.8))


def image_with(weights):
    """A unit vector with these weights by axis. The rest of its length is in a direction that no text has."""
    vector = np.zeros(304, np.float32)
    vector[list(weights)] = list(weights.values())
    vector[-1] = np.sqrt(1 - vector @ vector)
    return vector


def test_an_image_that_fits_every_text_a_little_is_none_of_a_hundred_classes(breeds):
    beagle, blur, cat = image_with({0: 0.03, 1: 0.15, 201: 0.2}), image_with({0: 0.1}), image_with({0: 0.03, 2: 0.3})
    images = np.stack([beagle, blur, cat])
    assert OpenSetRule(breeds).is_none(images).tolist() == [False, True, True]


def test_the_rule_of_an_earlier_release_scores_as_it_did(breeds):
    image = image_with({0: 0.06, 201: 0.1})
    class_logits, word_logits = breeds.prototypes @ image * 100, breeds.vocabulary @ image * 100
    expected = np.logaddexp.reduce(class_logits) - np.logaddexp.reduce(word_logits) + class_logits.max()
    earlier = replace(breeds, none_rule=NoneRule(*[0.01, 1.0, 2.4, 2.4]))
    assert OpenSetRule(earlier).scores(image[None]) == pytest.approx([expected], abs=1e-3)


def test_more_is_asked_of_specific_names_than_of_vague_ones(breeds):
    vague = replace(breeds, prototypes=breeds.vocabulary[:100])
    assert none_rule(vague, 1 / 112, -16.8).threshold < breeds.none_rule.threshold - 0.5


def test_the_quick_look_never_drops_an_image_that_gets_a_tag(tmp_path):
    random = np.random.default_rng(0)
    texts, images = (unit(random.normal(size=(n, 64)) * np.geomspace(1, 0.02, 64) + 0.1) for n in (301, 5000))
    tagger = Tagger(read_index(make_index(tmp_path, texts[:1])), texts[1:], 1)
    tagged, likely = np.array([bool(x) for x in tagger.answers(images)["tags"].to_pylist()]), tagger.may_tag(images)
    assert tagged.any() and likely[tagged].all() and likely.mean() < 0.2


def test_refine_says_when_a_class_loses_many_of_its_images(tmp_path, caplog):
    world = World(tmp_path, [100] * 3, amiss=0.05)
    stay = np.argsort(world.vectors[:100, 0])[:25]
    moved = put(tmp_path / "l.csv", "path,label\n" + "".join(f"{n:06}.jpg,c{int(n not in stay)}\n" for n in range(200)))
    refine(world.store, index=world.index, labels=moved, out=tmp_path / "new")
    assert "Lost many of their images to other classes: 'c0 (" in caplog.text
