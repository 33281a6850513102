"""Reads the model folder that `train` writes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from embedstore.formats.footer import check_version
from embedstore.images.preprocess import Preprocess
from embedstore.models.family import Checkpoint, Description, ImageTower, TextTower, read_json

if TYPE_CHECKING:
    from embedstore.models.engine import Engine

MODEL_TYPE = "embedstore"
WEIGHTS: tuple[str, ...] = ("model.safetensors",)


def recognises(folder: Path) -> bool:
    return read_json(folder / "config.json").get("model_type") == MODEL_TYPE


def describe(folder: Path) -> Description:
    config = read_json(folder / "config.json")
    check_version(config["format_version"], str(folder))
    fields = config["preprocess"]
    tuples = {"mean": tuple(fields["mean"]), "std": tuple(fields["std"])}  # JSON made lists of them
    preprocess = Preprocess(**(fields | tuples))
    dimension = config["dimension"]
    settings = {"image": config["image"], "text": config["text"]}
    return Description(MODEL_TYPE, dimension, settings, preprocess)


def vision_network(checkpoint: Checkpoint) -> None:
    """Returns None, because timm runs the image tower."""


def text_network(checkpoint: Checkpoint) -> None:
    """Returns None, because transformers runs the text tower."""


def image_tower(checkpoint: Checkpoint, engine: "Engine") -> ImageTower:
    from embedstore.models.networks.trained import TrainedVision

    return TrainedVision(checkpoint, engine)


def text_builder(checkpoint: Checkpoint) -> Callable[[Any], TextTower]:
    from embedstore.models.networks.trained import TrainedText

    return partial(TrainedText, checkpoint)
