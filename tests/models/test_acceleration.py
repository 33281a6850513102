"""Each accelerated step, as far as it can be run without a GPU, and the guard that turns a faulty one off."""

import shutil
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as tf
from support import column, cosines, picture, put
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from embedstore import cores
from embedstore.models import eight_bits
from embedstore.models.checkpoint import open_checkpoint
from embedstore.models.engine import Engine
from embedstore.models.image_encoder import ImageEncoder, engine_for
from embedstore.models.networks.weights import Weights

CPU = torch.device("cpu")
PIXELS = np.stack([picture(seed, (32, 32)) for seed in range(7)])
on_x86 = pytest.mark.skipif(not Engine(CPU).has_eight_bits, reason="needs an x86 CPU")


@pytest.fixture(autouse=True, scope="module")
def fake_cuda_belongs_to_the_main_thread():
    """Without a GPU, torch 2.11 keeps a stand-in for CUDA in the first thread to need one, and crashes once it ends."""
    with FakeTensorMode():
        pass


@pytest.fixture
def checkpoint(build_model):
    return open_checkpoint(str(build_model("siglip", width=64)))


@pytest.fixture
def exact(checkpoint):
    return ImageEncoder(checkpoint, Engine(CPU)).embed(PIXELS).vectors


@on_x86
def test_int8_keeps_small_channels_beside_a_huge_one():
    torch.manual_seed(0)
    x, weight = torch.randn(50, 256), torch.randn(96, 256)
    x[:, 7] *= 40
    weight[:, 7] = 0
    assert cosines(eight_bits.Int8Linear(weight, None, torch.float32)(x), x @ weight.T).mean() > 0.999


@on_x86
def test_int8_does_not_overflow_on_the_largest_inputs():
    signs = torch.randint(2, (8, 64)) * 2.0 - 1
    x = signs @ eight_bits.rotation().T  # every level is at its limit once it is rotated
    torch.testing.assert_close(eight_bits.Int8Linear(x, None, torch.float32)(x), x @ x.T, atol=1.5, rtol=0)


@on_x86
def test_int8_is_the_default_only_where_it_pays(checkpoint, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    wide = replace(checkpoint, dimension=768)
    cases = [(wide, "auto", 1000), (wide, "auto", 3), (wide, "float32", 1000), (checkpoint, "auto", 1000)]
    chosen = [engine_for(model, "cpu", precision, fast=False, images=n).eight_bits for model, precision, n in cases]
    assert chosen == [True, False, False, False]


def broken(*_, **__):
    raise RuntimeError("no such kernel")


@on_x86
@pytest.mark.parametrize(
    ("target", "fault", "step", "left"),
    [
        (None, None, None, "float32+onednn+int8"),
        ("torch.ops.onednn.qlinear_pointwise", broken, "int8, because it failed (no such kernel)", "float32+onednn"),
        (
            "embedstore.models.eight_bits.rotation",
            lambda: torch.rand(64, 64),
            "int8, because its vectors",
            "float32+onednn",
        ),
        ("torch.ops.mkldnn._linear_pointwise", broken, "oneDNN", "float32+int8"),
    ],
)
def test_a_faulty_step_is_turned_off_with_one_warning(target, fault, step, left, checkpoint, exact, caplog):
    encoder = ImageEncoder(checkpoint, Engine(CPU, packed=True, eight_bits=True))
    with mock.patch(target, fault) if target else nullcontext():
        found = [encoder.embed(PIXELS) for _ in range(2)][-1]
    assert found.engines == [f"torch-cpu/{left}"] * 7
    assert cosines(found.vectors, exact).min() > 0.999
    assert [step in message for message in caplog.messages] == [True] * bool(step)


def test_half_precision_that_overflows_is_turned_off_and_the_store_says_so(
    tiny_model, photos, encode, store, tmp_path, caplog
):
    model = tf.AutoModel.from_pretrained(tiny_model)
    model.vision_model.encoder.layers[0].mlp.fc2.bias.data[0] = 1e6
    model.save_pretrained(loud := shutil.copytree(tiny_model, tmp_path / "loud"))
    encode(photos, model=loud, precision="float16")
    assert caplog.text.count("without half precision") == 1
    assert all("/float32" in name for name in column(store, "encoder"))


def test_a_later_vector_that_is_not_finite_is_redone_in_float32(checkpoint, exact):
    (encoder := ImageEncoder(checkpoint, Engine(CPU, torch.float16))).embed(PIXELS)
    tower = encoder._tower
    encoder._tower = lambda *arguments: tower(*arguments).index_fill(0, torch.tensor([2]), torch.inf)
    found = encoder.embed(PIXELS)
    assert found.engines[1:4] == ["torch-cpu/float16", "torch-cpu/float32", "torch-cpu/float16"]
    np.testing.assert_allclose(found.vectors[2], exact[2], atol=1e-5)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory")], ids=["cuda", "mps"]
)
def test_the_batch_is_halved_until_it_fits(error, checkpoint, exact):
    (encoder := ImageEncoder(checkpoint, Engine(CPU))).embed(PIXELS)
    tower = encoder._tower

    def cramped(batch, fast):
        if len(batch) > 2:
            raise error
        return tower(batch)

    encoder._tower = cramped
    np.testing.assert_allclose(encoder.embed(PIXELS).vectors, exact, atol=1e-5)


