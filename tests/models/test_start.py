"""What a start leaves out, and the places where a model has to start."""

import os
import random
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf
from support import cosines, put

from embedstore import Embedder, resources
from embedstore.encoding.workers import loaders
from embedstore.models import engine as engines
from embedstore.models.checkpoint import DEFAULT_MODEL, open_checkpoint
from embedstore.models.engine import Engine
from embedstore.models.text_encoder import PromptEncoder
from embedstore.models.tokenizer import FastTokenizer, SentencePieceTokenizer, canonical, load_tokenizer
from embedstore.prompts.imagenet import imagenet_names
from embedstore.prompts.vocabulary import WORDS, embed_vocabulary, encode_words

SCRIPTS = [
    (0x20, 0x7F),  # ASCII
    (0xA0, 0x250),  # Latin
    (0x300, 0x530),  # combining marks, Greek, Cyrillic
    (0x590, 0x700),  # Hebrew, Arabic
    (0x900, 0xE80),  # Indic scripts, Thai
    (0x2000, 0x2800),  # spaces, punctuation, symbols
    (0x3040, 0x3100),  # kana
    (0x4E00, 0x6000),  # Chinese
    (0xAC00, 0xB000),  # Korean
    (0xFF00, 0xFFF0),  # full-width forms
    (0x1F300, 0x1F700),  # emoji
]
PHRASES = ["Ein Müllwagen, früh!", "красный велосипед", "赤い自転車", "一辆红色的自行车", "دراجة حمراء", "लाल साइकिल"]


def many_strings():
    chance = random.Random(0)

    def word():
        if chance.random() < 0.4:
            return chance.choice([*WORDS, *PHRASES * 20, "<eos>", "</s>", "▁", "▁▁", "\t\n", "12.50"])
        first, last = chance.choice(SCRIPTS)
        return "".join(chr(chance.randrange(first, last)) for _ in range(chance.randint(1, 7)))

    mixed = [" ".join(word() for _ in range(chance.randint(1, 12))) for _ in range(4000)]
    return ["", " ", "!", *PHRASES, *imagenet_names(), *mixed]


def run_python(script, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, env=environment)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.parametrize("model", [DEFAULT_MODEL, "google/siglip-base-patch16-224"])
def test_sentencepiece_gives_the_ids_of_transformers(model):
    from huggingface_hub import snapshot_download

    folder = snapshot_download(model, allow_patterns=["*.json", "*.model"])
    strings = many_strings()
    reference = tf.AutoTokenizer.from_pretrained(folder)
    expected = reference([canonical(text) for text in strings], truncation=True, max_length=64)["input_ids"]
    tokenizer = load_tokenizer(Path(folder), canonical)
    assert isinstance(tokenizer, SentencePieceTokenizer) and tokenizer.pad_id == reference.pad_token_id
    found = tokenizer.encode(strings, 64)
    assert [text for text, a, b in zip(strings, found, expected, strict=True) if a != b] == []


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_a_converted_tokenizer_is_cached_until_its_files_change(family, build_model, tmp_path):
    folder = shutil.copytree(build_model(family), tmp_path / "model")
    strings = many_strings()[::5]
    expected = tf.AutoTokenizer.from_pretrained(folder)(strings, truncation=True, max_length=20)["input_ids"]
    first, second = load_tokenizer(folder), load_tokenizer(folder)
    assert isinstance(second, FastTokenizer)
    assert first.encode(strings, 20) == second.encode(strings, 20) == expected
    assert first.pad_id == second.pad_id
    put(folder / "tokenizer.json", (folder / "tokenizer.json").read_text() + " ")
    assert not isinstance(load_tokenizer(folder), FastTokenizer)


@pytest.mark.parametrize("family", ["clip", "siglip", "open_clip"])
def test_numpy_and_torch_give_the_same_prompt_vectors(family, build_model, tmp_path, monkeypatch):
    checkpoint = open_checkpoint(str(build_model(family)))
    prompts = ["an owl", "A hen, at dawn!"]
    in_numpy = PromptEncoder(checkpoint, precision="float32")
    expected = in_numpy.embed(prompts)
    monkeypatch.setenv("EMBEDSTORE_CACHE", str(tmp_path))
    in_torch = PromptEncoder(checkpoint, precision="float32")
    in_torch.load()
    np.testing.assert_allclose(in_torch.embed(prompts), expected, atol=1e-4)
    assert in_numpy._torch_tower is None and in_torch.encoded == 2


