"""What `train` writes."""

from pathlib import Path
from typing import TYPE_CHECKING

from embedstore.formats.footer import check_version
from embedstore.images.preprocess import Preprocess
from embedstore.models.family import Checkpoint, Description, ImageTower, TextTower, read_json

if TYPE_CHECKING:
    from embedstore.models.engine import Engine

MODEL_TYPE = "embedstore"
WEIGHTS: tuple[str, ...] = ("model.safetensors",)
OWN_LAYERS = False


def recognises(folder: Path) -> bool:
    return read_json(folder / "config.json").get("model_type") == MODEL_TYPE


def describe(folder: Path) -> Description:
    config = read_json(folder / "config.json")
    check_version(config["format_version"], str(folder))
    given = config["preprocess"]
    preprocess = Preprocess(**given | {"mean": tuple(given["mean"]), "std": tuple(given["std"])})
    return Description(MODEL_TYPE, config["dimension"], {side: config[side] for side in ("image", "text")}, preprocess)


def image_tower(checkpoint: Checkpoint, engine: "Engine") -> ImageTower:
    from embedstore.models.networks.trained import TrainedVision

    return TrainedVision(checkpoint, engine)


def text_tower(checkpoint: Checkpoint, engine: "Engine") -> TextTower:
    from embedstore.models.networks.trained import TrainedText

    return TrainedText(checkpoint, engine)
