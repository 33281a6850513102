"""Learning from the middle of the network, on made-up classes that only the layer vectors tell apart well."""

import faiss
import numpy as np
import pyarrow.parquet as pq
import pytest
from support import World, make_store, put, unit

from embedstore import Classifier, build_prototypes, calibrate, classify, evaluate, info, refine, suggest
from embedstore.formats.index import read_index
from embedstore.formats.store.reader import Snapshot
from embedstore.learning import fits
from embedstore.learning.linear import Linear
from embedstore.learning.neighbours import nearest_neighbours
from embedstore.learning.unlabelled import refine_unlabelled
from embedstore.web.labels import Change
from embedstore.web.site import Site

FEW = range(0, 1200, 50)  # six labels for each class


@pytest.fixture
def world(tmp_path):
    """A noisy world. Its `store` has layer vectors, and `plain` has the same images without any."""
    world = World(tmp_path, [300] * 4, spread=0.5, amiss=0.15)
    random = np.random.default_rng(1)
    textures = random.normal(size=(4, 48))
    channel_scales = np.geomspace(0.3, 3, 48)
    world.layers = ((textures[world.classes] + random.normal(0, 1, (1200, 48))) * channel_scales).astype(np.float32)
    world.true_labels = [f"c{n}" for n in world.classes]
    world.plain = world.store
    world.store = make_store(tmp_path / "layered", world.vectors, world.true_labels, layers=world.layers)
    return world


def answers(store, index, out):
    classify(store, index=index, out=out)
    return pq.read_table(out)


def test_layer_vectors_remove_most_mistakes(world, tmp_path):
    summary = refine(world.store, index=world.index, out=tmp_path / "with", labels=world.labels(FEW))
    refine(world.plain, index=world.index, out=tmp_path / "without", labels=world.labels(FEW))
    assert 1 - world.top1(tmp_path / "with") < (1 - world.top1(tmp_path / "without")) / 4
    assert summary.accuracy_after == pytest.approx(world.top1(tmp_path / "with"), abs=0.1)
    assert info(tmp_path / "with").uses_layers and not info(tmp_path / "without").uses_layers


def test_rows_without_one_and_faiss_get_the_best_classifier_on_embeddings(world, tmp_path):
    refine(world.store, index=world.index, out=tmp_path / "with", labels=world.labels(FEW))
    refine(world.plain, index=world.index, out=tmp_path / "without", labels=world.labels(FEW))
    assert (tmp_path / "with/index.faiss").read_bytes() == (tmp_path / "without/index.faiss").read_bytes()
    assert faiss.read_index(str(tmp_path / "with/index.faiss")).d == 32

    every_other = [vector if n % 2 else None for n, vector in enumerate(world.layers)]
    mixed = make_store(tmp_path / "mixed", world.vectors, layers=every_other)
    found = answers(mixed, tmp_path / "with", tmp_path / "p.parquet")["score"].to_numpy()
    by_layers = answers(world.store, tmp_path / "with", tmp_path / "p.parquet")["score"].to_numpy()
    by_embedding = answers(world.plain, tmp_path / "without", tmp_path / "p.parquet")["score"].to_numpy()
    np.testing.assert_allclose(found[1::2], by_layers[1::2], atol=1e-5)
    np.testing.assert_allclose(found[::2], by_embedding[::2], atol=1e-5)


def test_refining_on_a_store_without_them_drops_the_second_classifier_and_names_the_flag(world, tmp_path, caplog):
    refine(world.store, index=world.index, out=tmp_path / "with", labels=world.labels(FEW))
    assert "--layers" not in caplog.text
    refine(world.plain, index=tmp_path / "with", out=tmp_path / "again")
    assert not info(tmp_path / "again").uses_layers
    assert "100% of the images have no layer vector" in caplog.text and "--layers" in caplog.text


def test_the_flag_is_not_named_where_nothing_is_left_to_gain(tmp_path, caplog):
    easy = World(tmp_path, [100] * 3, spread=0.05, amiss=0.05)
    refine(easy.store, index=easy.index, out=tmp_path / "refined", labels=easy.labels(range(0, 300, 20)))
    assert "--layers" not in caplog.text


def test_a_promise_holds_with_and_without_layer_vectors(world, tmp_path):
    labels = world.labels(range(0, 1200, 3))
    refine(world.store, index=world.index, out=tmp_path / "refined", labels=labels)
    result = calibrate(world.store, index=tmp_path / "refined", out=tmp_path / "sure", labels=labels, precision=0.9)
    assert info(tmp_path / "sure").min_probability == result.min_probability
    coverages = []
    for store in (world.store, world.plain):
        classify(store, index=tmp_path / "sure", out=tmp_path / "p.parquet")
        (overall,) = evaluate(tmp_path / "p.parquet").overall.to_pylist()
        assert overall["count"] == 800 and overall["accepted_accuracy"] > 0.9
        coverages.append(overall["coverage"])
    assert coverages[0] > 0.95 > coverages[1]


