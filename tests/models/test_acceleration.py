"""Each accelerated step, as far as it can be run without a GPU, and the guard that turns a faulty one off."""

import io
import shutil
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import simplejpeg
import torch
import torchcodec.decoders
import transformers as tf
from support import column, cosines, picture, put
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from embedstore import resources
from embedstore.encoding.batch_sizer import BatchSizer
from embedstore.images.plain_jpegs import plain_jpeg
from embedstore.models import guard
from embedstore.models.checkpoint import open_checkpoint
from embedstore.models.engine import Engine, engine_for
from embedstore.models.image_encoder import ImageEncoder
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
        (
            "embedstore.models.kernels.linear._multiply",
            broken,
            "int8, because it failed (no such kernel)",
            "float32+onednn",
        ),
        (
            "embedstore.models.kernels.linear.rotation",
            lambda span: torch.rand(span, span),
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


@on_x86
@pytest.mark.parametrize(("slow", "left"), [(None, "+onednn+int8"), ("eight_bits", "+onednn"), ("packed", "+int8")])
def test_a_step_that_is_slower_is_turned_off(slow, left, monkeypatch, caplog):
    now = [0.0]

    def run(tower, engine, times):
        now[0] += 9 if slow and getattr(engine, slow) else 1 - 0.1 * engine.packed - 0.3 * engine.eight_bits
        return torch.ones(times, 4)

    monkeypatch.setattr(guard, "NOISE", 0.002)
    monkeypatch.setattr(guard, "time", mock.Mock(perf_counter=lambda: now[0]))
    engine, _ = guard.verify_engine(
        Engine(CPU, packed=True, eight_bits=True), lambda _: object(), run, inputs=1, name="tower"
    )
    assert str(engine) == f"torch-cpu/float32{left}"
    assert caplog.text.count("it is slower") == bool(slow)


@on_x86
def test_a_proof_is_remembered_but_a_tower_that_stops_working_is_still_caught(checkpoint, caplog):
    def start():
        with mock.patch.object(checkpoint.family, "image_tower", wraps=checkpoint.family.image_tower) as build:
            engine = ImageEncoder(checkpoint, Engine(CPU, eight_bits=True)).embed(PIXELS).engines[0]
        return engine, build.call_count

    assert [start(), start()] == [("torch-cpu/float32+int8", 2), ("torch-cpu/float32+int8", 1)]
    with mock.patch("embedstore.models.kernels.linear._multiply", broken):
        assert start()[0] == "torch-cpu/float32"
    assert caplog.text.count("without int8") == 1


@pytest.mark.parametrize(("float32_fits", "float16_fits"), [(16, 64), (3, 8), (0, 1)])
def test_the_guard_asks_a_gpu_for_no_more_than_fits(float32_fits, float16_fits, monkeypatch):
    asked = []

    def run(tower, engine, count):
        asked.append(count)
        if engine.device != CPU and count > (float32_fits if engine.dtype == torch.float32 else float16_fits):
            raise torch.OutOfMemoryError
        return torch.ones(count, 4)

    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a small GPU")
    wanted = Engine(torch.device("cuda", 0), torch.float16, automatic=True)
    assert guard.verify_engine(wanted, lambda _: object(), run, inputs=4, name="tower")[0] == wanted
    assert max(asked) == 16


@pytest.mark.parametrize(("fits", "is_compiled"), [(100, True), (20, False)])
def test_compiling_without_room_for_its_batches_does_not_end_the_run(fits, is_compiled, checkpoint, exact, caplog):
    torch.compiler.reset()
    encoder = ImageEncoder(checkpoint, Engine(CPU))
    encoder.embed(PIXELS)
    tower = encoder._tower

    def cramped(batch, fast):
        if len(batch) > fits:
            raise torch.OutOfMemoryError
        return tower(batch)

    encoder._tower = cramped
    encoder._largest_batch = 1024
    encoder.compile(PIXELS, backend="eager")
    found = encoder.embed(PIXELS[np.arange(256) % 7])
    np.testing.assert_allclose(found.vectors[:7], exact, atol=1e-5)
    assert found.engines[0].endswith("+compiled") == is_compiled
    assert ("does not fit in memory" in caplog.text) != is_compiled


@on_x86
def test_an_mlp_of_any_width_runs_in_int8(build_model):
    from embedstore.models.kernels.linear import Int8Linear

    checkpoint = open_checkpoint(str(build_model("siglip", width=64, hidden=80)))
    expected = ImageEncoder(checkpoint, Engine(CPU)).embed(PIXELS).vectors
    with mock.patch.object(Int8Linear, "__init__", autospec=True, side_effect=Int8Linear.__init__) as made:
        found = ImageEncoder(checkpoint, Engine(CPU, eight_bits=True, careful=False)).embed(PIXELS)
    assert made.call_count == 3 * 4  # every layer of every block
    assert cosines(found.vectors, expected).min() > 0.999


def test_half_precision_that_overflows_is_turned_off_and_the_store_says_so(
    tiny_model, photos, encode, store, tmp_path, caplog
):
    model = tf.AutoModel.from_pretrained(tiny_model)
    model.vision_model.encoder.layers[0].mlp.fc2.bias.data[0] = 1e6
    loud = shutil.copytree(tiny_model, tmp_path / "loud")
    model.save_pretrained(loud)
    encode(photos, model=loud, precision="float16")
    assert caplog.text.count("without half precision") == 1
    assert all("/float32" in name for name in column(store, "encoder"))


def test_a_later_vector_that_is_not_finite_is_redone_in_float32(checkpoint, exact):
    encoder = ImageEncoder(checkpoint, Engine(CPU, torch.float16))
    encoder.embed(PIXELS)
    tower = encoder._tower
    encoder._tower = lambda *arguments: tower(*arguments).index_fill(0, torch.tensor([2]), torch.inf)
    found = encoder.embed(PIXELS)
    assert found.engines[1:4] == ["torch-cpu/float16", "torch-cpu/float32", "torch-cpu/float16"]
    np.testing.assert_allclose(found.vectors[2], exact[2], atol=1e-5)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory")], ids=["cuda", "mps"]
)
def test_the_batch_is_halved_until_it_fits(error, checkpoint, exact):
    encoder = ImageEncoder(checkpoint, Engine(CPU))
    encoder.embed(PIXELS)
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
    graphs = []
    many = PIXELS[np.arange(256) % 7]
    encoder = ImageEncoder(checkpoint, Engine(CPU), fast=fast)
    encoder._largest_batch = 1024  # as on a GPU
    expected = encoder.embed(many).vectors
    encoder.compile(PIXELS, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for size in (1, 2, 8, 31, 32, 64, 100, 128, 193, 255, 256):
        found = encoder.embed(many[:size])
        assert found.engines[0] == "torch-cpu/float32" + "+compiled" * (size >= 32)
        assert cosines(found.vectors, expected[:size]).min() > 0.9999
    assert len(graphs) == 2


def test_fp8_that_was_too_slow_by_itself_is_tried_again_compiled(checkpoint, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr("embedstore.models.engine.Engine._is_int8", False)  # so that the CPU stands in for a GPU
    monkeypatch.setattr(guard, "slowness", mock.Mock(side_effect=["slower", "slower", None, None]))
    encoder = ImageEncoder(checkpoint, Engine(CPU, eight_bits=True))
    encoder._largest_batch = 1024
    encoder.compile(PIXELS, backend="eager")
    engines = [encoder.embed(PIXELS[np.arange(size) % 7]).engines[0] for size in (7, 32)]
    assert engines == ["torch-cpu/float32", "torch-cpu/float32+int8+compiled"]


def test_only_compiled_batches_may_use_cudnn_attention(checkpoint):
    encoder = ImageEncoder(checkpoint, Engine(CPU))
    encoder.embed(PIXELS)
    encoder._largest_batch = 1024
    encoder._tower = encoder_tower = mock.Mock(side_effect=lambda pixels, _: seen(len(pixels)))
    encoder._compiled = mock.Mock(side_effect=encoder_tower.side_effect)
    allowed = {}

    def seen(size):
        allowed[size] = torch.backends.cuda.cudnn_sdp_enabled()
        return torch.ones(size, 4)

    for size in (7, 32):
        encoder.embed(PIXELS[np.arange(size) % 7])
    assert allowed == {7: False, 32: True}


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
    monkeypatch.setattr("embedstore.encoding.workers.local.ACCELERATED_DEVICES", ("cpu",))
    monkeypatch.setattr("embedstore.encoding.workers.local.MIN_SECONDS_TO_COMPILE", seconds)
    monkeypatch.setattr("embedstore.encoding.workers.local.TIMED_BATCHES", 1)
    called = mock.Mock()
    monkeypatch.setattr(ImageEncoder, "compile", called)
    encode(tmp_path / "images", compile=compile, precision="float32")
    assert called.called == compiles


@pytest.fixture
def gpu_decodes(tmp_path, monkeypatch):
    """On the CPU, forty JPEGs with subsampled colour and forty without."""
    (tmp_path / "images").mkdir()
    for seed in range(80):
        picture(seed, (90, 70)).save(tmp_path / f"images/{seed:02}.jpg", subsampling=seed % 2 * 2)
    monkeypatch.setattr("embedstore.encoding.workers.local.ACCELERATED_DEVICES", ("cpu",))
    monkeypatch.setattr("embedstore.encoding.workers.loaders.Loaders.are_all_decoding", True)
    monkeypatch.setattr(BatchSizer, "after", lambda pace, *_: pace)
    monkeypatch.setattr("embedstore.encoding.dispatch.BatchSizer", partial(BatchSizer, at_once=1))
    return tmp_path / "images"


def decoders(store):
    return [name.rpartition("/")[2] for name in column(store, "encoder")]


@pytest.mark.parametrize(
    "decode", [broken, lambda files, **_: [torch.zeros(3, 70, 90)] * len(files)], ids=["fails", "is wrong"]
)
def test_a_faulty_gpu_decoder_is_turned_off(decode, gpu_decodes, encode, store, monkeypatch, caplog):
    monkeypatch.setattr("torchcodec.decoders.decode_jpeg", decode)
    assert encode(gpu_decodes, compile=False) == {"encoded": 80}
    assert caplog.text.count("without GPU decoding") == 2
    assert set(decoders(store)) == {"turbojpeg"}


@pytest.mark.parametrize("sound_at_first", [False, True])
def test_the_gpu_keeps_the_kinds_that_it_decodes_well(sound_at_first, gpu_decodes, encode, store, monkeypatch, caplog):
    calls = []
    decode = torchcodec.decoders.decode_jpeg

    def spoils_subsampled(files, **options):
        spoilt = [simplejpeg.decode_jpeg_header(file.numpy().tobytes())[3] == "420" for file in files]
        calls.append(spoilt)
        is_early = sound_at_first and sum(map(all, calls)) <= 2  # one check: its vectors, and then its time
        return [image * (is_early or not bad) for image, bad in zip(decode(files, **options), spoilt, strict=True)]

    monkeypatch.setattr("torchcodec.decoders.decode_jpeg", spoils_subsampled)
    monkeypatch.setattr("embedstore.encoding.workers.nvjpeg.IMAGES_BETWEEN_CHECKS", 32)
    encode(gpu_decodes, compile=False)
    assert caplog.text.count("without GPU decoding") == caplog.text.count("without GPU decoding for 420 JPEGs") == 1
    assert "nvjpeg" in decoders(store)[::2]
    assert (decoders(store)[1::2].count("nvjpeg") > 0) == sound_at_first


@pytest.mark.parametrize(
    ("size", "options", "taken"),
    [
        ((70, 64), {}, True),
        ((70, 63), {}, False),
        ((40, 32), {"subsampling": 0}, True),
        ((40, 31), {"subsampling": 0}, False),
        ((70, 64), {"progressive": True}, False),
    ],
)
def test_the_gpu_is_offered_only_jpegs_whose_colour_is_shrunk_enough(size, options, taken, checkpoint):
    jpeg = io.BytesIO()
    picture(0, size).save(jpeg, "JPEG", **options)
    assert bool(plain_jpeg(jpeg.getvalue(), checkpoint.preprocess)) == taken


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
    monkeypatch.setattr(Weights, "for_torch", mock.Mock(return_value=Weights.for_torch(checkpoint.weights)))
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
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "MEMBERSHIP", put(tmp_path / "membership", "0::/pod/box\n"))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert resources.usable_cores() == expected
