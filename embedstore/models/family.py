"""What embedstore needs to know of a kind of model, and the checkpoint that results."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from embedstore.errors import EmbedstoreError
from embedstore.formats.footer import Space
from embedstore.images.preprocess import Preprocess
from embedstore.vectors import Vectors

if TYPE_CHECKING:
    from torch import Tensor

    from embedstore.models.engine import Engine

OPENAI_MEAN, OPENAI_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True)
class Description:
    """All of it but `dimension` goes into the `space_id`."""

    architecture: str  # clip, siglip, siglip2 (NaFlex), open_clip or embedstore
    dimension: int
    settings: dict[str, Any]  # what shapes the vectors besides the weights and `preprocess`
    preprocess: Preprocess


@dataclass(frozen=True)
class Network:
    """A tower that our own forward pass runs, which int8, --fast and regions need. Its sizes come from its weights."""

    kind: str  # clip or siglip
    heads: int
    activation: str  # by transformers' name
    epsilon: float  # of the layer norms
    renames: Mapping[str, str] = field(default_factory=dict)  # from the file's tensor names to transformers'
    pooling: str = "first"  # of a CLIP's image tokens: "first", "mean, then norm" or "norm, then mean"


@dataclass(frozen=True)
class Checkpoint(Description):
    family: "Family"
    folder: Path
    weights: list[Path]
    space: Space
    regions: bool = False  # its image tower is to give them too

    @property
    def vision_network(self) -> Network | None:
        """None if another library has to run the image tower."""
        return self.family.vision_network(self)

    @property
    def text_network(self) -> Network | None:
        """None if another library has to run the text tower."""
        return self.family.text_network(self)


class Tokenizer(Protocol):
    pad_id: int

    def encode(self, prompts: Sequence[str], length: int) -> list[list[int]]:
        """Each prompt's ids, with its special tokens, cut to at most `length` and not padded."""


class TextTower(Protocol):
    length: int
    temperature: float
    offset: float | None  # what a model that was trained with a sigmoid adds to each logit

    def too_long(self, prompts: Sequence[str]) -> list[bool]: ...
    def __call__(self, prompts: Sequence[str]) -> Vectors: ...


class Family(Protocol):
    """A way of saving a model. Only a library's towers and tokenizer may import torch."""

    WEIGHTS: tuple[str, ...]  # patterns of file names, in order of preference

    def recognises(self, folder: Path) -> bool: ...
    def describe(self, folder: Path) -> Description: ...

    def vision_network(self, checkpoint: Checkpoint) -> Network | None: ...
    def text_network(self, checkpoint: Checkpoint) -> Network | None: ...

    def image_tower(self, checkpoint: Checkpoint, engine: "Engine") -> "ImageTower": ...

    def text_builder(self, checkpoint: Checkpoint) -> Callable[[Any], TextTower]:
        """Loads the tokenizer, and gives a function that builds the text tower on an engine.

        That is an `Engine` or, if there is a `text_network`, any `Backend`.
        """


class ImageTower(Protocol):
    def __call__(self, pixels: "Tensor", fast: bool = False) -> "Tensor":
        """uint8 pixels [batch, height, width, 3] -> [batch, dim], of any length. Any regions follow in each row."""


def read_json(path: Path) -> dict[str, Any]:
    """The file's object, or an empty one if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError) as error:
        raise EmbedstoreError(f"{path} is not a JSON object ({error}). Download the model again.") from None


def per_channel(value: Any) -> tuple[float, ...]:
    """A mean or a deviation, which may be written once for all three channels."""
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    if len(values) not in (1, 3) or not all(isinstance(each, int | float) for each in values):
        raise ValueError(f"{value!r} is not one number, or three")
    return values * (3 // len(values))


def height_and_width(value: Any) -> tuple[int, int]:
    if isinstance(value, dict):
        value = value["height"], value["width"]
    height, width = (value, value) if isinstance(value, int | float) else value
    return int(height), int(width)


def require_tokenizer(folder: Path) -> None:
    """Without its files transformers builds an empty tokenizer, which would give every prompt the same vector."""
    if not has_tokenizer(folder):
        raise EmbedstoreError(f"{folder} has no tokenizer files. Save the model's tokenizer in that folder.")


def has_tokenizer(folder: Path) -> bool:
    return any(file for pattern in ("tokenizer.json", "*.model", "vocab.*") for file in folder.glob(pattern))
