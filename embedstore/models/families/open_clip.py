"""Reads any model that open_clip saved. Our own forward pass runs the plain transformers, and open_clip the rest."""

import html
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from embedstore.images.preprocess import BICUBIC, BILINEAR, Preprocess
from embedstore.models.families import open_clip_networks
from embedstore.models.family import (
    OPENAI_MEAN,
    OPENAI_STD,
    Checkpoint,
    Description,
    ImageTower,
    Network,
    TextTower,
    height_and_width,
    per_channel,
    read_json,
)
from embedstore.models.networks.text import TextTransformer
from embedstore.models.tokenizer import canonical, load_tokenizer

if TYPE_CHECKING:
    from embedstore.models.engine import Engine

WEIGHTS: tuple[str, ...] = (
    "open_clip_model.safetensors",
    "open_clip_pytorch_model.safetensors",
    "open_clip_pytorch_model.bin",
)
FILTERS = {"bilinear": BILINEAR, "bicubic": BICUBIC, "random": BICUBIC}  # random only while training


def recognises(folder: Path) -> bool:
    return (folder / "open_clip_config.json").exists()


def describe(folder: Path) -> Description:
    """Reads the model's config. Raises a ValueError for preprocessing that embedstore cannot reproduce."""
    config = read_json(folder / "open_clip_config.json")
    model = config.get("model_cfg", config)
    options = {key: value for key, value in (config.get("preprocess_cfg") or {}).items() if value is not None}
    height, width = height_and_width(model["vision_cfg"].get("image_size", 224))
    resize_mode = options.get("resize_mode", "shortest")
    interpolation = options.get("interpolation", "bicubic")
    crops_to_square = resize_mode == "shortest" and width == height
    if resize_mode != "squash" and not crops_to_square:
        raise ValueError(
            f"it resizes by {resize_mode!r} to {width} x {height}. Expected 'squash', or 'shortest' to a square"
        )
    if interpolation not in FILTERS or options.get("mode", "RGB") != "RGB":
        raise ValueError(f"its preprocess_cfg is {options}. Expected RGB, and bilinear or bicubic interpolation")
    preprocess = Preprocess(
        width,
        height,
        fit="squash" if resize_mode == "squash" else "crop",
        edge=width,
        resample=FILTERS[interpolation],
        mean=per_channel(options.get("mean", OPENAI_MEAN)),
        std=per_channel(options.get("std", OPENAI_STD)),
        round_margin=True,
    )
    return Description("open_clip", model["embed_dim"], model, preprocess)


def vision_network(checkpoint: Checkpoint) -> Network | None:
    return open_clip_networks.vision_network(checkpoint.settings)


def text_network(checkpoint: Checkpoint) -> Network | None:
    return open_clip_networks.text_network(checkpoint.settings)


def image_tower(checkpoint: Checkpoint, engine: "Engine") -> ImageTower:
    if network := vision_network(checkpoint):
        from embedstore.models.networks.vision import vision_tower

        return vision_tower(checkpoint, network, engine)

    from embedstore.models.networks.open_clip import OpenClipVision

    return OpenClipVision(checkpoint, engine)


def text_builder(checkpoint: Checkpoint) -> Callable[[Any], TextTower]:
    """Loads the tokenizer, and returns a function that builds the text tower. SigLIP's needs no open_clip."""
    network = text_network(checkpoint)
    if network and network.kind == "siglip":
        return partial(TextTransformer, checkpoint, network, load_tokenizer(checkpoint.folder, _canonicalize))

    from embedstore.models.networks.open_clip import BytePairTokenizer, OpenClipText

    if network:
        return partial(TextTransformer, checkpoint, network, BytePairTokenizer())
    return partial(OpenClipText, checkpoint)


def _canonicalize(prompt: str) -> str:
    """Mends mojibake and HTML entities, as open_clip's `canonicalize` does, and returns the canonical prompt."""
    import ftfy

    return canonical(html.unescape(html.unescape(ftfy.fix_text(prompt))))
