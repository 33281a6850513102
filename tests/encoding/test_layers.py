"""The vector from the middle of the network: what the towers give, and how a store keeps it."""

import shutil
import struct

import duckdb
import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from support import column, image_bytes, picture, put, vectors, write_tar

from embedstore import EmbedstoreError, attach, info, label, remove, sql, verify
from embedstore.formats.store.extras import LAYERS, REGIONS
from embedstore.formats.store.layers import layer_vectors
from embedstore.formats.store.reader import Snapshot
from embedstore.models.checkpoint import open_checkpoint
from embedstore.models.engine import Engine
from embedstore.models.family import Checkpoint
from embedstore.models.image_encoder import ImageEncoder
from embedstore.models.loaded import LoadedModel
from embedstore.models.networks.merging import TokenMerger
from embedstore.models.networks.vision import _layer_vectors

CPU = torch.device("cpu")
PICTURES = [picture(seed, (32, 32)) for seed in range(4)]
PIXELS = np.stack(PICTURES)


def mean_of_normalised(tokens):
    return F.layer_norm(tokens, tokens.shape[-1:]).mean(1).numpy()


@torch.no_grad()
def by_transformers(folder, pictures):
    """The tiny models have three blocks, so their middle is after the first."""
    inputs = tf.AutoImageProcessor.from_pretrained(folder)(pictures, return_tensors="pt")
    tower = tf.AutoModel.from_pretrained(folder).vision_model
    return mean_of_normalised(tower(*inputs.values(), output_hidden_states=True).hidden_states[1])


def encoder_for(folder, engine=None, extras=(LAYERS,), **options):
    return ImageEncoder(open_checkpoint(str(folder)).with_extras(extras), engine or Engine(CPU), **options)


def stored_layers(store):
    """The stored value of each image, by path."""
    parts = Snapshot.open(store).scan(["path", LAYERS.column])
    return {row["path"]: row[LAYERS.column] for part in parts for row in part.to_pylist()}


@pytest.mark.parametrize("family", ["clip", "siglip", "naflex"])
def test_it_is_the_mean_of_transformers_normalised_hidden_states(family, build_model):
    folder = build_model(family)
    expected = by_transformers(folder, PICTURES)
    found = encoder_for(folder, extras=[LAYERS, REGIONS]).embed(PIXELS)
    np.testing.assert_allclose(found.extras[LAYERS], expected, atol=1e-4)
    np.testing.assert_array_equal(found.vectors, encoder_for(folder, extras=[]).embed(PIXELS).vectors)
    assert np.abs(expected[0] - expected[1]).max() > 0.1  # or agreeing would be easy


def test_it_is_the_same_for_a_vit_of_open_clip(build_model):
    import open_clip

    folder = build_model("open_clip")
    model, preprocess = open_clip.create_model_from_pretrained(f"local-dir:{folder}")
    outputs = []
    model.visual.transformer.resblocks[0].register_forward_hook(lambda _block, _inputs, output: outputs.append(output))
    with torch.no_grad():
        model.eval().encode_image(torch.stack([preprocess(image) for image in PICTURES]))
    found = encoder_for(folder).embed(PIXELS).extras[LAYERS]
    np.testing.assert_allclose(found, mean_of_normalised(outputs[0]), atol=1e-4)


def test_a_merged_token_counts_once_for_each_of_its_patches():
    tokens = torch.randn(1, 3, 8, generator=torch.Generator().manual_seed(0))
    merger = TokenMerger(6, depth=12)
    merger.sizes = torch.tensor([[1.0, 3.0, 2.0]])
    expected = mean_of_normalised(tokens[:, [0, 1, 1, 1, 2, 2]])
    np.testing.assert_allclose(_layer_vectors(tokens, merger), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("engine", "fast"),
    [(Engine(CPU, torch.float16), False), (Engine(CPU, eight_bits=True, careful=False), True)],
    ids=["float16", "int8 and fast"],
)
def test_faster_arithmetic_gives_nearly_the_same(engine, fast, build_model):
    if engine.eight_bits and not engine.has_eight_bits:
        pytest.skip("needs int8 kernels")
    folder = build_model("siglip", width=64, hidden=80)
    encoder = encoder_for(folder, engine, fast=fast)
    np.testing.assert_allclose(encoder.embed(PIXELS).extras[LAYERS], by_transformers(folder, PICTURES), atol=0.03)
    assert encoder.engine == engine


