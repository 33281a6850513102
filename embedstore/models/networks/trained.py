"""Defines the model that `train` makes: a timm backbone and a transformers one, each projected into one space."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from embedstore.models.engine import Engine
from embedstore.models.family import Checkpoint
from embedstore.models.networks.vision import Normalise
from embedstore.models.networks.weights import Weights
from embedstore.models.tokenizer import load_with_transformers
from embedstore.vectors import Vectors

MAX_TOKENS = 64  # longer texts are cut short
# Each image comes back with every one of its captions, and is memorised that much sooner. So it gets more dropout.
IMAGE_DROPOUT = 0.7
TEXT_DROPOUT = 0.2
# Both are as in the CLIP paper.
INITIAL_TEMPERATURE = 0.07
MIN_TEMPERATURE = 0.01


def projection(features: int, dimension: int, dropout: float) -> nn.Sequential:
    """Builds the head that standardises a backbone's features and maps them into the shared space."""
    return nn.Sequential(nn.BatchNorm1d(features, affine=False), nn.Dropout(dropout), nn.Linear(features, dimension))


class ImageSide(nn.Module):
    """Holds a timm backbone and its projection."""

    def __init__(self, backbone: Any, dimension: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.projection = projection(backbone.head_hidden_size, dimension, IMAGE_DROPOUT)

    def features(self, pixels: Tensor) -> Tensor:
        """Runs the backbone on normalised [batch, height, width, 3], the layout that convolutions are fastest in."""
        pooled: Tensor = self.backbone(pixels.permute(0, 3, 1, 2))
        return pooled.float()


class TextSide(nn.Module):
    """Holds a transformers backbone, its tokenizer and its projection."""

    def __init__(self, backbone: Any, tokenizer: Any, dimension: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.tokenizer = tokenizer
        self.projection = projection(backbone.config.hidden_size, dimension, TEXT_DROPOUT)

    def features(self, texts: Sequence[str]) -> Tensor:
        """Returns the backbone's mean state over every layer and every real token.

        The last layer alone is too specialised in predicting masked words.
        """
        tokens = self.tokenizer(list(texts), padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
        ids = tokens["input_ids"].to(self.backbone.device)
        mask = tokens["attention_mask"].to(self.backbone.device)
        layers = self.backbone(input_ids=ids, attention_mask=mask, output_hidden_states=True).hidden_states
        states = torch.stack([layer.float() for layer in layers]).mean(0)
        total: Tensor = (states * mask[..., None]).sum(1)
        return total.div(mask.sum(1, keepdim=True))


class DualEncoder(nn.Module):
    """Holds both sides and the learned temperature, for training."""

    def __init__(self, image: ImageSide, text: TextSide) -> None:
        super().__init__()
        self.image = image
        self.text = text
        self.logit_scale = nn.Parameter(torch.tensor(-math.log(INITIAL_TEMPERATURE)))

    def clamp_temperature(self) -> None:
        """Keeps the temperature between MIN_TEMPERATURE and 1."""
        self.logit_scale.data.clamp_(0, -math.log(MIN_TEMPERATURE))


Side = TypeVar("Side", ImageSide, TextSide)


def _load_weights(side: Side, weights: Weights, engine: Engine) -> Side:
    """Fills a side with its saved weights, and readies it for inference on the engine's device."""
    side.load_state_dict({name: weights[name] for name in side.state_dict()})
    return side.eval().to(engine.device)


class TrainedVision:
    """Embeds images with a saved `ImageSide`. It is an `ImageTower`."""

    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        import timm

        backbone = timm.create_model(**checkpoint.settings["image"], num_classes=0)
        side = ImageSide(backbone, checkpoint.space.dimension)
        weights = Weights.for_torch(checkpoint.weights)
        self._side = _load_weights(side, weights / "image", engine)
        self._engine = engine
        self._normalise = Normalise(checkpoint.preprocess, engine.device)

    def __call__(self, pixels: Tensor, fast: bool = False) -> Tensor:
        with self._engine.autocast():
            features = self._side.features(self._normalise(pixels))
        vectors: Tensor = self._side.projection(features)
        return vectors


class TrainedText:
    """Embeds prompts with a saved `TextSide`. It is a `TextTower`."""

    length = MAX_TOKENS

    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        from transformers import AutoConfig, AutoModel

        config = AutoConfig.for_model(**checkpoint.settings["text"])
        weights = Weights.for_torch(checkpoint.weights)
        tokenizer = load_with_transformers(checkpoint.folder, config=config)
        side = TextSide(AutoModel.from_config(config), tokenizer, checkpoint.space.dimension)
        self._side = _load_weights(side, weights / "text", engine)
        self._engine = engine
        self.temperature = float(weights["logit_scale"].neg().exp())
        self.offset: float | None = None

    def tokens(self, prompts: Sequence[str]) -> list[list[int]]:
        return list(self._side.tokenizer(list(prompts), truncation=True, max_length=self.length)["input_ids"])

    def too_long(self, prompts: Sequence[str]) -> list[bool]:
        tokens = self._side.tokenizer(list(prompts), truncation=True, max_length=self.length + 1)
        return [len(ids) > self.length for ids in tokens["input_ids"]]

    def __call__(self, prompts: Sequence[str]) -> Vectors:
        with self._engine.autocast():
            features = self._side.features(prompts)
        return self._engine.to_numpy(self._side.projection(features))
