"""Defines what embedstore needs to know of a kind of model, and the helpers that read a model's folder."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from embedstore.errors import EmbedstoreError
from embedstore.formats.footer import Space
from embedstore.formats.store.extras import LAYERS, REGIONS, Extra
from embedstore.images.preprocess import Preprocess
from embedstore.vectors import Vectors

if TYPE_CHECKING:
    from torch import Tensor

    from embedstore.models.engine import Engine

# How OpenAI's CLIP normalises red, green and blue.
OPENAI_MEAN = (0.48145466, 0.4578275, 0.40821073)
OPENAI_STD = (0.26862954, 0.26130258, 0.27577711)

CONFIG_ERRORS = (ValueError, KeyError, TypeError, ZeroDivisionError)  # what reading a malformed config raises


@dataclass(frozen=True)
class Description:
    """Holds what a model's configs say. Every field but `dimension` goes into the `space_id`."""

    architecture: str  # clip, siglip, siglip2 (NaFlex), open_clip or embedstore
    dimension: int
    settings: dict[str, Any]  # what shapes the vectors besides the weights and `preprocess`
    preprocess: Preprocess


@dataclass(frozen=True)
class Network:
    """Describes a tower that our own forward pass runs, which int8, --fast and extra vectors need.

    Its sizes are not listed here, because they come from its weights.
    """

    kind: str  # clip or siglip
    heads: int
    activation: str  # by transformers' name
    epsilon: float  # of the layer norms
    renames: Mapping[str, str] = field(default_factory=dict)  # from the file's tensor names to transformers'
    pooling: str = "first"  # of a CLIP's image tokens: "first", "mean, then norm" or "norm, then mean"


@dataclass(frozen=True)
class Checkpoint(Description):
    """Describes a model on disk, with its files and its vector space."""

    family: "Family"
    folder: Path
    weights: list[Path]
    space: Space
    extras: frozenset[Extra] = frozenset()  # what the image tower returns besides the embedding

    @property
    def possible_extras(self) -> frozenset[Extra]:
        """Returns the kinds of extra vectors that the image tower can give."""
        network = self.vision_network
        if network is None:
            return frozenset()
        if network.kind == "siglip" and self.preprocess.fit != "crop":
            return frozenset({LAYERS, REGIONS})
        return frozenset({LAYERS})

    def with_extras(self, extras: Iterable[Extra]) -> "Checkpoint":
        """Returns a copy whose image tower also gives those of the extra vectors that it can."""
        return replace(self, extras=self.possible_extras.intersection(extras))

    @property
    def vision_network(self) -> Network | None:
        """Describes the image tower, or is None if another library has to run it."""
        return self.family.vision_network(self)

    @property
    def text_network(self) -> Network | None:
        """Describes the text tower, or is None if another library has to run it."""
        return self.family.text_network(self)


class Tokenizer(Protocol):
    """Turns prompts into token ids."""

    pad_id: int

    def encode(self, prompts: Sequence[str], length: int) -> list[list[int]]:
        """Returns each prompt's ids, with its special tokens, cut to at most `length` and not padded."""


class TextTower(Protocol):
    """Turns prompts into vectors."""

    length: int  # the most tokens that it reads
    temperature: float
    offset: float | None  # what a model that was trained with a sigmoid adds to each logit

    def tokens(self, prompts: Sequence[str]) -> list[list[int]]:
        """Returns the ids that the tower reads for each prompt."""

    def too_long(self, prompts: Sequence[str]) -> list[bool]:
        """Says of each prompt whether it has to be cut short."""

    def __call__(self, prompts: Sequence[str]) -> Vectors:
        """Returns [prompts, dim], not normalised."""


class Family(Protocol):
    """Reads one way of saving a model. Only a library's towers and tokenizer may import torch."""

    WEIGHTS: tuple[str, ...]  # patterns of file names, in order of preference

    def recognises(self, folder: Path) -> bool:
        """Says whether the folder holds a config of this family."""

    def describe(self, folder: Path) -> Description:
        """Reads the folder's configs."""

    def vision_network(self, checkpoint: Checkpoint) -> Network | None:
        """Describes the image tower, if our own forward pass can run it."""

    def text_network(self, checkpoint: Checkpoint) -> Network | None:
        """Describes the text tower, if our own forward pass can run it."""

    def image_tower(self, checkpoint: Checkpoint, engine: "Engine") -> "ImageTower":
        """Builds the image tower on an engine."""

    def text_builder(self, checkpoint: Checkpoint) -> Callable[[Any], TextTower]:
        """Loads the tokenizer, and gives a function that builds the text tower on an engine.

        That is an `Engine` or, if there is a `text_network`, any `Backend`.
        """


class ImageTower(Protocol):
    """Turns pixels into vectors."""

    def __call__(self, pixels: "Tensor", fast: bool = False) -> "Tensor":
        """Maps uint8 [batch, height, width, 3] to [batch, dim], not normalised.

        If the checkpoint asks for them, each row goes on with its regions, and then with its layer vector.
        """


def read_json(path: Path) -> dict[str, Any]:
    """Returns the file's JSON object, or an empty one if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError) as error:
        raise EmbedstoreError(f"{path} is not a JSON object ({error}). Download the model again.") from None


def per_channel(value: Any) -> tuple[float, ...]:
    """Returns three numbers for a mean or a deviation, which a config may write once for all channels."""
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    if len(values) not in (1, 3) or not all(isinstance(number, int | float) for number in values):
        raise ValueError(f"{value!r} is not one number, or three")
    return values * 3 if len(values) == 1 else values


def height_and_width(value: Any) -> tuple[int, int]:
    """Reads a size that a config writes as a dict, as one number or as a pair."""
    if isinstance(value, dict):
        height, width = value["height"], value["width"]
    elif isinstance(value, int | float):
        height = width = value
    else:
        height, width = value
    return int(height), int(width)


def require_tokenizer(folder: Path) -> None:
    """Raises if the folder has no tokenizer files.

    Without them transformers builds an empty tokenizer, which would give every prompt the same vector.
    """
    if not has_tokenizer(folder):
        raise EmbedstoreError(f"{folder} has no tokenizer files. Save the model's tokenizer in that folder.")


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", "*.model", "vocab.*"))
