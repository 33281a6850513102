"""Each family against its own library."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image
from support import SHARED, column, cosines, needs_shared, picture, prototypes, put, unit, vectors

from embedstore import EmbedstoreError, SpaceMismatch, build_prototypes, encode_images, info
from embedstore.models.checkpoint import open_checkpoint
from embedstore.models.networks.merging import merge_tokens
from embedstore.models.reference_encoder import ReferenceEncoder

SIZES = [(61, 47), (47, 90), (32, 32), (203, 64), (20, 25)]
PROMPTS = ["A Pink_Primrose, in bloom!", "owl"]


@pytest.fixture
def pictures(tmp_path):
    (tmp_path / "pictures").mkdir()
    for seed, size in enumerate(SIZES):
        picture(seed, size).save(tmp_path / "pictures" / f"{seed}.png")
    return [Image.open(path) for path in sorted((tmp_path / "pictures").iterdir())]


def embed_with_embedstore(model, tmp_path, precision):
    encode_images(tmp_path / "pictures", out=tmp_path / "store", model=model, precision=precision)
    table = put(tmp_path / "classes.csv", "id,name\n" + "".join(f'{n},"{text}"\n' for n, text in enumerate(PROMPTS)))
    build_prototypes(out=tmp_path / "index", classes=table, templates="bare", model=model, precision=precision)
    return vectors(tmp_path / "store"), prototypes(tmp_path / "index"), info(tmp_path / "index").temperature


@pytest.mark.parametrize("precision", ["float32", "auto"])
@pytest.mark.parametrize("family", ["clip", "siglip", "naflex"])
def test_both_towers_agree_with_transformers(family, precision, build_model, pictures, tmp_path):
    folder = build_model(family)
    model = tf.AutoModel.from_pretrained(folder)
    tokenizer = tf.AutoTokenizer.from_pretrained(folder, padding_side="right")
    if family == "clip":
        text = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    else:
        cleaned = ["a pink primrose in bloom", "owl"]
        text = tokenizer(cleaned, padding="max_length", max_length=64, return_attention_mask=False, return_tensors="pt")
    with torch.no_grad():
        expected = model(**text, **tf.AutoImageProcessor.from_pretrained(folder)(pictures, return_tensors="pt"))

    reference = ReferenceEncoder(open_checkpoint(str(folder)), "cpu")
    assert cosines(np.stack(reference.embed(pictures)), expected.image_embeds).min() > 0.9999
    assert reference.embed([b"not an image"]) == [None]

    images, texts, temperature = embed_with_embedstore(folder, tmp_path, precision)
    floor = 0.999999 if precision == "float32" else 0.999
    assert cosines(images, expected.image_embeds).min() > floor
    assert cosines(texts, expected.text_embeds).min() > floor
    assert cosines(images[0], images[1]) < 0.99  # or agreeing would be easy
    assert temperature == pytest.approx(1 / model.logit_scale.exp().item())


def test_both_towers_agree_with_open_clip(build_model, pictures, tmp_path, caplog):
    import open_clip

    name = f"local-dir:{build_model('open_clip')}"
    model, preprocess = open_clip.create_model_from_pretrained(name)
    with torch.no_grad():
        expected_images = model.eval().encode_image(torch.stack([preprocess(image) for image in pictures]))
        expected_texts = model.encode_text(open_clip.get_tokenizer(name)(PROMPTS))

    images, texts, temperature = embed_with_embedstore(build_model("open_clip"), tmp_path, "float32")
    assert cosines(images, expected_images).min() > 0.99998
    assert cosines(texts, expected_texts).min() > 0.99998
    assert temperature == pytest.approx(1 / model.logit_scale.exp().item())
    assert "cut short" not in caplog.text
    build_prototypes(out=tmp_path / "long", classes=["owl " * 15], templates="bare", model=build_model("open_clip"))
    assert "cut short" in caplog.text


@needs_shared
def test_the_default_model_gives_the_reference_vectors(tmp_path):
    import pyarrow.parquet as pq

    reference = pq.read_table(SHARED / "reference" / "imagenette-500.parquet").to_pylist()[::125]
    reference.sort(key=lambda row: row["path"].rpartition("/")[2])
    encode_images([SHARED / "imagenette-500" / row["path"] for row in reference], out=tmp_path / "store")
    assert cosines(vectors(tmp_path / "store"), [row["embedding"] for row in reference]).min() > 0.999
    # Users' stores carry this id, so it may never change.
    assert info(tmp_path / "store").space_id == "fef1a37a56cf090bebf83161946dd73e4ba06ec12ac710dc11ace1722d898335"

    names = pq.read_table(SHARED / "reference" / "imagenet-prototypes.parquet").to_pylist()[::125]
    shouted = [row["name"].upper() for row in names]
    build_prototypes(out=tmp_path / "index", classes=shouted, templates="single", store=tmp_path / "store")
    assert cosines(prototypes(tmp_path / "index"), [row["embedding"] for row in names]).min() > 0.999


def test_the_space_follows_weights_and_recipe_but_not_the_folder(build_model, tiny_model, tmp_path):
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    original = open_checkpoint(str(tiny_model)).space.id
    assert open_checkpoint(str(copy)).space.id == original
    assert open_checkpoint(str(build_model("siglip", seed=1))).space.id != original
    config = json.loads((copy / "preprocessor_config.json").read_text())
    put(copy / "preprocessor_config.json", json.dumps(config | {"resample": 0}))
    assert open_checkpoint(str(copy)).space.id != original


def test_a_store_refuses_another_model_and_finds_its_own_after_a_move(
    build_model, tiny_model, photos, encode, tmp_path
):
    encode(photos, model=shutil.copytree(tiny_model, tmp_path / "before"))
    with pytest.raises(SpaceMismatch):
        encode(photos, model=build_model("siglip", seed=1))
    (tmp_path / "before").rename(tmp_path / "after")
    put(photos / "new.jpg", 10)
    with pytest.raises(EmbedstoreError, match="If it has moved"):
        encode(photos, model=None)
    assert encode(photos, model=tmp_path / "after") == {"encoded": 1, "unchanged": 3}
    put(photos / "newer.jpg", 11)
    assert encode(photos, model=None) == {"encoded": 1, "unchanged": 4}


def test_pickled_and_sharded_weights_give_the_same_vectors(tiny_model, photos, encode, store, tmp_path):
    encode(photos)
    model = tf.AutoModel.from_pretrained(tiny_model)
    for layout in ("pickled", "sharded"):
        folder = shutil.copytree(tiny_model, tmp_path / layout, ignore=shutil.ignore_patterns("*.safetensors"))
        if layout == "pickled":
            torch.save(model.state_dict(), folder / "pytorch_model.bin")
        else:
            model.save_pretrained(folder, max_shard_size="100KB")
        encode(photos, model=folder, out=tmp_path / f"{layout}-store")
        assert cosines(vectors(tmp_path / f"{layout}-store"), vectors(store)).min() > 0.9999


def test_merging_joins_the_most_alike_tokens_by_their_weighted_mean():
    x = torch.tensor([[[9.0, 9], [0, 1], [1, 0], [4, 0], [-1, -1]]])
    merged, sizes = merge_tokens(x, torch.tensor([[1.0, 1, 2, 1, 1]]), x, 1)
    assert merged.tolist() == [[[9, 9], [2, 0], [-1, -1], [0, 1]]]
    assert sizes.tolist() == [[1, 3, 1, 1]]


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_fast_vectors_are_marked_close_and_made_again_without_the_flag(family, build_model, photos, encode, store):
    model = build_model(family)
    assert encode(photos, model=model, fast=True) == {"encoded": 3}
    assert all(encoder.endswith("/fast") for encoder in column(store, "encoder"))
    assert encode(photos, model=model, fast=True) == {"unchanged": 3}
    fast = vectors(store)
    put(photos / "foxes/twin.jpg", 2)
    assert encode(photos, model=model) == {"encoded": 3, "reused": 1}
    assert not any(encoder.endswith("/fast") for encoder in column(store, "encoder"))
    assert 0.97 < cosines(fast, vectors(store)[:3]).min() < 1 - 1e-6
    assert encode(photos, model=model, fast=True) == {"unchanged": 4}
    np.testing.assert_allclose(fast, unit(fast), atol=1e-5)


def test_what_is_not_a_model_is_named_as_such(photos, encode, store, tmp_path):
    put(tmp_path / "bert" / "config.json", '{"model_type": "bert"}')
    with pytest.raises(EmbedstoreError, match="a bert model"):
        encode(photos, model=tmp_path / "bert")
    assert not store.exists()
    with pytest.raises(EmbedstoreError, match="device cuda:99"):
        encode(photos, device="cuda:99")