def test_a_compiled_tower_gives_it_from_one_graph(tiny_model):
    torch.compiler.reset()
    encoder = encoder_for(tiny_model)
    encoder._largest_batch = 64  # as on a small GPU
    encoder.compile(PIXELS, backend="eager", fullgraph=True)
    found = encoder.embed(np.tile(PIXELS, (10, 1, 1, 1)))
    assert found.engines[0].endswith("+compiled")
    np.testing.assert_allclose(found.extras[LAYERS][-4:], by_transformers(tiny_model, PICTURES), atol=1e-4)


def test_one_that_overflows_is_redone_in_float32(tiny_model):
    encoder = encoder_for(tiny_model, Engine(CPU, torch.float16))
    encoder.embed(PIXELS)
    tower = encoder._tower
    encoder._tower = lambda *arguments: tower(*arguments).index_fill(1, torch.tensor([40]), torch.nan)
    np.testing.assert_allclose(encoder.embed(PIXELS).extras[LAYERS], by_transformers(tiny_model, PICTURES), atol=1e-4)


@pytest.mark.parametrize("width", [768, 50, 5])
def test_the_stored_code_survives_standardising(width):
    random = np.random.default_rng(0)
    exact = random.normal(random.normal(0, 0.3, width), 0.15, (200, width)).astype(np.float32)
    exact[:, 1:4] = random.normal([20, -8, 5], 0.05, (200, 3))  # large, and nearly constant
    values = LAYERS.pack(exact)
    column = pa.chunked_array([[None, *values[:50]], [*values[50:], None]], pa.binary())
    found, has_vector = layer_vectors(column[1:])
    assert has_vector.tolist() == [True] * 200 + [False] and found.dtype == np.float32
    errors = (found[:200] - exact) / exact.std(0)
    assert np.sqrt((errors**2).mean(0)).max() < 0.11


def test_the_stored_code_is_as_the_manual_says():
    exact = np.random.default_rng(0).normal(size=(1, 768)).astype(np.float32)
    (value,) = LAYERS.pack(exact)
    width, step, *outliers = struct.unpack("<Hf16H16e", value[:70])
    data = value[70:]
    codes = [byte % 64 for byte in data]
    codes += [sum(data[n + 192 * third] >> 6 << 2 * third for third in range(3)) for n in range(192)]
    by_hand = (np.array(codes) - 32) * step
    by_hand[outliers[:16]] = outliers[16:]
    assert (width, len(value)) == (768, 646)
    np.testing.assert_allclose(by_hand, exact[0], atol=step * 0.501)
    np.testing.assert_allclose(layer_vectors(pa.array([value]))[0][0], by_hand, atol=1e-6)


def test_a_new_store_and_a_loaded_model_hold_the_same(build_model, encode, store, tmp_path):
    folder = build_model("clip")  # whose tower is wider than its embedding
    files = [put(tmp_path / f"images/{seed}.png", image_bytes(seed, (32, 32), "PNG")) for seed in range(4)]
    encode(tmp_path / "images", model=folder, precision="float32")
    values = stored_layers(store)
    stored, _ = layer_vectors(pa.array([values[file.name] for file in files]))
    np.testing.assert_allclose(stored, by_transformers(folder, PICTURES), atol=0.05)

    model = LoadedModel(open_checkpoint(str(folder)), precision="float32")
    fresh, has_vector = layer_vectors(model.images([b"no image", *files]).layers)
    assert has_vector.tolist() == [False, True, True, True, True] and not fresh[0].any()
    np.testing.assert_allclose(fresh[1:], stored, atol=0.03)

    joined = f"""
        SELECT path, layer_vector FROM '{store}/embeddings/*.parquet'
        JOIN '{store}/layers/*.parquet' USING (content_hash)"""
    assert dict(duckdb.connect().sql(joined).fetchall()) == values


