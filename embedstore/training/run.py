"""Manages a training run in its folder: starts it, resumes it, or finds that it is finished."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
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
from embedstore.training.backbones import load_pretrained, save_model
from embedstore.training.features import FrozenFeatures, LiveFeatures
from embedstore.training.pairs import Pairs, pair_captions
from embedstore.training.trainer import Trainer, read_metadata

log = logging.getLogger(__name__)

# The file from which an interrupted run goes on. It is removed when the model has been saved.
STATE_FILE = "unfinished.safetensors"

# The default batch size aims at this many steps an epoch. So a small collection gets small batches, where large ones
# would make an epoch only a step or two.
TARGET_STEPS_PER_EPOCH = 12

# The limits of the default batch size.
MIN_BATCH_SIZE = 8
MAX_BATCH_SIZE = 64  # when the backbones learn
MAX_FROZEN_BATCH_SIZE = 256  # when only the projections do

EPOCH_REPORT = (
    "Epoch %(epoch)d: training loss %(training_loss).3f, validation loss %(validation_loss).3f, "
    "image recall@1 %(image_recall_at_1).3f and @5 %(image_recall_at_5).3f"
)


@dataclass(frozen=True)
class TrainingSummary:
    """Says what a model was trained on, and how each epoch went."""

    images: int
    captions: int
    captions_without_image: int
    images_without_caption: int
    best_epoch: int
    log: pa.Table
    """A row for each epoch, as in MODEL/log.parquet."""


@dataclass(frozen=True)
class Options:
    """Holds the choices that define a run. They are stored with the model, under these names."""

    epochs: int
    seed: int
    batch_size: int | None  # None chooses it from the number of captions
    freeze_backbones: bool
    backbones: list[str]  # the image backbone, and then the text backbone


def run_training(
    sources: list[Source],
    captions: list[tuple[str, str]],
    folder: str,
    options: Options,
    device: str,
    progress: Progress | None,
) -> TrainingSummary:
    """Trains a model into `folder`, from the last finished epoch if the folder holds part of the same run."""
    frozen = options.freeze_backbones
    engine = _choose_engine(device, frozen)
    with Disk().lock(folder, [folder]), _reproducible(options.seed, engine):
        model, config = load_pretrained(*options.backbones)
        pairs = pair_captions(sources, captions, config.preprocess)
        training_rows, validation_rows = pairs.split(options.seed)
        batch_size = options.batch_size or _default_batch_size(len(training_rows), frozen)
        settings = {"data": pairs.digest(), **asdict(options), "batch_size": batch_size}
        if _is_finished(Path(folder), settings):
            return _summarise(pairs, folder)

        live_features = LiveFeatures(model.to(engine.device), pairs, config.preprocess, engine)
        model.image.backbone.requires_grad_(not frozen)
        model.text.backbone.requires_grad_(not frozen)
        features = FrozenFeatures(live_features, progress) if frozen else live_features
        trainer = Trainer(model, features, pairs.image_of_caption, engine, batch_size)

        state_file = Path(folder, STATE_FILE)
        if state_file.exists():
            trainer.load_state(state_file)
            log.info("Going on after epoch %d.", len(trainer.history))

        epochs_left = options.epochs - len(trainer.history)
        is_slow = engine.device.type == "cpu" and not frozen
        after_step = _step_reporter(progress, epochs_left, warn_of_duration=is_slow)
        for _ in range(epochs_left):
            trainer.run_epoch(training_rows, validation_rows, options.seed, after_step)
            trainer.save_state(state_file, settings)
            _write_log(trainer, folder)
            log.info(EPOCH_REPORT, trainer.history[-1])

        trainer.restore_best()
        _write_log(trainer, folder)  # in case an earlier run was interrupted before it logged its last epoch
        save_model(model, config, settings, Path(folder))
        state_file.unlink()
    return _summarise(pairs, folder)


def _choose_engine(device: str, frozen: bool) -> Engine:
    """Chooses the precision. Frozen backbones run as they will when encoding. Learning ones mix it on CUDA only."""
    if frozen:
        return Engine.choose(device)
    if find_device(device).type != "cuda":
        return Engine.choose(device, "float32")
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return Engine.choose(device, "bfloat16")
    return Engine.choose(device, "float16")


def _default_batch_size(training_captions: int, frozen: bool) -> int:
    batch_size = max(training_captions // TARGET_STEPS_PER_EPOCH, MIN_BATCH_SIZE)
    return min(batch_size, MAX_FROZEN_BATCH_SIZE if frozen else MAX_BATCH_SIZE)


@contextmanager
def _reproducible(seed: int, engine: Engine) -> Iterator[None]:
    """Seeds torch and makes CUDA deterministic. The caller's random state and settings are restored afterwards."""
    is_cuda = engine.device.type == "cuda"
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    with torch.random.fork_rng([engine.device] if is_cuda else []):
        torch.manual_seed(seed)
        torch.use_deterministic_algorithms(is_cuda or was_deterministic, warn_only=True)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(was_deterministic, warn_only=was_warn_only)


def _is_finished(folder: Path, settings: dict[str, Any]) -> bool:
    """Returns whether the folder already holds this run's model.

    It refuses a folder that holds anything but this very run, because stores may depend on the model that is in it.
    """
    if config := read_json(folder / "config.json"):
        _check_same_settings(folder, config.get("training", {}), settings)
        return True
    if (folder / STATE_FILE).exists():
        _check_same_settings(folder, read_metadata(folder / STATE_FILE, "settings"), settings)
        return False
    other_files = [file.name for file in folder.iterdir() if not file.name.startswith(".")]
    if other_files:
        raise EmbedstoreError(f"{folder} already holds {a_few(other_files)}. Train into a new folder.")
    return False


def _check_same_settings(folder: Path, stored: dict[str, Any], requested: dict[str, Any]) -> None:
    differences = [name for name, value in requested.items() if stored.get(name) != value]
    if differences:
        raise EmbedstoreError(f"{folder} holds a run with other {a_few(differences)}. Train into a new folder.")


def _step_reporter(progress: Progress | None, epochs: int, *, warn_of_duration: bool) -> Progress:
    """Returns the function to call after each step, which passes the step on to `progress`.

    With `warn_of_duration`, it also estimates from the first step how long the run will take.
    """
    started = time.monotonic()

    def after_step(step: int, steps_per_epoch: int) -> None:
        nonlocal warn_of_duration
        if warn_of_duration:
            warn_of_duration = False
            step_seconds = time.monotonic() - started
            hours = step_seconds * steps_per_epoch * epochs / 3600
            log.warning("On this CPU, training will take about %.1f hours. --freeze-backbones takes minutes.", hours)
        if progress:
            progress(step, steps_per_epoch)

    return after_step


def _write_log(trainer: Trainer, folder: str) -> None:
    history = pa.Table.from_pylist(trainer.history)
    Disk().publish(f"{folder}/log.parquet", serialise(history))


def _summarise(pairs: Pairs, folder: str) -> TrainingSummary:
    history = read_parquet(f"{folder}/log.parquet")
    best_first = history.sort_by("validation_loss")
    return TrainingSummary(
        images=len(pairs.images),
        captions=len(pairs.captions),
        captions_without_image=pairs.captions_without_image,
        images_without_caption=pairs.images_without_caption,
        best_epoch=best_first["epoch"][0].as_py(),
        log=history,
    )
