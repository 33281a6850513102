import faiss
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers as tf
from support import prototypes, put, unit

from embedstore import EmbedstoreError, build_prototypes, info
from embedstore.models.engine import Engine
from embedstore.prompts.classes import words
from embedstore.prompts.templates import SETS, fill, gather_templates


@pytest.fixture
def build(tmp_path, tiny_model):
    defaults = {"out": tmp_path / "index", "model": tiny_model, "precision": "float32"}
    return lambda **options: build_prototypes(**defaults | options)


@pytest.mark.parametrize(
    ("templates", "example"),
    [
        ("openai-80", "a photo of a cassette player."),
        ("openai-7", "a photo of the large cassette player."),
        ("documents", "a scanned cassette player"),
    ],
)
def test_the_prompt_that_is_shown_is_a_plain_one_of_those_encoded(templates, example, build, caplog):
    caplog.set_level("INFO", "embedstore")
    build(classes=["cassette player", "person"], templates=templates)
    assert f"Prompts such as {example!r}" in caplog.messages
    assert example in [fill(template, "cassette player") for template in gather_templates(templates)]


def ids_and_names(index):
    return list(
        zip(*pq.read_table(index / "classes.parquet", columns=["id", "name"]).to_pydict().values(), strict=True)
    )


@pytest.mark.parametrize("average", ["unit", "raw"])
def test_a_prototype_is_the_mean_over_names_and_templates(average, build, tiny_model, tmp_path):
    build(classes=["car|auto", "owl"], template=["a {}", "{c} by night"], average=average)
    prompts = ["a car", "car by night", "a auto", "auto by night", "a owl", "owl by night"]
    ids = tf.AutoTokenizer.from_pretrained(tiny_model)(prompts, padding="max_length", max_length=64)["input_ids"]
    with torch.no_grad():
        raw = tf.AutoModel.from_pretrained(tiny_model).text_model(torch.tensor(ids)).pooler_output.numpy()
    each = raw if average == "raw" else unit(raw)
    np.testing.assert_allclose(prototypes(tmp_path / "index"), unit([each[:4].mean(0), each[4:].mean(0)]), atol=1e-5)
    assert ids_and_names(tmp_path / "index") == [("car", "car|auto"), ("owl", "owl")]


def test_faiss_opens_the_index_with_the_same_rows(build, tmp_path):
    build(classes=["owl", "hen", "fox"], templates="openai-7")
    flat = faiss.read_index(str(tmp_path / "index" / "index.faiss"))
    assert isinstance(flat, faiss.IndexFlatIP)
    assert (flat.reconstruct_n() == prototypes(tmp_path / "index")).all()


def test_only_new_prompts_are_encoded(build, build_model):
    assert build(classes=["owl", "hen"]).encoded == 160
    assert build(classes=["owl", "hen", "fox"]).encoded == 80
    assert build(classes=["owl", "hen"], templates="openai-80", template=["{} again"]).encoded == 2
    assert build(classes=["owl"], model=build_model("siglip", seed=1)).encoded == 80


def test_a_cache_that_cannot_be_written_stops_nothing(build, tmp_path, monkeypatch):
    monkeypatch.setenv("EMBEDSTORE_CACHE", str(put(tmp_path / "a-file", "")))
    assert build(classes=["owl"], templates="bare").encoded == 1


def test_a_store_gives_its_model_and_its_labels(photos, encode, store, tmp_path):
    put(photos / "men/RunningShoes/1.jpg", 10)
    encode(photos, labels="folders")
    build_prototypes(store=store, out=tmp_path / "index", templates="bare")
    assert ids_and_names(tmp_path / "index") == [
        ("birds", "birds"),
        ("foxes", "foxes"),
        ("men/RunningShoes", "men running shoes"),
    ]
    assert info(tmp_path / "index").space_id == info(store).space_id


