"""Epochs, and the state between them that lets an interrupted run go on."""

import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from embedstore.errors import EmbedstoreError
from embedstore.models.engine import Engine
from embedstore.models.networks.trained import DualEncoder
from embedstore.storage.disk import Disk
from embedstore.training.features import Features
from embedstore.training.objective import clip_loss, recall
from embedstore.vectors import Indices

LEARNING_RATES = {"image.backbone": 1e-4, "text.backbone": 1e-5}  # small, so as to adapt and not to forget
WEIGHT_DECAY = 0.1


def projection_rate(batches: float) -> float:
    """Higher for a collection of few batches, which would otherwise end with much of its random start still there."""
    return min(max(0.03 / batches, 3e-4), 1e-3)


class Trainer:
    def __init__(
        self, model: DualEncoder, features: Features, image_of: Indices, engine: Engine, batch_size: int
    ) -> None:
        self.history: list[dict[str, Any]] = []  # a row for each finished epoch
        self._model = model
        self._features = features
        self._image_of = image_of
        self._device = engine.device
        self._batch_size = batch_size
        self._scaler = torch.GradScaler(engine.device.type, enabled=engine.dtype == torch.float16)
        learning = {name: each for name, each in model.named_parameters() if each.requires_grad}
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, parameter in learning.items():
            rate = LEARNING_RATES.get(".".join(name.split(".")[:2]), projection_rate(len(image_of) / batch_size))
            groups.setdefault((rate, WEIGHT_DECAY * (parameter.ndim > 1)), []).append(parameter)
        self._optimiser = torch.optim.AdamW(
            [{"params": each, "lr": rate, "weight_decay": decay} for (rate, decay), each in groups.items()], fused=True
        )
        frozen = not any(".backbone." in name for name in learning)
        self._changing = [name for name in model.state_dict() if not (frozen and ".backbone." in name)]
        self._best: dict[str, Tensor] = {}

    @property
    def best(self) -> dict[str, Any]:
        return min(self.history, key=lambda row: row["validation_loss"])

    def run_epoch(
        self, training: Indices, validation: Indices, seed: int, after_step: Callable[[int, int], None]
    ) -> None:
        """All that is random in it follows from the seed and its number, so a resumed run is the same run."""
        random = np.random.default_rng([seed, epoch := len(self.history) + 1])
        torch.manual_seed(random.integers(1 << 62))
        row = {"epoch": epoch, "training_loss": self._learn(random.permutation(training), after_step)}
        row |= self._validate(np.random.default_rng(seed).permutation(validation))
        if not math.isfinite(row["validation_loss"]):
            raise EmbedstoreError(
                f"The loss is not finite in epoch {epoch}. Try --freeze-backbones, or other backbones."
            )
        self.history.append(row | {"temperature": math.exp(-self._model.logit_scale.item())})
        if self.best["epoch"] == epoch:
            self._best = self._weights()

    def restore_best(self) -> None:
        self._model.load_state_dict(self._best, strict=False)

    def save_state(self, file: Path, settings: dict[str, Any]) -> None:
        """One file, so that weights, optimiser and history can never be of different epochs."""
        moments = self._optimiser.state_dict()["state"]
        tensors = {f"optimiser/{n}/{name}": each.cpu() for n, state in moments.items() for name, each in state.items()}
        tensors |= {f"now/{name}": each for name, each in self._weights().items()}
        tensors |= {f"best/{name}": each for name, each in self._best.items()}
        notes = {"settings": settings, "history": self.history, "scaler": self._scaler.state_dict()}
        Disk().publish(str(file), save(tensors, {key: json.dumps(value) for key, value in notes.items()}))

    def load_state(self, file: Path) -> None:
        tensors = load_file(file)

        def below(prefix: str) -> dict[str, Tensor]:
            return {
                name.removeprefix(prefix): each.clone() for name, each in tensors.items() if name.startswith(prefix)
            }

        self._model.load_state_dict(below("now/"), strict=False)
        self._best, self.history = below("best/"), read_note(file, "history")
        numbers = {int(name.partition("/")[0]) for name in below("optimiser/")}
        self._optimiser.load_state_dict(
            self._optimiser.state_dict() | {"state": {n: below(f"optimiser/{n}/") for n in numbers}}
        )
        if scaler := read_note(file, "scaler"):
            self._scaler.load_state_dict(scaler)

    def _learn(self, captions: Indices, after_step: Callable[[int, int], None]) -> float:
        model, batches, total = self._model.train(), self._batches(captions), torch.zeros((), device=self._device)
        owners = [self._image_of[batch] for batch in batches]
        steps = zip(self._features.of_images(owners), self._features.of_captions(batches), owners, strict=True)
        for step, (images, texts, ids) in enumerate(steps, 1):
            loss = clip_loss(
                model.image.projection(images), model.text.projection(texts), model.logit_scale, self._tensor(ids)
            )
            self._optimiser.zero_grad()
            self._scaler.scale(loss).backward()
            self._scaler.step(self._optimiser)
            self._scaler.update()
            model.clamp_temperature()
            total += loss.detach()
            after_step(step, len(batches))
        return float(total) / len(batches)

    @torch.no_grad()
    def _validate(self, captions: Indices) -> dict[str, float]:
        """The loss over batches like training's, and recall among all the validation images and captions."""

        def projected(projection: torch.nn.Module, features: Iterable[Tensor]) -> Tensor:
            return torch.cat([projection(each) for each in features])

        model, (distinct, owner) = self._model.eval(), np.unique(self._image_of[captions], return_inverse=True)
        images = projected(model.image.projection, self._features.of_images(self._batches(distinct)))
        texts = projected(model.text.projection, self._features.of_captions(self._batches(captions)))
        owners, each_image = self._tensor(owner), self._tensor(np.arange(len(distinct)))
        batches = self._batches(np.arange(len(captions)))
        losses = [clip_loss(images[owner[rows]], texts[rows], model.logit_scale, owners[rows]) for rows in batches]
        row = {"validation_loss": float(torch.stack(losses).mean())}
        row["image_recall_at_1"], row["image_recall_at_5"] = recall(texts, owners, images, each_image)
        row["caption_recall_at_1"], row["caption_recall_at_5"] = recall(images, each_image, texts, owners)
        return row

    def _batches(self, rows: Indices) -> list[Indices]:
        """Of nearly equal size, since a last batch of one has no negatives."""
        return np.array_split(rows, max(1, min(math.ceil(len(rows) / self._batch_size), len(rows) // 2)))

    def _tensor(self, rows: Indices) -> Tensor:
        return torch.from_numpy(rows).to(self._device)

    def _weights(self) -> dict[str, Tensor]:
        state = self._model.state_dict()
        return {name: state[name].to("cpu", copy=True).contiguous() for name in self._changing}


def read_note(state_file: Path, name: str) -> Any:
    with safe_open(state_file, "pt") as state:
        return json.loads(state.metadata()[name])
