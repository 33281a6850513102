"""Model folders as they are published: each setting is honoured or refused, and never ignored."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers as tf
from PIL import Image
from support import cosines, put, vectors

from embedstore import EmbedstoreError, build_prototypes
from embedstore.models.checkpoint import open_checkpoint


def edited(model, folder, file, **changes):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    put(folder / file, json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("siglip", {"rescale_factor": 1 / 100}),
        ("siglip", {"do_rescale": False, "image_mean": 120, "image_std": 60}),
        ("siglip", {"size": [32, 32], "image_mean": 0.4, "do_normalize": None}),
        ("clip", {"size": 32, "crop_size": [32, 32]}),
        ("clip", {"size": {"height": 32, "width": 32}, "do_center_crop": False}),
    ],
    ids=str,
)
def test_each_spelling_gives_transformers_vectors(family, changes, build_model, photos, encode, store, tmp_path):
    folder = edited(build_model(family), tmp_path / "model", "preprocessor_config.json", **changes)
    pictures = [Image.open(path) for path in sorted(photos.rglob("*.jpg"))]
    with torch.no_grad():
        inputs = tf.AutoImageProcessor.from_pretrained(folder)(pictures, return_tensors="pt")
        expected = tf.AutoModel.from_pretrained(folder).get_image_features(**inputs).pooler_output
    encode(photos, model=folder, precision="float32")
    assert cosines(vectors(store), expected).min() > 0.99999


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"do_resize": False}, "do_resize off"),
        ({"do_center_crop": False}, "do_center_crop off"),
        ({"size": {"shortest_edge": 32, "longest_edge": 40}}, "longest_edge"),
        ({"size": {"height": 40, "width": 40}}, "crop_size after a fixed size"),
        ({"size": {"max_height": 32, "max_width": 32}}, "no 'height'"),
        ({"size": 20}, "crop_size above"),
        ({"size": 64, "crop_size": 64}, "64 x 64 pixels, and not 32"),
        ({"image_mean": [1, 2]}, "one number, or three"),
        ({"resample": "smooth"}, "resample 'smooth'"),
    ],
    ids=str,
)
def test_a_setting_that_is_not_implemented_is_refused(changes, cause, build_model, tmp_path):
    with pytest.raises(EmbedstoreError, match=cause):
        open_checkpoint(str(edited(build_model("clip"), tmp_path, "preprocessor_config.json", **changes)))


def test_a_git_lfs_pointer_is_named(tiny_model, tmp_path):
    put(
        shutil.copytree(tiny_model, tmp_path / "m") / "model.safetensors",
        "version https://git-lfs.github.com/spec/v1\n",
    )
    with pytest.raises(EmbedstoreError, match="git lfs pull"):
        open_checkpoint(str(tmp_path / "m"))


@pytest.mark.parametrize(
    ("preprocess", "lost", "expected"),
    [
        ({}, None, "clip"),
        ({"resize_mode": "squash"}, None, "open_clip"),
        ({}, "preprocessor_config.json", "open_clip"),
        ({}, "model.safetensors", "open_clip"),
    ],
)
def test_of_two_layouts_the_converted_one_is_used_only_if_it_is_faithful(
    preprocess, lost, expected, build_model, tmp_path
):
    folder = edited(
        build_model("open_clip"),
        shutil.copytree(build_model("clip"), tmp_path / "m"),
        "open_clip_config.json",
        preprocess_cfg=preprocess,
    )
    if lost:
        (folder / lost).unlink()
    assert open_checkpoint(str(folder)).architecture == expected


def test_an_open_clip_text_tower_from_the_hub_is_not_needed_for_images(build_model, photos, encode, store, tmp_path):
    original = build_model("open_clip")
    config = json.loads((original / "open_clip_config.json").read_text())["model_cfg"]
    text = {"hf_model_name": str(tmp_path / "nowhere"), "hf_tokenizer_name": str(tmp_path / "nowhere")}
    folder = edited(original, tmp_path / "m", "open_clip_config.json", model_cfg=config | {"text_cfg": text})
    encode(photos, model=folder)
    encode(photos, model=original, out=tmp_path / "original")
    assert cosines(vectors(store), vectors(tmp_path / "original")).min() > 0.9999
    with pytest.raises(EmbedstoreError, match="no tokenizer files"):
        build_prototypes(store=store, classes=["owl"], out=tmp_path / "index")


def test_the_library_prints_nothing_of_transformers_warnings(tiny_model, tmp_path):
    text = json.loads((tiny_model / "config.json").read_text())["text_config"] | {"bos_token_id": 49406}
    folder = edited(tiny_model, tmp_path / "m", "config.json", text_config=text)
    script = f"import embedstore; embedstore.build_prototypes(model='{folder}', classes=['owl'], out='{tmp_path}/i')"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize(("classes", "limit"), [(1_000_000, "100,000 classes"), (30_000, "2,400,000 prompts")])
def test_too_many_classes_or_prompts_are_refused_before_a_model_is_looked_for(classes, limit, tmp_path):
    file = put(tmp_path / "classes.txt", "".join(f"thing {n}\n" for n in range(classes)))
    with pytest.raises(EmbedstoreError, match=limit):
        build_prototypes(classes=file, model="/nowhere", out=tmp_path / "index")
