"""A training run in its folder: started, resumed, or found to be finished."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.store.reader import Progress
from embedstore.models.engine import Engine, find_device
from embedstore.models.family import read_json
from embedstore.sources.source import Source
from embedstore.storage.disk import Disk
from embedstore.tables.parquet import read_parquet, serialise
from embedstore.training.backbones import pretrained, save_model
from embedstore.training.features import FrozenFeatures, LiveFeatures
from embedstore.training.pairs import Pairs, join
from embedstore.training.trainer import Trainer, read_note

log = logging.getLogger(__name__)

STATE = "unfinished.safetensors"
EPOCH_REPORT = (
    "Epoch %(epoch)d: training loss %(training_loss).3f, validation loss %(validation_loss).3f, "
    "image recall@1 %(image_recall_at_1).3f and @5 %(image_recall_at_5).3f"
)


@dataclass(frozen=True)
class TrainingSummary:
    images: int
    captions: int
    captions_without_image: int
    images_without_caption: int
    best_epoch: int
    log: pa.Table
    """A row for each epoch, as in MODEL/log.parquet."""


@dataclass(frozen=True)
class Options:
    epochs: int
    seed: int
    batch_size: int | None
    freeze_backbones: bool
    backbones: list[str]  # for the images, and for the text


def run_training(
    sources: list[Source],
    texts: list[tuple[str, str]],
    folder: str,
    options: Options,
    device: str,
    progress: Progress | None,
) -> TrainingSummary:
    epochs, seed, batch_size, freeze_backbones, backbones = vars(options).values()
    engine = _engine(device, freeze_backbones)
    with Disk().lock(folder, [folder]), _reproducible(seed, engine):
        model, blueprint = pretrained(*backbones)
        pairs = join(sources, texts, blueprint.preprocess)
        training, validation = pairs.split(seed)
        # A small collection gets small batches, or an epoch would be only a step or two.
        batch_size = batch_size or min(max(len(training) // 12, 8), 256 if freeze_backbones else 64)
        settings = {"data": pairs.digest(), **vars(options), "batch_size": batch_size}
        if _is_finished(Path(folder), settings):
            return _summary(pairs, folder)

        live = LiveFeatures(model.to(engine.device), pairs, blueprint.preprocess, engine)
        for side in (model.image, model.text):
            side.backbone.requires_grad_(not freeze_backbones)
        trainer = Trainer(
            model, FrozenFeatures(live, progress) if freeze_backbones else live, pairs.image_of, engine, batch_size
        )
        if (state := Path(folder, STATE)).exists():
            trainer.load_state(state)
            log.info("Going on after epoch %d.", len(trainer.history))
        after_step = _stepper(
            progress, epochs - len(trainer.history), warn=engine.device.type == "cpu" and not freeze_backbones
        )
        while len(trainer.history) < epochs:
            trainer.run_epoch(training, validation, seed, after_step)
            trainer.save_state(state, settings)
            _write_log(trainer, folder)
            log.info(EPOCH_REPORT, trainer.history[-1])

        trainer.restore_best()
        _write_log(trainer, folder)
        save_model(model, blueprint, settings, Path(folder))
        state.unlink()
    return _summary(pairs, folder)


def _engine(device: str, frozen: bool) -> Engine:
    """Frozen backbones run as they will when encoding. Learning ones use mixed precision on CUDA only."""
    if frozen:
        return Engine.choose(device)
    if find_device(device).type != "cuda":
        return Engine.choose(device, "float32")
    return Engine.choose(device, "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16")


@contextmanager
def _reproducible(seed: int, engine: Engine) -> Iterator[None]:
    """And the caller's random state and settings are put back afterwards."""
    cuda = engine.device.type == "cuda"
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    with torch.random.fork_rng([engine.device] if cuda else []):
        torch.manual_seed(seed)
        torch.use_deterministic_algorithms(cuda or before[0], warn_only=True)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(before[0], warn_only=before[1])


def _is_finished(folder: Path, settings: dict[str, Any]) -> bool:
    """Refuses a folder that holds anything but this very run: stores may depend on the model that is in it."""
    config = read_json(folder / "config.json")
    if not config and not (folder / STATE).exists():
        if others := [file.name for file in folder.iterdir() if not file.name.startswith(".")]:
            raise EmbedstoreError(f"{folder} already holds {a_few(others)}. Train into a new folder.")
        return False
    earlier = config.get("training", {}) if config else read_note(folder / STATE, "settings")
    if differences := [name for name, value in settings.items() if earlier.get(name) != value]:
        raise EmbedstoreError(f"{folder} holds a run with other {a_few(differences)}. Train into a new folder.")
    return bool(config)


def _stepper(progress: Progress | None, epochs: int, *, warn: bool) -> Progress:
    started = time.monotonic()

    def after_step(step: int, steps: int) -> None:
        nonlocal warn
        if warn:
            warn, hours = False, (time.monotonic() - started) * steps * epochs / 3600
            log.warning("On this CPU, training will take about %.1f hours. --freeze-backbones takes minutes.", hours)
        if progress:
            progress(step, steps)

    return after_step


def _write_log(trainer: Trainer, folder: str) -> None:
    Disk().publish(f"{folder}/log.parquet", serialise(pa.Table.from_pylist(trainer.history)))


def _summary(pairs: Pairs, folder: str) -> TrainingSummary:
    history = read_parquet(f"{folder}/log.parquet")
    best = history.sort_by("validation_loss")["epoch"][0].as_py()
    counts = len(pairs.images), len(pairs.captions), pairs.captions_without_image, pairs.images_without_caption
    return TrainingSummary(*counts, best, history)
