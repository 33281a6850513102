"""Any model that open_clip saved, run by open_clip itself."""

from pathlib import Path
from typing import TYPE_CHECKING

from embedstore.images.preprocess import BICUBIC, BILINEAR, Preprocess
from embedstore.models.family import (
    OPENAI_MEAN,
    OPENAI_STD,
    Checkpoint,
    Description,
    ImageTower,
    TextTower,
    height_and_width,
    per_channel,
    read_json,
)

if TYPE_CHECKING:
    from embedstore.models.engine import Engine

WEIGHTS: tuple[str, ...] = (
    "open_clip_model.safetensors",
    "open_clip_pytorch_model.safetensors",
    "open_clip_pytorch_model.bin",
)
OWN_LAYERS = False
FILTERS = {"bilinear": BILINEAR, "bicubic": BICUBIC, "random": BICUBIC}  # open_clip draws only while training


def recognises(folder: Path) -> bool:
    return (folder / "open_clip_config.json").exists()


def describe(folder: Path) -> Description:
    config = read_json(folder / "open_clip_config.json")
    model = config.get("model_cfg", config)
    given = {key: value for key, value in (config.get("preprocess_cfg") or {}).items() if value is not None}
    height, width = height_and_width(model["vision_cfg"].get("image_size", 224))
    mode, interpolation = given.get("resize_mode", "shortest"), given.get("interpolation", "bicubic")
    if mode != "squash" and (mode != "shortest" or width != height):
        raise ValueError(f"it resizes by {mode!r} to {width} x {height}. Expected 'squash', or 'shortest' to a square")
    if interpolation not in FILTERS or given.get("mode", "RGB") != "RGB":
        raise ValueError(f"its preprocess_cfg is {given}. Expected RGB, and bilinear or bicubic interpolation")
    preprocess = Preprocess(
        width,
        height,
        fit="squash" if mode == "squash" else "crop",
        edge=width,
        resample=FILTERS[interpolation],
        mean=per_channel(given.get("mean", OPENAI_MEAN)),
        std=per_channel(given.get("std", OPENAI_STD)),
        round_margin=True,
    )
    return Description("open_clip", model["embed_dim"], model, preprocess)


def image_tower(checkpoint: Checkpoint, engine: "Engine") -> ImageTower:
    from embedstore.models.networks.open_clip import OpenClipVision

    return OpenClipVision(checkpoint, engine)


def text_tower(checkpoint: Checkpoint, engine: "Engine") -> TextTower:
    from embedstore.models.networks.open_clip import OpenClipText

    return OpenClipText(checkpoint, engine)
