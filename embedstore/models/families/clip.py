"""CLIP, SigLIP and SigLIP 2, as transformers saves them."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from embedstore.errors import EmbedstoreError
from embedstore.images.preprocess import BICUBIC, BILINEAR, Preprocess
from embedstore.models.families import open_clip
from embedstore.models.family import (
    OPENAI_MEAN,
    OPENAI_STD,
    Checkpoint,
    Description,
    ImageTower,
    Network,
    TextTower,
    has_tokenizer,
    height_and_width,
    per_channel,
    read_json,
)
from embedstore.models.networks.text import Text
from embedstore.models.tokenizer import canonical, load_tokenizer

if TYPE_CHECKING:
    from embedstore.models.engine import Engine

ARCHITECTURES = ("clip", "siglip", "siglip2")
WEIGHTS: tuple[str, ...] = (
    "model.safetensors",
    "model-*-of-*.safetensors",
    "pytorch_model.bin",
    "pytorch_model-*-of-*.bin",
)


def recognises(folder: Path) -> bool:
    """A repository with both layouts was trained with open_clip, and converted. The converted copy is used unless the
    conversion left something out, changed the preprocessing, or only wraps open_clip in code of its own."""
    config = read_json(folder / "config.json")
    if config.get("model_type") not in ARCHITECTURES:
        return False
    if not open_clip.recognises(folder):
        return True
    if "auto_map" in config or not config.keys() & {"vision_config", "vision_config_dict"}:
        return False
    with suppress(EmbedstoreError, ValueError, KeyError, TypeError):
        ours, theirs = describe(folder).preprocess, open_clip.describe(folder).preprocess
        same_numbers = math.dist(ours.mean + ours.std, theirs.mean + theirs.std) < 1e-4
        as_theirs = replace(ours, mean=theirs.mean, std=theirs.std, edge=ours.edge or ours.width, round_margin=True)
        return same_numbers and as_theirs == theirs and has_tokenizer(folder)
    return False


def describe(folder: Path, *, as_in_version_1: bool = False) -> Description:
    """`as_in_version_1` ignores the settings that the first release ignored, to recognise the spaces that it made."""
    # A config leaves out what equals transformers' defaults, so those are spelled out here.
    config = read_json(folder / "config.json")
    clip = (architecture := config["model_type"]) == "clip"
    vision, text = (
        {**(config.get(f"{tower}_config") or {}), **(config.get(f"{tower}_config_dict") or {})}
        for tower in ("vision", "text")
    )
    settings: dict[str, Any] = {
        name: {
            "heads": tower.get("num_attention_heads", heads),
            "activation": tower.get("hidden_act", "quick_gelu" if clip else "gelu_pytorch_tanh"),
            "epsilon": tower.get("layer_norm_eps", 1e-5 if clip else 1e-6),
        }
        for name, tower, heads in (("vision", vision, 12), ("text", text, 8 if clip else 12))
    }
    dimension = config.get("projection_dim", 512) if clip else vision.get("hidden_size", 768)
    processor = read_json(folder / "processor_config.json").get("image_processor")
    if not (processor := processor or read_json(folder / "preprocessor_config.json")):
        raise EmbedstoreError(f"{folder} has no preprocessor_config.json. Save the model's processor in that folder.")
    if as_in_version_1:
        return Description(architecture, dimension, settings, _preprocess(processor, architecture))

    # To transformers, a switch that is null is off.
    processor = {key: value for key, value in processor.items() if value is not None or key.startswith("do_")}
    preprocess = _rescaled(_preprocess(processor, architecture), processor)
    if unsupported := _unsupported(processor, preprocess, crops_by_default=clip):
        raise ValueError(f"its image processor has {unsupported}, which embedstore does not implement")
    if clip and {preprocess.width, preprocess.height} != {side := vision.get("image_size", 224)}:
        raise ValueError(f"its image processor gives {preprocess.width} x {preprocess.height} pixels, and not {side}")
    return Description(architecture, dimension, settings, preprocess)


def vision_network(checkpoint: Checkpoint) -> Network:
    return _network(checkpoint, "vision")


def text_network(checkpoint: Checkpoint) -> Network:
    return _network(checkpoint, "text")


def image_tower(checkpoint: Checkpoint, engine: "Engine") -> ImageTower:
    from embedstore.models.networks.vision import vision_tower

    return vision_tower(checkpoint, vision_network(checkpoint), engine)


def text_builder(checkpoint: Checkpoint) -> Callable[[Any], TextTower]:
    network = text_network(checkpoint)
    tokenizer = load_tokenizer(checkpoint.folder, canonical if network.kind == "siglip" else str)
    return partial(Text, checkpoint, network, tokenizer)


def _network(checkpoint: Checkpoint, tower: str) -> Network:
    return Network("clip" if checkpoint.architecture == "clip" else "siglip", **checkpoint.settings[tower])


def _preprocess(config: dict[str, Any], architecture: str) -> Preprocess:
    clip = architecture == "clip"
    mean = per_channel(config.get("image_mean", OPENAI_MEAN if clip else 0.5))
    std = per_channel(config.get("image_std", OPENAI_STD if clip else 0.5))
    if not config.get("do_normalize", True):
        mean, std = (0.0,) * 3, (1.0,) * 3
    resample = config.get("resample", BILINEAR if architecture == "siglip2" else BICUBIC)

    if architecture == "siglip2":
        patch = config.get("patch_size", 16)
        return Preprocess(patch * config.get("max_num_patches", 256), patch, "patches", patch, resample, mean, std)
    size = config.get("size", 224)
    if edge := size.get("shortest_edge") if isinstance(size, dict) else clip and isinstance(size, int) and size:
        height, width = height_and_width(config.get("crop_size", 224))
        return Preprocess(width, height, "crop", edge, resample, mean, std)
    height, width = height_and_width(size)
    return Preprocess(width, height, "squash", 0, resample, mean, std)


def _rescaled(preprocess: Preprocess, config: dict[str, Any]) -> Preprocess:
    """A `Preprocess` divides by 255. Any other factor is folded into its mean and deviation."""
    factor = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
    if math.isclose(factor, 1, rel_tol=1e-5):
        return preprocess
    mean, std = (tuple(value / factor for value in each) for each in (preprocess.mean, preprocess.std))
    return replace(preprocess, mean=mean, std=std)


def _unsupported(config: dict[str, Any], preprocess: Preprocess, *, crops_by_default: bool) -> str | None:
    size, crops = config.get("size"), config.get("do_center_crop", crops_by_default)
    shape = preprocess.height, preprocess.width
    faults = {
        "do_resize off": not config.get("do_resize", True),
        "do_pad on": config.get("do_pad") and preprocess.fit != "patches",
        f"resample {preprocess.resample!r}": preprocess.resample not in range(6),
        f"size {size}": isinstance(size, dict) and any(map(size.get, ("longest_edge", "max_height", "max_width"))),
        "a shortest_edge with do_center_crop off": preprocess.fit == "crop" and not crops,
        "a crop_size above its size": preprocess.fit == "crop" and max(shape) > preprocess.edge,
        "a crop_size after a fixed size": (
            preprocess.fit == "squash" and crops and height_and_width(config.get("crop_size", 224)) != shape
        ),
    }
    return next((name for name, found in faults.items() if found), None)