@pytest.mark.parametrize(
    ("folder", "spoken"),
    [
        ("AnnualCrop", "annual crop"),
        ("golf_ball", "golf ball"),
        ("n01440764", "tench"),
        ("n02012849", "crane bird"),
        ("n02085620-Chihuahua", "chihuahua"),
        ("001.Black_footed_Albatross", "black footed albatross"),
        ("iPhone", "iPhone"),
        ("F-16", "F-16"),
        ("3.5mm", "3.5mm"),
    ],
)
def test_folder_names_become_words(folder, spoken):
    assert words(folder) == spoken


def test_every_set_has_templates_and_other_braces_are_text():
    sizes = {name: len(gather_templates(name)) for name in SETS}
    assert (sizes["openai-80"], sizes["openai-7"], min(sizes.values())) == (80, 7, 1)
    assert fill("{0} {label} {x.y} {{ {} {c}", r"a\1{}") == r"{0} a\1{} {x.y} {{ a\1{} a\1{}"


def test_any_run_of_spaces_is_one_space():
    assert fill("a\u00a0photo  of {}", "golf\u00a0ball") == "a photo of golf ball"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["owl"], "template": ["a photo of {name}"]}, "no place for the class name"),
        ({"classes": ["owl"], "templates": "openai-8"}, "neither a file nor a template set"),
        ({"classes": ["owl", "owl"]}, "Listed twice: 'owl'"),
        ({}, "No class is given"),
    ],
)
def test_mistakes_are_named(options, message, build):
    with pytest.raises(EmbedstoreError, match=message):
        build(**options)


def test_shared_names_and_long_prompts_get_a_warning_even_from_the_cache(build, tmp_path, caplog):
    classes = put(tmp_path / "classes.csv", f"id,name\n007,crane\n7,Crane\nNA,{'x' * 64}\n")
    for _ in range(2):
        caplog.clear()
        build(classes=classes, templates="bare")
        assert "'007', '7' share the name 'crane'" in caplog.text
        assert "cut short: 'xxx" in caplog.text
    assert info(tmp_path / "index").classes == ["007", "7", "NA"]


def test_fast_prototypes_are_near_the_exact_ones_and_say_what_they_are(build, tmp_path):
    names = [f"{a}{b}x" for a in "abcd" for b in "efgh"]
    templates = [f"{{}} {a}{b}" for a in "abcde" for b in "vwxyz"]
    assert build(classes=names, template=templates, out=tmp_path / "fast", fast=True).encoded == 4 * 25 + 12 * 6
    build(classes=names, template=templates)
    build(classes=names, template=templates[:6], out=tmp_path / "few", fast=True)
    exact, fast, few = (prototypes(tmp_path / name) for name in ("index", "fast", "few"))
    assert np.linalg.norm(fast - exact) < np.linalg.norm(few - exact) / 3
    assert [info(tmp_path / name).approximate for name in ("index", "fast", "few")] == [False, True, False]
    assert pq.read_schema(tmp_path / "fast/classes.parquet").metadata[b"ensemble"] == b"approximate"


def test_a_long_build_is_announced_unless_it_is_cached(build, monkeypatch, caplog):
    monkeypatch.setattr("embedstore.prompts.ensemble.LONG_BUILD_SECONDS", 0)
    for _ in range(2):
        build(classes=list("abcde"))
    assert caplog.text.count("Encoding 400 prompts will take about 2 minutes. It is quicker with --fast") == 1


def test_prompts_of_one_arithmetic_never_stand_in_for_anothers(build, build_model, monkeypatch):
    options = {"classes": ["owl"], "model": build_model("siglip", width=64)}
    monkeypatch.setattr("embedstore.models.engine._has_bfloat16_units", lambda: False)
    if Engine(torch.device("cpu")).has_eight_bits:
        monkeypatch.setattr("embedstore.models.engine.MIN_INT8_WIDTH", 64)
        assert [build(**options, precision="auto").encoded for _ in range(2)] == [80, 0]
    assert [build(**options, precision=each).encoded for each in ("float16", "float32")] == [80, 80]
    monkeypatch.setattr("platform.node", lambda: "another")  # where auto has yet to be settled: float32 always does
    assert build(**options, precision="auto").encoded == 0