@pytest.mark.parametrize("fast", [False, True])
def test_every_batch_size_runs_in_two_compiled_graphs(fast, checkpoint):
    torch.compiler.reset()
    graphs, many = [], PIXELS[np.arange(256) % 7]
    encoder = ImageEncoder(checkpoint, Engine(CPU), fast=fast)
    encoder._largest_batch = 1024  # as on a GPU
    expected = encoder.embed(many).vectors
    encoder.compile(PIXELS, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for size in (1, 2, 8, 31, 32, 64, 100, 128, 193, 255, 256):
        found = encoder.embed(many[:size])
        assert found.engines[0] == "torch-cpu/float32" + "+compiled" * (size >= 32)
        assert cosines(found.vectors, expected[:size]).min() > 0.9999
    assert len(graphs) == 2


def test_a_compiler_that_fails_is_turned_off(checkpoint, exact, caplog):
    torch.compiler.reset()
    encoder = ImageEncoder(checkpoint, Engine(CPU))
    for _ in range(2):
        encoder.compile(PIXELS, backend=broken)
    assert encoder.embed(PIXELS).engines[0] == "torch-cpu/float32"
    assert caplog.text.count("without compilation") == 1


@pytest.mark.parametrize(("compile", "seconds", "compiles"), [(None, 600, False), (None, 0, True), (False, 0, False)])
def test_a_job_is_compiled_once_it_is_seen_to_be_long(compile, seconds, compiles, encode, tmp_path, monkeypatch):
    for seed in range(40):
        put(tmp_path / f"images/{seed}.jpg", seed)
    monkeypatch.setattr("embedstore.encoding.workers.local.ACCELERATED", ("cpu",))
    monkeypatch.setattr("embedstore.encoding.workers.local.COMPILE_FROM", seconds)
    monkeypatch.setattr(ImageEncoder, "compile", called := mock.Mock())
    encode(tmp_path / "images", compile=compile, precision="float32")
    assert called.called == compiles


@pytest.mark.parametrize(
    "decode", [broken, lambda files, *_: [torch.zeros(3, 47, 61)] * len(files)], ids=["fails", "is wrong"]
)
def test_a_faulty_gpu_decoder_is_turned_off(decode, encode, store, tmp_path, monkeypatch, caplog):
    for seed in range(40):
        put(tmp_path / f"images/{seed}.jpg", seed)
    monkeypatch.setattr("embedstore.encoding.workers.local.ACCELERATED", ("cpu",))
    monkeypatch.setattr("embedstore.encoding.workers.loaders.Loaders.are_all_decoding", True)
    monkeypatch.setattr("torchvision.io.decode_jpeg", decode)
    assert encode(tmp_path / "images", compile=False) == {"encoded": 40}
    assert caplog.text.count("without GPU decoding") == 1
    assert all(name.endswith("/turbojpeg") for name in column(store, "encoder"))


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch, though no GPU")
@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_the_cuda_path_on_fake_tensors(family, fast, build_model, monkeypatch):
    """They have a device, a type and a shape, and refuse to be mixed with the CPU's."""
    checkpoint = open_checkpoint(str(build_model(family)))
    for name in ("Stream", "Event", "stream", "device"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(FakeTensor, "numpy", lambda tensor: tensor, raising=False)
    engine = Engine(torch.device("cuda", 0), torch.float16, eight_bits=fast)
    encoder = ImageEncoder(checkpoint, engine, fast=fast)
    # The mode is a thread's own.
    monkeypatch.setattr(encoder._thread, "submit", lambda *call: mock.Mock(result=partial(*call)))
    monkeypatch.setattr(Weights, "open", mock.Mock(return_value=Weights.open(checkpoint.weights)))
    with FakeTensorMode(allow_non_fake_inputs=True):
        encoder._tower = checkpoint.family.image_tower(checkpoint, engine)
        found, _, _ = encoder._on_cuda(torch.zeros(5, 32, 32, 3, dtype=torch.uint8))
    assert (found.device, found.dtype, found.shape) == (CPU, torch.float32, (5, checkpoint.dimension))
    torch.cuda.Event.return_value.synchronize.assert_called_once()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "350000 100000"}, 4),
        ({"pod/cpu.max": "200000 100000", "pod/box/cpu.max": "max 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "800000", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cores_are_counted_by_the_containers_quota(files, expected, tmp_path, monkeypatch):
    for name, text in files.items():
        put(tmp_path / name, text)
    monkeypatch.setattr(cores, "CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "MEMBERSHIP", put(tmp_path / "membership", "0::/pod/box\n"))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert cores.usable_cores() == expected
