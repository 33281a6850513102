"""refine, calibrate and "not sure", on made-up clusters whose text prototypes point somewhat amiss."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.special import softmax
from scipy.stats import binomtest
from support import World, make_index, make_store, prototypes, put, unit

from embedstore import (
    EmbedstoreError,
    build_prototypes,
    calibrate,
    classify,
    compare_templates,
    evaluate,
    info,
    label,
    refine,
)
from embedstore.learning import few_shot
from embedstore.learning.calibration import fit_temperature
from embedstore.learning.linear import Linear
from embedstore.learning.neighbours import nearest_neighbours
from embedstore.learning.thresholds import RISK, assured_precision


@pytest.mark.parametrize(
    "sizes", [[100] * 6, [400, 100, 50, 30, 20, 20], [200, 200, 200, 0, 0, 0]], ids=["even", "unbalanced", "absent"]
)
def test_refining_without_labels_helps_whatever_the_class_sizes(sizes, tmp_path):
    world = World(tmp_path, sizes)
    assert refine(world.store, index=world.index, out=tmp_path / "refined").labelled == 0
    assert 1 - world.top1(tmp_path / "refined") < (1 - world.top1(world.index)) / 2
    assert world.score(tmp_path / "refined").used_for_fit == 0


def test_the_stored_labels_are_never_used(tmp_path):
    world = World(tmp_path, [100] * 3)
    blind = make_store(tmp_path / "blind", world.vectors)
    for labels in (None, world.labels(range(0, 300, 25))):
        for name, store in (("a", world.store), ("b", blind)):
            refine(store, index=world.index, out=tmp_path / name, labels=labels)
        assert (prototypes(tmp_path / "a") == prototypes(tmp_path / "b")).all()


@pytest.mark.parametrize("sizes", [[1] * 200, [10] * 100, [100] * 5 + [3] * 50], ids=["ones", "tens", "long tail"])
def test_refining_without_labels_spares_small_classes(sizes, tmp_path):
    world = World(tmp_path, sizes)
    refine(world.store, index=world.index, out=tmp_path / "refined")
    before, after = (world.score(index).classes["accuracy"].to_numpy() for index in (world.index, tmp_path / "refined"))
    assert after.mean() > before.mean() - 0.02


@pytest.mark.parametrize("sizes", [[20, 20], [1]], ids=["forty images", "one image"])
def test_a_small_collection_leaves_the_index_as_it_is(sizes, tmp_path, caplog):
    world = World(tmp_path, sizes)
    assert refine(world.store, index=world.index, out=tmp_path / "refined").changed == 0
    assert (prototypes(tmp_path / "refined") == prototypes(world.index)).all()
    assert "unchanged" in caplog.text


def test_a_few_labels_help_are_left_out_and_spare_the_other_classes(tmp_path):
    world = World(tmp_path, [100] * 6)
    used = [100 * k + n for k in range(4) for n in range(5)]
    refine(world.store, index=world.index, out=tmp_path / "refined", labels=world.labels(used))
    before, after = world.score(world.index), world.score(tmp_path / "refined")
    assert np.flatnonzero(pq.read_table(tmp_path / "p.parquet")["used_for_fit"]).tolist() == used
    assert (after.used_for_fit, after.overall["count"][0].as_py()) == (20, 580)
    gains = after.classes["accuracy"].to_numpy() - before.classes["accuracy"].to_numpy()
    assert gains[:4].sum() > (1 - before.classes["accuracy"].to_numpy()[:4]).sum() / 2
    assert gains[4:].mean() > -0.01


def test_one_confident_mistake_among_a_few_labels_does_not_discredit_the_prototypes():
    random, text = np.random.default_rng(0), Linear(40 * np.eye(10, 32, dtype=np.float32), np.zeros(10, np.float32))
    vectors = unit(np.eye(10, 32)[classes := np.arange(500) % 10] + random.normal(0, 0.1, (500, 32)))
    prior = few_shot.fit_prior(text, text, vectors, nearest_neighbours(vectors))
    model, _ = few_shot.refine_labelled(prior, vectors[:4], np.array([0, 1, 2, 9]), vectors[:4])
    others = (classes != 3) & (classes != 9)
    assert (model(vectors).argmax(1) == classes)[others].all()
    assert np.linalg.norm(model.weights[5]) > 30


def test_neighbours_are_the_closest_other_rows_in_every_block():
    vectors = np.random.default_rng(0).normal(size=(700, 8)).astype(np.float32)
    directions = unit(vectors - vectors.mean(0))
    cosines = directions @ directions.T - 9 * np.eye(700)
    assert (nearest_neighbours(vectors) == np.argsort(-cosines, axis=1)[:, :10]).all()
    assert nearest_neighbours(np.ones((2, 8), np.float32)).tolist() == [[1], [0]]


def test_the_temperature_that_made_the_labels_is_found():
    random = np.random.default_rng(0)
    scores = random.normal(0, 0.05, (5000, 8)).astype(np.float32)
    classes = np.array([random.choice(8, p=row) for row in softmax(scores.astype(float) / 0.02, axis=1)])
    assert fit_temperature(scores, classes) == pytest.approx(0.02, rel=0.05)


def test_the_bound_is_clopper_pearsons_and_never_splits_a_tie():
    probabilities, is_right = np.float32([0.5, 0.9, 0.9, 0.7, 0.9]), np.array([False, True, False, True, True])
    thresholds, bounds = assured_precision(probabilities, is_right)
    assert thresholds.tolist() == pytest.approx([0.9, 0.7, 0.5])
    expected = [binomtest(k, n, alternative="greater").proportion_ci(1 - RISK).low for k, n in ((2, 3), (3, 4), (3, 5))]
    assert bounds.tolist() == pytest.approx(expected)


def test_a_calibrated_index_keeps_its_promise_on_other_rows(tmp_path):
    world = World(tmp_path, [1000] * 4, spread=0.4, amiss=0.1)
    result = calibrate(world.store, index=world.index, out=tmp_path / "sure", labels=world.labels(range(0, 4000, 4)))
    (held_out,) = world.score(tmp_path / "sure").overall.to_pylist()
    assert held_out["count"] == 3000
    assert held_out["top1"] < 0.9 < 0.95 < held_out["accepted_accuracy"] < 0.99
    assert held_out["coverage"] == pytest.approx(result.coverage, abs=0.05)
    assert info(tmp_path / "sure").min_probability == result.min_probability
    assert world.score(tmp_path / "sure", min_probability=0).overall["coverage"][0].as_py() == 1


def test_calibrating_says_when_it_cannot_promise(tmp_path):
    world = World(tmp_path, [200] * 4, spread=3)
    with pytest.raises(EmbedstoreError, match=r"40 labelled images are too few.*takes 77"):
        calibrate(world.store, index=world.index, out=tmp_path / "sure", labels=world.labels(range(0, 800, 20)))
    with pytest.raises(EmbedstoreError, match="no threshold vouches"):
        calibrate(world.store, index=world.index, out=tmp_path / "sure")
    assert not (tmp_path / "sure").exists()


def test_a_background_or_a_low_probability_withholds_an_answer_but_never_is_one(store, tmp_path):
    make_store(store, unit([[1, 0, 0], [1, 0.99, 0], [0, 0.1, 1]]), ["owl", "hen", "hen"])
    index = make_index(tmp_path / "index", np.eye(3, dtype=np.float32), ["owl", "hen", "sky"], backgrounds=1)
    assert classify(store, index=index, out=tmp_path / "p.parquet", min_probability=0.9).accepted == 1
    rows = pq.read_table(tmp_path / "p.parquet").to_pylist()
    assert [(row["prediction"], row["accepted"], len(row["top_k"])) for row in rows] == [
        ("owl", True, 2),
        ("owl", False, 2),
        ("hen", False, 2),
    ]
    (overall,) = evaluate(tmp_path / "p.parquet").overall.to_pylist()
    assert (overall["top1"], overall["coverage"], overall["accepted_accuracy"]) == (2 / 3, 1 / 3, 1)


def test_a_background_is_built_as_a_class_is(tiny_model, tmp_path):
    build_prototypes(out=tmp_path / "a", classes=["owl"], background=["sky"], model=tiny_model, templates="openai-7")
    build_prototypes(out=tmp_path / "b", classes=["owl", "sky"], model=tiny_model, templates="openai-7")
    assert (prototypes(tmp_path / "a") == prototypes(tmp_path / "b")).all()
    assert (info(tmp_path / "a").classes, info(tmp_path / "a").backgrounds) == (["owl"], ["sky"])


def test_each_template_set_scores_as_its_own_index_would(tiny_model, store, tmp_path):
    from embedstore.models.checkpoint import open_checkpoint

    classes = put(tmp_path / "classes.csv", "id,name\na,owl|barn owl\nb,hen\nc,zebra\n")
    mine = put(tmp_path / "mine.txt", "{} at dusk\n")
    build_prototypes(out=tmp_path / "index", classes=classes, templates=mine, model=tiny_model)
    vectors = unit(
        np.repeat(prototypes(tmp_path / "index"), 40, 0) + np.random.default_rng(0).normal(0, 0.02, (120, 32))
    )
    make_store(
        store, vectors, [name for name in "abc" for _ in range(40)], space=open_checkpoint(str(tiny_model)).space
    )

    result = compare_templates(store, classes=classes, templates=[mine], template=["x {}", "y {}"])
    sets = {row["name"]: row for row in result.sets.to_pylist()}
    assert (next(iter(sets)), sets["--template"]["templates"]) == (str(mine), 2)
    for name in (str(mine), "openai-7", "bare"):
        build_prototypes(out=tmp_path / "index", classes=classes, templates=name, store=store)
        classify(store, index=tmp_path / "index", out=tmp_path / "p.parquet")
        (expected,) = evaluate(tmp_path / "p.parquet").overall.to_pylist()
        assert [sets[name][key] for key in ("accuracy", "low", "high")] == pytest.approx(
            [expected[key] for key in ("top1", "low", "high")]
        )
    alone = dict(zip(*result.templates.select(["template", "accuracy"]).to_pydict().values(), strict=True))
    assert alone["{} at dusk"] == sets[str(mine)]["accuracy"]


def test_one_set_of_labels_serves_refine_calibrate_and_evaluate(tmp_path):
    # So noisy, and with so few rows, that an index is much surer of the rows that it was refined on.
    world = World(tmp_path, [2000] * 4, spread=0.45)
    blind, used = make_store(tmp_path / "blind", world.vectors), range(0, 8000, 20)
    label(blind, world.labels(used))
    summary = refine(blind, index=world.index, out=tmp_path / "refined", store_labels=True)
    assert calibrate(blind, index=tmp_path / "refined", out=tmp_path / "sure", precision=0.9).rows == 400
    (others,) = world.score(tmp_path / "sure").overall.to_pylist()
    assert others["count"] == 7600
    assert others["accepted_accuracy"] > 0.9 > others["top1"]

    classify(blind, index=tmp_path / "sure", out=tmp_path / "own.parquet")
    (estimate,) = evaluate(tmp_path / "own.parquet").overall.to_pylist()
    assert (estimate["count"], estimate["top1"]) == (400, summary.accuracy_after)
    assert estimate["low"] < others["top1"] < estimate["high"]


def test_held_out_answers_are_those_of_a_fit_without_the_row(tmp_path, monkeypatch):
    monkeypatch.setattr(few_shot, "_blend_weights", lambda *_: [0.2, 0.3, 4, 2])
    monkeypatch.setattr(few_shot, "_kept_weight", lambda *_: 0.5)
    world = World(tmp_path, [30] * 3)
    start = Linear(10 * prototypes(world.index), np.zeros(3, np.float32))
    prior = few_shot.fit_prior(start, start, world.vectors, nearest_neighbours(world.vectors))
    vectors, classes = world.vectors[::9], world.classes[::9]
    _, held_out = few_shot.refine_labelled(prior, vectors, classes, vectors)
    for n in range(len(classes)):
        others = np.delete(vectors, n, 0)
        without, _ = few_shot.refine_labelled(prior, others, np.delete(classes, n), others)
        assert held_out[n] == pytest.approx(without(vectors[n]), abs=1e-2)


def test_two_rounds_give_what_one_round_with_all_the_labels_gives(tmp_path, caplog):
    world = World(tmp_path, [100] * 4)
    refine(world.store, index=world.index, out=tmp_path / "first", labels=world.labels(range(0, 400, 40)))
    second = refine(world.store, index=tmp_path / "first", out=tmp_path / "a", labels=world.labels(range(5, 400, 40)))
    both = world.labels([*range(0, 400, 40), *range(5, 400, 40)])
    assert second.labelled == refine(world.store, index=world.index, out=tmp_path / "b", labels=both).labelled == 20
    assert prototypes(tmp_path / "a") == pytest.approx(prototypes(tmp_path / "b"), abs=1e-3)
    refine(world.store, index=tmp_path / "a", out=tmp_path / "c")
    assert "refined on all of this already" in caplog.text


def test_a_class_that_vanishes_is_named(tmp_path, caplog):
    world = World(tmp_path, [200, 200, 0], amiss=0.05)
    matrix = prototypes(world.index)
    matrix[2] = unit(matrix[0] + matrix[2] / 3)
    index = make_index(tmp_path / "stray", matrix, temperature=0.1)
    refine(world.store, index=index, out=tmp_path / "refined", store_labels=True)
    assert "No longer the answer for any image: c2" in caplog.text.replace("'", "")


def test_with_too_few_labels_the_user_chooses_from_the_trade_off(tmp_path):
    world = World(tmp_path, [200] * 4, spread=0.4, amiss=0.1)
    options = {"index": world.index, "out": tmp_path / "sure", "labels": world.labels(used := range(0, 800, 20))}
    with pytest.raises(EmbedstoreError) as refusal:
        calibrate(world.store, **options)
    row = refusal.value.trade_off.to_pylist()[5]
    calibrate(world.store, **options, min_probability=row["min_probability"])
    world.score(tmp_path / "sure")
    rows = pq.read_table(tmp_path / "p.parquet").take(list(used)).to_pylist()
    right = [row["prediction"] == row["label"] for row in rows if row["accepted"]]
    assert (row["coverage"], row["accuracy"]) == (len(right) / 40, np.mean(right))
    assert row["low"] < row["accuracy"] <= row["high"]


def test_an_accepted_image_of_no_class_counts_against_the_precision(tmp_path):
    world = World(tmp_path, [200] * 4, amiss=0.05)
    two_of_four = make_index(tmp_path / "two", prototypes(world.index)[:2], temperature=0.1)
    assert calibrate(world.store, index=two_of_four, out=tmp_path / "sure", precision=0.8).coverage < 0.5 / 0.8
    matrix = np.stack([-world.vectors.mean(0)] * 2 + [world.vectors.mean(0)])
    with pytest.raises(EmbedstoreError, match="no threshold vouches"):
        calibrate(world.store, index=make_index(tmp_path / "soaked", matrix, backgrounds=1), out=tmp_path / "x")


def test_templates_are_compared_on_labels_that_the_store_lacks(photos, encode, store):
    encode(photos)
    assert compare_templates(store, labels="folders").rows == 3
