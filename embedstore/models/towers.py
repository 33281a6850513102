"""Which code runs which family of model. Each family's library is imported only when it is needed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from torch import Tensor

from embedstore.models.checkpoint import Checkpoint
from embedstore.models.dual import TrainedText, TrainedVision
from embedstore.models.engine import Engine, Layer
from embedstore.models.files import TRAINED
from embedstore.models.text import Text
from embedstore.models.vision import ClipVision, SiglipVision


class TextTower(Protocol):
    length: int
    temperature: float

    def too_long(self, prompts: Sequence[str]) -> list[bool]: ...
    def __call__(self, prompts: Sequence[str]) -> Tensor: ...


def image_tower(checkpoint: Checkpoint, engine: Engine, *, fast: bool = False) -> Layer:
    """Normalised pixels [batch, height, width, 3] -> [batch, dim], of any length."""
    if checkpoint.family == "open_clip":
        from embedstore.models.openclip import OpenClipVision

        return OpenClipVision(checkpoint, engine)
    if checkpoint.family == TRAINED:
        return TrainedVision(checkpoint, engine)
    return (ClipVision if checkpoint.family == "clip" else SiglipVision)(
        checkpoint, replace(engine, int8=fast), fast=fast
    )


def text_tower(checkpoint: Checkpoint, engine: Engine) -> TextTower:
    if checkpoint.family == "open_clip":
        from embedstore.models.openclip import OpenClipText

        return OpenClipText(checkpoint, engine)
    return (TrainedText if checkpoint.family == TRAINED else Text)(checkpoint, engine)
