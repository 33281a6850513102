"""Runs epochs, and saves the state between them that lets an interrupted run go on."""

import json
import math
from collections.abc import Callable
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

# These learning rates are small, so that the backbones adapt without forgetting what they know.
BACKBONE_RATES = {"image.backbone": 1e-4, "text.backbone": 1e-5}

# The learning rate of the projections is this, divided by the number of batches in the collection. With few batches
# and a low rate, they would end with much of their random start still there.
PROJECTION_RATE_PER_EPOCH = 0.03

# The limits of that rate.
MIN_PROJECTION_RATE = 3e-4
MAX_PROJECTION_RATE = 1e-3

# AdamW's decay for matrices and convolutions. Biases, norms and the temperature get none.
WEIGHT_DECAY = 0.1


class Trainer:
    """Trains a model one epoch at a time, and keeps the weights of the epoch with the lowest validation loss."""

    def __init__(
        self, model: DualEncoder, features: Features, image_of_caption: Indices, engine: Engine, batch_size: int
    ) -> None:
        self.history: list[dict[str, Any]] = []  # a row for each finished epoch
        self._model = model
        self._features = features
        self._image_of_caption = image_of_caption
        self._device = engine.device
        self._batch_size = batch_size
        self._scaler = torch.GradScaler(engine.device.type, enabled=engine.dtype == torch.float16)
        self._optimiser = _make_optimiser(model, batch_count=len(image_of_caption) / batch_size)
        self._changing_names = _names_of_changing_weights(model)
        self._best_weights: dict[str, Tensor] = {}

    def run_epoch(
        self, training_rows: Indices, validation_rows: Indices, seed: int, after_step: Callable[[int, int], None]
    ) -> None:
        """Trains on some captions, validates on the others, and appends the results to `history`.

        All that is random follows from the seed and the epoch's number, so a resumed run equals an unbroken one.
        """
        epoch = len(self.history) + 1
        random = np.random.default_rng([seed, epoch])
        torch.manual_seed(random.integers(1 << 62))
        training_loss = self._train(random.permutation(training_rows), after_step)

        # Every epoch is validated on the same batches, so that their losses can be compared.
        metrics = self._validate(np.random.default_rng(seed).permutation(validation_rows))
        if not math.isfinite(metrics["validation_loss"]):
            raise EmbedstoreError(
                f"The loss is not finite in epoch {epoch}. Try --freeze-backbones, or other backbones."
            )

        temperature = math.exp(-self._model.logit_scale.item())
        self.history.append({"epoch": epoch, "training_loss": training_loss, **metrics, "temperature": temperature})
        best_row = min(self.history, key=lambda row: row["validation_loss"])
        if best_row["epoch"] == epoch:
            self._best_weights = self._copy_weights()

    def restore_best(self) -> None:
        """Puts the weights of the best epoch back into the model."""
        self._model.load_state_dict(self._best_weights, strict=False)

    def save_state(self, file: Path, settings: dict[str, Any]) -> None:
        """Saves the weights, the optimiser and the history in one file, so that they are always of the same epoch."""
        tensors = {}
        for parameter_number, state in self._optimiser.state_dict()["state"].items():
            for name, tensor in state.items():
                tensors[f"optimiser/{parameter_number}/{name}"] = tensor.cpu()
        for name, tensor in self._copy_weights().items():
            tensors[f"now/{name}"] = tensor
        for name, tensor in self._best_weights.items():
            tensors[f"best/{name}"] = tensor

        metadata = {
            "settings": json.dumps(settings),
            "history": json.dumps(self.history),
            "scaler": json.dumps(self._scaler.state_dict()),
        }
        Disk().publish(str(file), save(tensors, metadata))

    def load_state(self, file: Path) -> None:
        """Restores what `save_state` wrote."""
        tensors = load_file(file)
        self._model.load_state_dict(_tensors_under("now/", tensors), strict=False)
        self._best_weights = _tensors_under("best/", tensors)
        self.history = read_metadata(file, "history")

        parameter_numbers = {int(name.split("/")[1]) for name in tensors if name.startswith("optimiser/")}
        optimiser_state = self._optimiser.state_dict()
        optimiser_state["state"] = {
            number: _tensors_under(f"optimiser/{number}/", tensors) for number in parameter_numbers
        }
        self._optimiser.load_state_dict(optimiser_state)

        if scaler_state := read_metadata(file, "scaler"):  # which is empty unless the run uses float16
            self._scaler.load_state_dict(scaler_state)

    def _train(self, caption_rows: Indices, after_step: Callable[[int, int], None]) -> float:
        """Takes one step for each batch of these captions, and returns the mean loss."""
        model = self._model.train()
        caption_batches = self._split_into_batches(caption_rows)
        image_batches = [self._image_of_caption[batch] for batch in caption_batches]
        steps = zip(
            self._features.of_images(image_batches),
            self._features.of_captions(caption_batches),
            image_batches,
            strict=True,
        )

        total_loss = torch.zeros((), device=self._device)
        for step, (image_features, text_features, image_ids) in enumerate(steps, start=1):
            images = model.image.projection(image_features)
            texts = model.text.projection(text_features)
            loss = clip_loss(images, texts, model.logit_scale, self._to_device(image_ids))
            self._optimiser.zero_grad()
            self._scaler.scale(loss).backward()
            self._scaler.step(self._optimiser)
            self._scaler.update()
            model.clamp_temperature()
            total_loss += loss.detach()
            after_step(step, len(caption_batches))
        return float(total_loss) / len(caption_batches)

    @torch.no_grad()
    def _validate(self, caption_rows: Indices) -> dict[str, float]:
        """Returns the loss over batches like training's, and the recall among all these captions and their images."""
        model = self._model.eval()
        # Each image is encoded once. `image_positions` gives each caption's row of `images`.
        image_rows, image_positions = np.unique(self._image_of_caption[caption_rows], return_inverse=True)
        image_features = self._features.of_images(self._split_into_batches(image_rows))
        images = torch.cat([model.image.projection(batch) for batch in image_features])  # [images, dim]
        text_features = self._features.of_captions(self._split_into_batches(caption_rows))
        texts = torch.cat([model.text.projection(batch) for batch in text_features])  # [captions, dim]

        # A text has the id of its image.
        image_ids = self._to_device(np.arange(len(image_rows)))
        text_ids = self._to_device(image_positions)
        losses = []
        for batch in self._split_into_batches(np.arange(len(caption_rows))):
            batch_images = images[image_positions[batch]]
            losses.append(clip_loss(batch_images, texts[batch], model.logit_scale, text_ids[batch]))

        image_recall_at_1, image_recall_at_5 = recall(texts, text_ids, images, image_ids)
        caption_recall_at_1, caption_recall_at_5 = recall(images, image_ids, texts, text_ids)
        return {
            "validation_loss": float(torch.stack(losses).mean()),
            "image_recall_at_1": image_recall_at_1,
            "image_recall_at_5": image_recall_at_5,
            "caption_recall_at_1": caption_recall_at_1,
            "caption_recall_at_5": caption_recall_at_5,
        }

    def _split_into_batches(self, rows: Indices) -> list[Indices]:
        """Splits rows into batches of nearly equal size, because a last batch of one would have no negatives."""
        batch_count = math.ceil(len(rows) / self._batch_size)
        batch_count = min(batch_count, len(rows) // 2)
        return np.array_split(rows, max(1, batch_count))

    def _to_device(self, rows: Indices) -> Tensor:
        return torch.from_numpy(rows).to(self._device)

    def _copy_weights(self) -> dict[str, Tensor]:
        """Returns a copy, on the CPU, of the weights that training changes."""
        state = self._model.state_dict()
        return {name: state[name].to("cpu", copy=True).contiguous() for name in self._changing_names}


def read_metadata(state_file: Path, name: str) -> Any:
    """Returns one of the JSON values that `Trainer.save_state` stored, without loading any tensor."""
    with safe_open(state_file, "pt") as state:
        return json.loads(state.metadata()[name])


def _make_optimiser(model: DualEncoder, batch_count: float) -> torch.optim.AdamW:
    """Returns AdamW over the parameters that learn, grouped by their learning rate and weight decay."""
    projection_rate = PROJECTION_RATE_PER_EPOCH / batch_count
    projection_rate = min(max(projection_rate, MIN_PROJECTION_RATE), MAX_PROJECTION_RATE)

    parameters_by_setting: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        component = ".".join(name.split(".")[:2])  # such as "image.backbone"
        rate = BACKBONE_RATES.get(component, projection_rate)
        decay = WEIGHT_DECAY if parameter.ndim > 1 else 0.0
        parameters_by_setting.setdefault((rate, decay), []).append(parameter)

    groups = []
    for (rate, decay), parameters in parameters_by_setting.items():
        groups.append({"params": parameters, "lr": rate, "weight_decay": decay})
    return torch.optim.AdamW(groups, fused=True)


def _names_of_changing_weights(model: DualEncoder) -> list[str]:
    """Returns the keys of the model's state that need saving. Those of frozen backbones do not."""
    learning_names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    if any(".backbone." in name for name in learning_names):
        return list(model.state_dict())
    return [name for name in model.state_dict() if ".backbone." not in name]


def _tensors_under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns copies of the tensors whose names start with `prefix`, named without it."""
    return {name.removeprefix(prefix): tensor.clone() for name, tensor in tensors.items() if name.startswith(prefix)}