def test_it_follows_the_bytes_through_copies_moves_edits_and_removals(encode, store, small_parts, tmp_path):
    many = tmp_path / "many"
    for n in range(10):
        put(many / f"{n}.jpg", n)
    encode(many)
    first = stored_layers(store)
    assert len(set(first.values())) == 10

    (many / "0.jpg").unlink()
    put(many / "1.jpg", 100)
    put(many / "copy.jpg", 5)
    (many / "2.jpg").rename(many / "moved.jpg")
    assert encode(many, prune=True)["encoded"] == 1
    label(store, put(tmp_path / "labels.csv", "path,label\n3.jpg,x\n"))
    remove(store, where="path = '9.jpg'")
    now = stored_layers(store)
    assert now.pop("1.jpg") not in (None, *first.values())
    untouched = {f"{n}.jpg": first[f"{n}.jpg"] for n in range(3, 9)}
    assert now == untouched | {"copy.jpg": first["5.jpg"], "moved.jpg": first["2.jpg"]}
    assert duckdb.connect().sql(f"SELECT count(*) FROM '{store}/layers/*.parquet'").fetchall() == [(9,)]


def test_an_existing_store_gains_it_only_when_asked(encode, photos, store, tmp_path):
    shard = write_tar(tmp_path / "a.tar", {f"{n}.jpg": image_bytes(10 + n) for n in range(2)})
    encode(photos, shard, layers=False, precision="bfloat16")
    put(photos / "new.jpg", 20)
    assert encode(photos, shard) == {"unchanged": 5, "encoded": 1}
    assert not (store / "layers").exists() and not Snapshot.open(store).has_layers
    before = vectors(store), column(store, "encoder")

    assert encode(shard, layers=True, precision="float32") == {"encoded": 2}
    assert encode(photos, shard) == {"unchanged": 6}
    assert encode(photos, shard, layers=True, precision="float32") == {"unchanged": 2, "encoded": 4}
    assert (vectors(store) == before[0]).all() and column(store, "encoder") == before[1]

    put(photos / "newer.jpg", 21)
    assert encode(photos) == {"unchanged": 4, "encoded": 1}
    assert info(store).layers == 7


def test_a_run_that_makes_none_keeps_those_of_unchanged_bytes(encode, photos, store):
    encode(photos, fast=True)
    before = stored_layers(store)
    put(photos / "birds/owl.jpg", 30)
    assert encode(photos, layers=False) == {"encoded": 3}
    assert stored_layers(store) == before | {"birds/owl.jpg": None}


def test_a_store_whose_first_run_saved_nothing_is_still_new(encode, photos, store, tmp_path):
    with pytest.raises(EmbedstoreError, match="1 of 1 images failed"):
        encode(put(tmp_path / "broken.jpg", b"no image"))
    assert info(store).images == 0
    encode(photos)
    assert info(store).layers == 3


def test_a_damaged_file_is_found_and_made_again(encode, photos, store):
    encode(photos)
    before = stored_layers(store)
    damaged = put(store / "layers/part-000000.parquet", b"torn")
    with pytest.raises(EmbedstoreError, match="embedstore verify"):
        stored_layers(store)
    assert list(verify(store, drop=True).faults) == [str(damaged)]
    assert (info(store).images, info(store).layers) == (3, 0)
    encode(photos, layers=True)
    assert stored_layers(store) == before
    shutil.rmtree(store / "layers")
    assert encode(photos) == {"unchanged": 3} and not verify(store).faults


def test_a_model_without_one_has_none(encode, photos, store, tiny_model, monkeypatch):
    monkeypatch.setattr(Checkpoint, "vision_network", None)
    with pytest.raises(EmbedstoreError, match="--layers needs"):
        encode(photos, layers=True)
    assert not store.exists()
    assert encode(photos) == {"encoded": 3} and info(store).layers == 0
    found, has_vector = layer_vectors(LoadedModel(open_checkpoint(str(tiny_model))).images(PICTURES).layers)
    assert found.shape == (4, 0) and not has_vector.any()


def test_a_users_column_may_be_named_layers(encode, photos, store, tmp_path):
    encode(photos)
    attach(store, put(tmp_path / "cakes.csv", "path,layers\nbirds/hen.jpg,3\n"))
    assert sql("SELECT sum(layers) AS total FROM embeddings", store=store)["total"].to_pylist() == [3]
    assert info(store).layers == 3
