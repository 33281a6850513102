"""Reads CLIP, SigLIP and SigLIP 2, as transformers saves them."""

import math
from collections.abc import Callable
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
from embedstore.models.networks.text import TextTransformer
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
    """Says whether the folder holds a model in transformers' layout that we should use.

    A repository with both layouts was trained with open_clip, and converted. The converted copy is used unless the
    conversion left something out, changed the preprocessing, or only wraps open_clip in code of its own.
    """
    config = read_json(folder / "config.json")
    if config.get("model_type") not in ARCHITECTURES:
        return False
    if not open_clip.recognises(folder):
        return True
    has_vision_config = "vision_config" in config or "vision_config_dict" in config
    if "auto_map" in config or not has_vision_config:
        return False
    try:
        return _preprocesses_like_open_clip(folder) and has_tokenizer(folder)
    except (EmbedstoreError, ValueError, KeyError, TypeError):
        return False


def describe(folder: Path) -> Description:
    """Reads the model's configs. Raises a ValueError for preprocessing that embedstore cannot reproduce."""
    config = read_json(folder / "config.json")
    architecture = config["model_type"]
    is_clip = architecture == "clip"
    settings = tower_settings(config)
    dimension = vector_dimension(config)

    processor = read_image_processor(folder)
    # To transformers, a switch that is null is off. Any other null means the default.
    processor = {key: value for key, value in processor.items() if value is not None or key.startswith("do_")}
    preprocess = _apply_rescale_factor(basic_preprocess(processor, architecture), processor)
    if unsupported := _unsupported_setting(processor, preprocess, crops_by_default=is_clip):
        raise ValueError(f"its image processor has {unsupported}, which embedstore does not implement")
    side = _tower_config(config, "vision").get("image_size", 224)
    if is_clip and (preprocess.width, preprocess.height) != (side, side):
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
    return partial(TextTransformer, checkpoint, network, tokenizer)


def tower_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the heads, the activation and the norms' epsilon of each tower.

    A config leaves out what equals transformers' defaults, so this module spells those out.
    """
    is_clip = config["model_type"] == "clip"
    default_heads = {"vision": 12, "text": 8 if is_clip else 12}
    settings = {}
    for tower in ("vision", "text"):
        tower_config = _tower_config(config, tower)
        settings[tower] = {
            "heads": tower_config.get("num_attention_heads", default_heads[tower]),
            "activation": tower_config.get("hidden_act", "quick_gelu" if is_clip else "gelu_pytorch_tanh"),
            "epsilon": tower_config.get("layer_norm_eps", 1e-5 if is_clip else 1e-6),
        }
    return settings


def vector_dimension(config: dict[str, Any]) -> int:
    """Returns the width of the model's vectors. CLIP projects them, and SigLIP keeps its image tower's width."""
    if config["model_type"] == "clip":
        dimension: int = config.get("projection_dim", 512)
    else:
        dimension = _tower_config(config, "vision").get("hidden_size", 768)
    return dimension


def read_image_processor(folder: Path) -> dict[str, Any]:
    """Returns the config of the image processor, from either of the files that transformers saves it in."""
    processor: dict[str, Any] | None = read_json(folder / "processor_config.json").get("image_processor")
    if not processor:
        processor = read_json(folder / "preprocessor_config.json")
    if not processor:
        raise EmbedstoreError(f"{folder} has no preprocessor_config.json. Save the model's processor in that folder.")
    return processor


def basic_preprocess(processor: dict[str, Any], architecture: str) -> Preprocess:
    """Reads an image processor's size, filter, mean and deviation, but not its `rescale_factor`."""
    is_clip = architecture == "clip"
    mean = per_channel(processor.get("image_mean", OPENAI_MEAN if is_clip else 0.5))
    std = per_channel(processor.get("image_std", OPENAI_STD if is_clip else 0.5))
    if not processor.get("do_normalize", True):
        mean = (0.0, 0.0, 0.0)
        std = (1.0, 1.0, 1.0)
    resample = processor.get("resample", BILINEAR if architecture == "siglip2" else BICUBIC)

    if architecture == "siglip2":
        patch = processor.get("patch_size", 16)
        return Preprocess(patch * processor.get("max_num_patches", 256), patch, "patches", patch, resample, mean, std)
    size = processor.get("size", 224)
    if edge := _shortest_edge(size, is_clip):
        height, width = height_and_width(processor.get("crop_size", 224))
        return Preprocess(width, height, "crop", edge, resample, mean, std)
    height, width = height_and_width(size)
    return Preprocess(width, height, "squash", 0, resample, mean, std)


def _shortest_edge(size: Any, is_clip: bool) -> int | None:
    """Returns the length that the short side is scaled to, or None if `size` is a fixed height and width."""
    if isinstance(size, dict):
        return size.get("shortest_edge")
    if is_clip and isinstance(size, int):  # to SigLIP, one number means a square
        return size
    return None


def _tower_config(config: dict[str, Any], tower: str) -> dict[str, Any]:
    """Returns the config of the "vision" or the "text" tower, which may be spread over two keys."""
    settings = config.get(f"{tower}_config") or {}
    overrides = config.get(f"{tower}_config_dict") or {}
    return {**settings, **overrides}


def _network(checkpoint: Checkpoint, tower: str) -> Network:
    kind = "clip" if checkpoint.architecture == "clip" else "siglip"
    return Network(kind, **checkpoint.settings[tower])


def _preprocesses_like_open_clip(folder: Path) -> bool:
    """Says whether a folder's two layouts preprocess alike, apart from rounding."""
    converted = describe(folder).preprocess
    original = open_clip.describe(folder).preprocess
    same_normalisation = math.dist(converted.mean + converted.std, original.mean + original.std) < 1e-4
    in_open_clips_terms = replace(
        converted, mean=original.mean, std=original.std, edge=converted.edge or converted.width, round_margin=True
    )
    return same_normalisation and in_open_clips_terms == original


def _apply_rescale_factor(preprocess: Preprocess, processor: dict[str, Any]) -> Preprocess:
    """Folds the processor's `rescale_factor` into the mean and the deviation, since a `Preprocess` divides by 255."""
    rescale_factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    factor = 255 * rescale_factor
    if math.isclose(factor, 1, rel_tol=1e-5):
        return preprocess
    mean = tuple(value / factor for value in preprocess.mean)
    std = tuple(value / factor for value in preprocess.std)
    return replace(preprocess, mean=mean, std=std)


def _unsupported_setting(config: dict[str, Any], preprocess: Preprocess, *, crops_by_default: bool) -> str | None:
    """Names the first setting of an image processor that embedstore does not implement, if there is one."""
    size = config.get("size")
    crops = config.get("do_center_crop", crops_by_default)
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
    return next((setting for setting, is_present in faults.items() if is_present), None)