def test_a_promise_that_takes_layer_vectors_accepts_no_image_without_one(world, tmp_path, caplog):
    labels = world.labels(range(0, 1200, 4))
    refine(world.store, index=world.index, out=tmp_path / "refined", labels=labels)
    calibrate(world.store, index=tmp_path / "refined", out=tmp_path / "sure", labels=labels, precision=0.98)
    assert "takes the layer vectors" in caplog.text
    assert classify(world.store, index=tmp_path / "sure", out=tmp_path / "p.parquet").accepted > 1100
    assert classify(world.plain, index=tmp_path / "sure", out=tmp_path / "p.parquet").accepted == 0


def test_calibrating_on_rows_without_them_keeps_no_uncalibrated_classifier(world, tmp_path, caplog):
    refine(world.store, index=world.index, out=tmp_path / "refined", labels=world.labels(FEW))
    calibrate(world.plain, index=tmp_path / "refined", out=tmp_path / "sure", precision=0.8)
    assert not info(tmp_path / "sure").uses_layers
    assert "does without them" in caplog.text


def test_suggestions_cover_what_only_the_layer_vectors_tell_apart(world, tmp_path):
    noise = unit(np.random.default_rng(2).normal(size=(1200, 32)) + 3 * world.vectors[0])
    store = make_store(tmp_path / "unlabelled", noise, layers=world.layers)
    paths = suggest(store, index=world.index, count=4)["path"].to_pylist()
    assert sorted(world.classes[int(path[:6])] for path in paths) == [0, 1, 2, 3]


def test_new_images_get_the_answers_of_stored_ones(encode, store, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(fits, "MIN_NAMES_LEAD", 99)  # a tiny model has nothing to learn
    files = [put(tmp_path / f"photos/{'ab'[n % 2]}/{n}.png", n) for n in range(12)]
    encode(tmp_path / "photos", labels="folders")
    build_prototypes(store=store, templates="bare", out=tmp_path / "index")
    refine(store, index=tmp_path / "index", out=tmp_path / "refined", store_labels=True)
    assert info(tmp_path / "refined").uses_layers

    stored = answers(store, tmp_path / "refined", tmp_path / "p.parquet").to_pylist()
    fresh = Classifier(tmp_path / "refined").predict([row["uri"] for row in stored])
    assert len(fresh) == len(files)
    assert fresh["prediction"].to_pylist() == [row["label"] for row in stored]
    np.testing.assert_allclose(fresh["score"], [row["score"] for row in stored], atol=0.02)


def test_review_learns_from_the_layer_vectors_of_images_that_it_never_showed(world, tmp_path):
    store = make_store(tmp_path / "unlabelled", world.vectors, layers=world.layers)
    site = Site(Snapshot.open(store), index=world.index, out=tmp_path / "reviewed")
    site.labels.set([Change(f"/images/{n:06}.jpg", world.true_labels[n], None) for n in FEW])
    site.session().refine()
    site.close()
    refine(world.store, index=world.index, out=tmp_path / "refined", labels=world.labels(FEW))
    reviewed, refined = (read_index(tmp_path / name).layered for name in ("reviewed", "refined"))
    np.testing.assert_allclose(reviewed.prototypes, refined.prototypes, atol=0.01)


def test_the_names_stay_where_cross_validation_shows_them_to_be_better(tmp_path, caplog, monkeypatch):
    easy = World(tmp_path, [100] * 3, spread=0.05, amiss=0.05)
    monkeypatch.setattr(fits, "refine_unlabelled", lambda text, *_: text * -50)  # structure that misleads
    summary = refine(easy.store, index=easy.index, out=tmp_path / "refined", labels=easy.labels([0, 100, 200]))
    assert summary.accuracy_after == summary.accuracy_before == 1
    assert summary.changed == 0
    assert "no gain" in caplog.text


def test_names_that_barely_respond_to_the_images_are_left_alone(tmp_path):
    world = World(tmp_path, [100] * 4, spread=0.05)
    weights = np.random.default_rng(0).normal(size=(4, 32)).astype(np.float32)
    neighbours = nearest_neighbours(world.vectors)
    responsive = Linear(10 * weights, np.zeros(4, np.float32))
    assert refine_unlabelled(responsive, world.vectors, neighbours) is not responsive
    deaf = Linear(weights, np.float32([6, 6, -6, -6]) - weights @ world.vectors.mean(0))
    assert refine_unlabelled(deaf, world.vectors, neighbours) is deaf
