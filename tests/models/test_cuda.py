"""The CUDA path against float32 on the CPU. Needs none of FAISS, DuckDB and open_clip, and no network."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from support import cosines, image_bytes, picture, put

from embedstore import encode_images
from embedstore.encoding.workers.loaders import Loaders
from embedstore.models.checkpoint import open_checkpoint
from embedstore.models.engine import Engine, attend_without_mask
from embedstore.models.fp8 import Fp8Linear
from embedstore.models.image_encoder import ImageEncoder
from embedstore.models.text_encoder import PromptEncoder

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


def test_overlapping_batches_do_not_mix(device, tiny_model):
    checkpoint = open_checkpoint(str(tiny_model))
    batches = [np.stack([picture(100 * n + k, (32, 32)) for k in range(35 + n % 4)]) for n in range(16)]
    exact = ImageEncoder(checkpoint, Engine.choose("cpu", "float32"))
    encoder = ImageEncoder(checkpoint, Engine.choose(device, "float16"))
    if device == "cuda":
        encoder.compile(batches[0])
    with ThreadPoolExecutor(8) as callers:
        for batch, found in zip(batches, callers.map(encoder.embed, batches), strict=True):
            assert cosines(found.vectors, exact.embed(batch).vectors).min() > 0.9995
            assert set(found.engines) == {f"torch-{device}/float16" + "+compiled" * (device == "cuda")}
            assert found.seconds > 0


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_the_gpu_decoder_takes_plain_jpegs_and_leaves_the_rest(device, family, build_model, tmp_path, monkeypatch):
    monkeypatch.setattr("embedstore.encoding.workers.local.ACCELERATED_DEVICES", (device,))
    monkeypatch.setattr("embedstore.encoding.workers.devices._may_be_cuda", lambda _: False)
    monkeypatch.setattr(Loaders, "are_all_decoding", True)
    (tmp_path / "images").mkdir()
    for seed in range(60):
        picture(seed, (90, 70)).save(tmp_path / f"images/{seed:02}.{'png' if seed % 10 == 9 else 'jpg'}")
    put(tmp_path / "images/58.jpg", image_bytes(0)[:-300])
    usual = {"sources": tmp_path / "images", "model": build_model(family), "compile": False}
    encode_images(**usual, out=tmp_path / "exact", device="cpu", precision="float32")
    assert encode_images(**usual, out=tmp_path / "shared", device=device, precision="float16").failed == 1
    rows = pq.read_table(tmp_path / "shared/embeddings").to_pylist()
    decoders = {(row["path"][-3:], row["encoder"].rpartition("/")[2]) for row in rows}
    assert decoders == {("jpg", "nvjpeg"), ("jpg", "turbojpeg"), ("png", "pillow-v3")}
    assert cosines(stored(tmp_path / "shared"), stored(tmp_path / "exact")).min() > 0.999


def test_fp8_is_close_to_float32(device):
    if device == "cuda" and not Engine.choose("cuda").has_eight_bits:
        pytest.skip("needs a GPU with FP8")
    if device == "cpu" and torch.__version__ < "2.14":
        pytest.skip("needs a torch whose FP8 on a CPU takes a scale for each row")
    x, weight, bias = (torch.randn(*shape, device=device) for shape in ((2, 16, 64), (128, 64), (128,)))
    found = Fp8Linear(weight, bias, torch.float16)(x.half())
    assert (found.dtype, found.shape) == (torch.float16, (2, 16, 128))
    assert cosines(found.float().cpu(), (x @ weight.T + bias).cpu()).min() > 0.997


def test_a_bias_in_an_extra_channel_equals_a_mask(device):
    qkv = torch.randn(3, 2, 4, 9, 16, device=device)
    bias = torch.rand(2, 9, device=device).mul(20).log()
    expected = torch.nn.functional.scaled_dot_product_attention(*qkv, attn_mask=bias[:, None, None])
    torch.testing.assert_close(attend_without_mask(qkv, bias), expected, atol=1e-4, rtol=1e-4)


def test_prompts_agree_with_float32(device, tiny_model):
    checkpoint = open_checkpoint(str(tiny_model))
    prompts = ["an owl", "a hen at dawn"]
    exact = PromptEncoder(checkpoint, device="cpu", precision="float32").embed(prompts)
    assert cosines(PromptEncoder(checkpoint, device=device).embed(prompts), exact).min() > 0.999
