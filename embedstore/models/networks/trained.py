"""The model that `train` makes: a timm backbone and a transformers one, each projected into one space."""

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

MAX_TOKENS = 64
IMAGE_DROPOUT, TEXT_DROPOUT = 0.7, 0.2  # each image comes back with every caption, and is memorised that much sooner
INITIAL_TEMPERATURE, LOWEST_TEMPERATURE = 0.07, 0.01  # as in the CLIP paper


def projection(features: int, dimension: int, dropout: float) -> nn.Sequential:
    """Standardised, then linear."""
    return nn.Sequential(nn.BatchNorm1d(features, affine=False), nn.Dropout(dropout), nn.Linear(features, dimension))


class ImageSide(nn.Module):
    def __init__(self, backbone: Any, dimension: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.projection = projection(backbone.head_hidden_size, dimension, IMAGE_DROPOUT)

    def features(self, pixels: Tensor) -> Tensor:
        """Of normalised pixels [batch, height, width, 3], which is the layout that convolutions are fastest in."""
        pooled: Tensor = self.backbone(pixels.permute(0, 3, 1, 2))
        return pooled.float()


class TextSide(nn.Module):
    def __init__(self, backbone: Any, tokenizer: Any, dimension: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.tokenizer = tokenizer
        self.projection = projection(backbone.config.hidden_size, dimension, TEXT_DROPOUT)

    def features(self, texts: Sequence[str]) -> Tensor:
        """The mean over every layer and every real token. The last layer alone is too taken up with masked words."""
        tokens = self.tokenizer(list(texts), padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
        ids, mask = (tokens[name].to(self.backbone.device) for name in ("input_ids", "attention_mask"))
        layers = self.backbone(input_ids=ids, attention_mask=mask, output_hidden_states=True).hidden_states
        states = torch.stack([layer.float() for layer in layers]).mean(0)
        return states.mul(mask[..., None]).sum(1).div(mask.sum(1, keepdim=True))


class DualEncoder(nn.Module):
    def __init__(self, image: ImageSide, text: TextSide) -> None:
        super().__init__()
        self.image = image
        self.text = text
        self.logit_scale = nn.Parameter(torch.tensor(-math.log(INITIAL_TEMPERATURE)))

    def clamp_temperature(self) -> None:
        self.logit_scale.data.clamp_(0, -math.log(LOWEST_TEMPERATURE))


Side = TypeVar("Side", ImageSide, TextSide)


def _filled(side: Side, weights: Weights, engine: Engine) -> Side:
    side.load_state_dict({name: weights[name] for name in side.state_dict()})
    return side.eval().to(engine.device)


class TrainedVision:
    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        import timm

        backbone = timm.create_model(**checkpoint.settings["image"], num_classes=0)
        self._side = _filled(
            ImageSide(backbone, checkpoint.space.dimension), Weights.for_torch(checkpoint.weights) / "image", engine
        )
        self._engine = engine
        self._normalise = Normalise(checkpoint.preprocess, engine.device)

    def __call__(self, pixels: Tensor, fast: bool = False) -> Tensor:
        with self._engine.autocast():
            features = self._side.features(self._normalise(pixels))
        vectors: Tensor = self._side.projection(features)
        return vectors


class TrainedText:
    length = MAX_TOKENS

    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        from transformers import AutoConfig, AutoModel

        config, weights = AutoConfig.for_model(**checkpoint.settings["text"]), Weights.for_torch(checkpoint.weights)
        tokenizer = load_with_transformers(checkpoint.folder, config=config)
        side = TextSide(AutoModel.from_config(config), tokenizer, checkpoint.space.dimension)
        self._side = _filled(side, weights / "text", engine)
        self._engine = engine
        self.temperature = float(weights["logit_scale"].neg().exp())
        self.offset: float | None = None

    def too_long(self, prompts: Sequence[str]) -> list[bool]:
        tokens = self._side.tokenizer(list(prompts), truncation=True, max_length=self.length + 1)
        return [len(ids) > self.length for ids in tokens["input_ids"]]

    def __call__(self, prompts: Sequence[str]) -> Vectors:
        with self._engine.autocast():
            features = self._side.features(prompts)
        return self._engine.to_numpy(self._side.projection(features))
