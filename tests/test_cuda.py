"""The CUDA path against float32 on the CPU. Needs none of FAISS, DuckDB and open_clip, and no network."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from support import cosines, picture, put

from embedstore import encode_images
from embedstore.models.checkpoint import open_checkpoint
from embedstore.models.engine import Engine
from embedstore.models.image_encoder import ImageEncoder
from embedstore.models.prompts import PromptEncoder

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
# On the CPU too, in the GPU's precision, so that these tests are known to work before they meet one.
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


def stored(store):
    return pq.read_table(store / "embeddings").sort_by("path")["embedding"].to_pylist()


@pytest.mark.parametrize("family", ["clip", "siglip", "naflex"])
def test_half_precision_agrees_with_float32(device, family, build_model, tmp_path):
    for seed in range(40):
        put(tmp_path / f"images/{seed:02}.jpg", seed)
    usual = {"sources": tmp_path / "images", "model": build_model(family)}
    encode_images(**usual, out=tmp_path / "exact", device="cpu", precision="float32")
    encode_images(**usual, out=tmp_path / "half", device=device, precision="float16")
    encode_images(**usual, out=tmp_path / "fast", device=device, precision="float16", fast=True)
    assert cosines(stored(tmp_path / "half"), stored(tmp_path / "exact")).min() > 0.9995
    assert cosines(stored(tmp_path / "fast"), stored(tmp_path / "exact")).min() > 0.95


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=needs_cuda)])
def test_overlapping_batches_do_not_mix(device, compile, tiny_model):
    checkpoint = open_checkpoint(str(tiny_model))
    batches = [[np.asarray(picture(100 * n + k, (32, 32))) for k in range(5 + n % 4)] for n in range(32)]
    exact = ImageEncoder(checkpoint, Engine.choose("cpu", "float32"))
    encoder = ImageEncoder(checkpoint, Engine.choose(device, "float16"), compile=compile)
    with ThreadPoolExecutor(8) as callers:
        for batch, (found, seconds) in zip(batches, callers.map(encoder.embed, batches), strict=True):
            assert cosines(found, exact.embed(batch)[0]).min() > 0.9995
            assert seconds > 0


def test_prompts_agree_with_float32(device, tiny_model):
    checkpoint, prompts = open_checkpoint(str(tiny_model)), ["an owl", "a hen at dawn"]
    exact = PromptEncoder(checkpoint, device="cpu", precision="float32").embed(prompts)
    assert cosines(PromptEncoder(checkpoint, device=device).embed(prompts), exact).min() > 0.999
