"""Training, on tiny backbones and a toy world in which a caption names its picture's colour."""

import json
import math

import numpy as np
import pyarrow.parquet as pq
import pytest
import tiny_models
import torch
from PIL import Image
from safetensors.torch import load_file
from support import put

import embedstore
from embedstore import EmbedstoreError
from embedstore.images.preprocess import Preprocess
from embedstore.sources.source import find_sources
from embedstore.training.captions import read_captions
from embedstore.training.objective import clip_loss, recall
from embedstore.training.pairs import Pairs, pair_captions

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220), "yellow": (230, 230, 30)}


def test_the_loss_is_the_papers_with_no_sibling_as_a_negative():
    random, ids = np.random.default_rng(0), [0, 1, 1, 2, 0, 3]
    images, texts = random.normal(size=(4, 5))[ids], random.normal(size=(6, 5))

    def score(i, t):
        return math.exp(images[i] @ texts[t] / np.linalg.norm(images[i]) / np.linalg.norm(texts[t]) / 0.2)

    expected = 0
    for n in range(6):
        rivals = [k for k in range(6) if k == n or ids[k] != ids[n]]
        expected -= math.log(score(n, n) / sum(score(n, k) for k in rivals)) / 12
        expected -= math.log(score(n, n) / sum(score(k, n) for k in rivals)) / 12
    found = clip_loss(torch.tensor(images), torch.tensor(texts), torch.tensor(-math.log(0.2)), torch.tensor(ids))
    assert float(found) == pytest.approx(expected, rel=1e-5)


def test_recall_counts_first_and_fifth_places():
    queries = torch.arange(7.0, 0, -1).expand(4, 7)  # each ranks candidate 0 first and 6 last
    assert recall(queries, torch.tensor([0, 4, 5, 6]), torch.eye(7), torch.arange(7)) == (0.25, 0.5)


def test_the_split_is_by_image():
    pairs = Pairs([None] * 50, [], [], np.repeat(np.arange(50), 3), 0, 0)
    training, validation = (set(pairs.image_of_caption[rows]) for rows in pairs.split(seed=1))
    assert (len(training), len(validation), training & validation) == (40, 10, set())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tokens.txt", "\ufeffa b.jpg#0 An owl, asleep\r\n\r\nc.jpg#1\tA #1 hen\r\nc.jpg#2\r\n"),
        ("captions.txt", 'image,caption\na b.jpg,"An owl, asleep"\nc.jpg,A #1 hen\n'),
        ("captions.csv", "Caption;Path\nAn owl, asleep;a b.jpg\nA #1 hen;c.jpg\n"),
        (
            "coco.json",
            json.dumps(
                {
                    "images": [{"id": 7, "file_name": "c.jpg"}, {"id": 3, "file_name": "a b.jpg"}],
                    "annotations": [
                        {"image_id": 3, "caption": "An owl, asleep\n"},
                        {"image_id": 7, "caption": "A #1 hen"},
                    ],
                }
            ),
        ),
    ],
)
def test_each_kind_of_caption_file(name, text, tmp_path):
    assert read_captions(str(put(tmp_path / name, text))) == [("a b.jpg", "An owl, asleep"), ("c.jpg", "A #1 hen")]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    root, random, lines = tmp_path_factory.mktemp("world"), np.random.default_rng(0), ["ghost.png#0 nothing"]
    for name, colour in COLOURS.items():
        (root / "images" / name).mkdir(parents=True)
        for n in range(10):
            pixels = (colour + random.normal(0, 20, (32, 32, 3))).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(root / "images" / name / f"{name}{n}.png")
            lines += [f"{name}{n}.png#0 {name}", f"{name}{n}.png#1 a {name} one"][: 2 * (n > 0 or name != "red")]
    return {
        "images": root / "images",
        "captions": put(root / "captions.txt", "\n".join(lines)),
        "image_backbone": tiny_models.timm_backbone(root / "image"),
        "text_backbone": tiny_models.text_backbone(root / "text"),
        "epochs": 4,
    }