def test_a_wait_for_prompts_is_announced_once(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr("embedstore.models.text_encoder.NOTICEABLE_SECONDS", 0)
    with caplog.at_level("INFO"):
        Embedder(tiny_model).texts(WORDS[:100])
    assert [message.partition(" will")[0] for message in caplog.messages] == ["Encoding 68 more prompts"]


def test_bfloat16_weights_go_to_torch(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    tf.AutoModel.from_pretrained(tiny_model, dtype=torch.bfloat16).save_pretrained(folder)
    assert cosines(Embedder(folder).texts("an owl"), Embedder(tiny_model).texts("an owl")) > 0.999


def test_a_first_search_with_the_default_model_imports_no_large_library(photos, encode, store):
    encode(photos, model=None)
    script = """
        import sys, embedstore
        print(len(embedstore.search(sys.argv[1], "a red bicycle")))
        print(*{"torch", "transformers", "scipy", "duckdb"} & sys.modules.keys())
    """
    assert run_python(script, store) == ["3"]


def test_the_shipped_vocabulary_is_what_the_default_model_gives():
    encoder = PromptEncoder(open_checkpoint(DEFAULT_MODEL), precision="float32")
    shipped = embed_vocabulary(encoder)
    assert (len(shipped), encoder.encoded) == (len(WORDS), 0)
    np.testing.assert_allclose(shipped[::-20], encode_words(encoder, WORDS[::-20]), atol=5e-4)


def test_a_classifier_and_a_searcher_that_have_answered_work_in_a_forked_child(build_model, photos, tmp_path):
    script = """
        import os, signal, sys, numpy as np, embedstore
        sys.path.append("tests")
        from support import make_store, unit
        model, image, store = sys.argv[1:]
        vectors = unit(np.random.default_rng(0).normal(size=(5000, 64)))
        embedstore.build_search(make_store(store, vectors))
        classifier, searcher = embedstore.Classifier(classes=["owl", "hen"], model=model), embedstore.Searcher(store)
        embedder = embedstore.Embedder(model)

        def answers(word):
            texts = embedder.texts([f"{word} {n}" for n in range(64)])
            hits = [searcher.search(vectors[:n], 1, where) for n in (1, 4) for where in (None, f"path <> '{word}'")]
            return len(texts), classifier.predict([image] * 20)["prediction"], [each["path"] for each in hits]

        expected = answers("parent")
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(answers("child") != expected)
        print(os.waitpid(child, 0)[1], answers("again") == expected)
    """
    arguments = build_model("siglip", width=64), photos / "birds/owl.jpg", tmp_path / "store"
    assert run_python(script, *arguments) == ["0", "True"]


def test_encoding_works_where_executable_memory_is_denied(build_model, photos, store):
    script = """
        import ctypes, sys
        PR_SET_MDWE = 65
        if sys.platform != "linux" or ctypes.CDLL(None).prctl(PR_SET_MDWE, 1, 0, 0, 0):
            sys.exit(print("unsupported"))
        import embedstore
        embedstore.encode_images(sys.argv[1], out=sys.argv[2], model=sys.argv[3], fast=True)
        print(*embedstore.info(sys.argv[2]).encoders)
    """
    encoders = run_python(script, photos, store, build_model("siglip", width=64))
    if encoders == ["unsupported"]:
        pytest.skip("needs Linux 6.3")
    assert encoders == ["torch-cpu/float32/turbojpeg/fast"]


def test_on_macos_faiss_starts_no_thread_and_torchs_runtime_comes_first(tmp_path):
    """Linux stands in, with torch's libgomp under the name of its libomp."""
    runtime = Path(torch.__file__).parent / "lib/libgomp.so.1"
    if not runtime.exists():
        pytest.skip("needs a torch that brings its own libgomp")
    put(tmp_path / "torch/__init__.py", "")
    (tmp_path / "torch/lib").mkdir()
    (tmp_path / "torch/lib/libomp.dylib").symlink_to(runtime)
    script = """
        import os, sys, numpy, embedstore
        from concurrent.futures import ThreadPoolExecutor
        sys.path.insert(0, sys.argv[1])
        sys.platform = "darwin"
        os.environ.pop("KMP_DUPLICATE_LIB_OK", None)
        from embedstore.faiss_library import faiss
        print(ThreadPoolExecutor().submit(faiss.omp_get_max_threads).result(), os.environ["KMP_DUPLICATE_LIB_OK"])
        print("OMP_NUM_THREADS" in os.environ, "torch/lib/libgomp" in open("/proc/self/maps").read())
    """
    assert run_python(script, tmp_path) == ["1", "TRUE", "False", "True"]


def test_the_text_tower_and_its_guard_keep_to_a_cpu_quota(tiny_model, monkeypatch):
    seen = []
    attend = Engine.attend

    def counting(*arguments, **options):
        seen.append(torch.get_num_threads())
        return attend(*arguments, **options)

    monkeypatch.setattr(Engine, "attend", counting)
    monkeypatch.setattr(engines, "usable_cores", lambda: 3)
    usual = torch.get_num_threads()
    torch.set_num_threads(8)
    try:
        PromptEncoder(open_checkpoint(str(tiny_model)), device="cpu", precision="float16").embed(["an owl"])
    finally:
        torch.set_num_threads(usual)
    assert set(seen) == {3}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"memory.max": "max"}, 16),
        ({"pod/memory.max": str(4 << 30), "pod/box/memory.max": "max"}, 5),
        ({"memory/memory.limit_in_bytes": str(1 << 30)}, 1),
    ],
)
def test_loaders_are_counted_by_the_containers_memory(files, expected, tmp_path, monkeypatch):
    for name, text in files.items():
        put(tmp_path / name, text)
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "MEMBERSHIP", put(tmp_path / "membership", "0::/pod/box\n"))
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": 1 << 24, "SC_PAGE_SIZE": 4096}.get)
    monkeypatch.setattr(loaders, "usable_cores", lambda: 16)
    assert loaders.affordable_cores(16, model_bytes=1 << 30) == expected
