"""What `train` writes."""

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
    given = config["preprocess"]
    preprocess = Preprocess(**given | {"mean": tuple(given["mean"]), "std": tuple(given["std"])})
    return Description(MODEL_TYPE, config["dimension"], {side: config[side] for side in ("image", "text")}, preprocess)


def vision_network(checkpoint: Checkpoint) -> None:
    """timm runs the image tower."""


def text_network(checkpoint: Checkpoint) -> None:
    """transformers runs the text tower."""


def image_tower(checkpoint: Checkpoint, engine: "Engine") -> ImageTower:
    from embedstore.models.networks.trained import TrainedVision

    return TrainedVision(checkpoint, engine)


def text_builder(checkpoint: Checkpoint) -> Callable[[Any], TextTower]:
    from embedstore.models.networks.trained import TrainedText

    return partial(TrainedText, checkpoint)