@pytest.mark.parametrize("frozen", [True, False], ids=["frozen", "everything"])
def test_a_trained_model_classifies_what_its_captions_named(frozen, world, tmp_path, caplog):
    summary = embedstore.train(**world, out=(model := tmp_path / "model"), freeze_backbones=frozen)
    assert (summary.images, summary.captions_without_image, summary.images_without_caption) == (39, 1, 1)
    assert ("--freeze-backbones takes minutes" in caplog.text) != frozen
    assert {file.suffix for file in model.glob("[!.]*")} == {".json", ".safetensors", ".parquet"}
    losses = pq.read_table(model / "log.parquet")["validation_loss"].to_pylist()
    assert (len(losses), summary.best_epoch) == (4, 1 + np.argmin(losses))
    first_layer = load_file(world["image_backbone"] / "model.safetensors")["conv1.0.weight"]
    assert load_file(model / "model.safetensors")["image.backbone.conv1.0.weight"].equal(first_layer) == frozen

    embedstore.encode_images(world["images"], out=tmp_path / "store", model=model, labels="folders")
    embedstore.build_prototypes(store=tmp_path / "store", templates="bare", out=tmp_path / "index")
    embedstore.classify(tmp_path / "store", index=tmp_path / "index", out=tmp_path / "p.parquet")
    assert embedstore.evaluate(tmp_path / "p.parquet").overall["top1"][0].as_py() > 0.9
    kept = summary.log["temperature"][summary.best_epoch - 1].as_py()
    assert embedstore.info(tmp_path / "index").temperature == pytest.approx(kept)


@pytest.mark.parametrize("frozen", [True, False], ids=["frozen", "everything"])
def test_an_interrupted_run_ends_as_the_same_model_as_an_unbroken_one(frozen, world, tmp_path):
    options = world | {"epochs": 2, "freeze_backbones": frozen}

    def interrupt_the_second_epoch(*_):
        if (tmp_path / "broken" / "log.parquet").exists():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        embedstore.train(**options, out=tmp_path / "broken", progress=interrupt_the_second_epoch)
    with pytest.raises(EmbedstoreError, match="other 'seed'"):
        embedstore.train(**options, out=tmp_path / "broken", seed=1)
    logs = [embedstore.train(**options, out=tmp_path / name).log for name in ("broken", "unbroken", "unbroken")]
    embedstore.train(**options, out=tmp_path / "other", seed=1)
    broken, unbroken, other = (
        (tmp_path / name / "model.safetensors").read_bytes() for name in ("broken", "unbroken", "other")
    )
    assert broken == unbroken != other
    assert logs[0] == logs[1] == logs[2]


def test_the_best_epoch_is_kept_and_not_the_last(world, tmp_path, monkeypatch):
    losses = iter([3.0, 1.0, 2.0, 1.0, 0.5])
    recalls = dict.fromkeys(["image_recall_at_1", "image_recall_at_5"], 0.0)
    monkeypatch.setattr(
        "embedstore.training.trainer.Trainer._validate", lambda *_: {"validation_loss": next(losses), **recalls}
    )
    for epochs in (3, 2):
        assert (
            embedstore.train(**world | {"epochs": epochs}, out=tmp_path / f"{epochs}", freeze_backbones=True).best_epoch
            == 2
        )
    assert (tmp_path / "3/model.safetensors").read_bytes() == (tmp_path / "2/model.safetensors").read_bytes()


def test_a_folder_with_something_else_in_it_is_left_alone(world, tmp_path):
    with pytest.raises(EmbedstoreError, match="already holds"):
        embedstore.train(**world, out=put(tmp_path / "mine/thesis.tex", "mine").parent)


def test_a_caption_never_goes_to_a_namesake_in_another_folder(world):
    captions = [(path.name, "x") for path in world["images"].rglob("*.png") if path.name != "red1.png"]
    captions += [("blue/red1.png", "elsewhere"), ("data/images/red/red2.png", "deeper")]
    pairs = pair_captions(find_sources([world["images"]]), captions, Preprocess(8, 8, "squash", 0, 2, (), ()))
    assert (pairs.captions_without_image, pairs.images_without_caption, "deeper" in pairs.captions) == (1, 1, True)
