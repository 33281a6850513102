"""All that can be known of a model without running it, its vector space above all."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from embedstore.errors import EmbedstoreError
from embedstore.footer import Space, check_version
from embedstore.models import files
from embedstore.models.preprocess import BICUBIC, BILINEAR, Preprocess
from embedstore.storage import Location

DEFAULT_MODEL = "google/siglip2-base-patch16-224"
# The version of what happens to an image or a prompt before the model: EXIF, alpha, resizing, text cleaning.
RECIPE = 1

OPENAI_MEAN, OPENAI_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


@dataclass(frozen=True)
class Checkpoint:
    family: str  # clip, siglip, siglip2 (NaFlex), open_clip or embedstore
    folder: Path
    weights: list[Path]
    settings: dict[str, Any]  # what shapes the vectors besides the weights and `preprocess`
    preprocess: Preprocess
    space: Space


def open_checkpoint(model: str, revision: str | None = None) -> Checkpoint:
    """`model` is a folder or a Hugging Face name."""
    if Path(model).is_dir():
        folder = Path(model).resolve()
        model, revision = str(folder), None
    elif model.startswith(("/", ".", "~")):
        raise EmbedstoreError(f"The model folder {model} does not exist. If it has moved, name it with --model.")
    else:
        model = model.removeprefix("hf-hub:")
        folder = files.from_hub(model, revision)
        revision = folder.name

    config = files.read_json(folder / "config.json")
    family = "open_clip" if files.is_open_clip(folder) else config.get("model_type", "")
    if family not in DESCRIBERS:
        found = f"a {family} model" if family else "no model's config"
        raise EmbedstoreError(f"{model} holds {found}. Expected CLIP, SigLIP, SigLIP 2, open_clip or one from `train`.")
    if not (weights := files.weight_files(folder)):
        raise EmbedstoreError(f"{model} has no weights. Expected model.safetensors or open_clip_model.safetensors.")
    dimension, settings, preprocess = DESCRIBERS[family](folder, config)

    identity = {
        "recipe": RECIPE,
        "family": family,
        "weights": [files.digest(file) for file in weights],
        "settings": settings,
        "preprocess": asdict(preprocess),
    }
    space_id = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return Checkpoint(family, folder, weights, settings, preprocess, Space(space_id, model, revision, dimension))


def checkpoint_for(space: Space, model: Location | None, *, holder: str) -> Checkpoint:
    """The model that made the vectors in `holder`: at its pinned revision, or wherever the user says it now is."""
    if model is None or str(model) == space.model:
        checkpoint = open_checkpoint(space.model, space.revision)
    else:
        checkpoint = open_checkpoint(str(model))
    space.require(checkpoint.space, ours=holder, theirs="the model given", fix="Use the same model, or a new store.")
    return checkpoint


Description = tuple[int, dict[str, Any], Preprocess]


def _describe_transformers(folder: Path, config: dict[str, Any]) -> Description:
    # A config leaves out what equals transformers' defaults, so those are spelled out here.
    clip = config["model_type"] == "clip"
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
    return dimension, settings, _read_image_processor(folder, config["model_type"])


def _read_image_processor(folder: Path, family: str) -> Preprocess:
    config = files.read_json(folder / "processor_config.json").get("image_processor")
    config = config or files.read_json(folder / "preprocessor_config.json")
    if not config:
        raise EmbedstoreError(f"{folder} has no preprocessor_config.json. Save the model's processor beside it.")
    clip = family == "clip"
    mean = tuple(config.get("image_mean", OPENAI_MEAN if clip else (0.5,) * 3))
    std = tuple(config.get("image_std", OPENAI_STD if clip else (0.5,) * 3))
    if not config.get("do_normalize", True):
        mean, std = (0.0,) * 3, (1.0,) * 3
    resample = config.get("resample", BILINEAR if family == "siglip2" else BICUBIC)

    if family == "siglip2":
        patch = config.get("patch_size", 16)
        return Preprocess(patch * config.get("max_num_patches", 256), patch, "patches", patch, resample, mean, std)
    size, crop = config.get("size", 224), config.get("crop_size", 224)
    if isinstance(size, int):
        size = {"shortest_edge": size} if clip else {"width": size, "height": size}
    if not size.get("shortest_edge"):
        return Preprocess(size["width"], size["height"], "squash", 0, resample, mean, std)
    width, height = (crop, crop) if isinstance(crop, int) else (crop["width"], crop["height"])
    return Preprocess(width, height, "crop", size["shortest_edge"], resample, mean, std)


def _describe_open_clip(folder: Path, _: dict[str, Any]) -> Description:
    config = files.read_json(folder / "open_clip_config.json")
    model, given = config.get("model_cfg", config), config.get("preprocess_cfg", {})
    size = model["vision_cfg"].get("image_size", 224)
    height, width = (size, size) if isinstance(size, int) else size
    mode = given.get("resize_mode", "shortest")
    if mode != "squash" and (mode != "shortest" or width != height):
        raise EmbedstoreError(f"{folder} resizes by {mode!r} to {size}. Expected 'squash', or 'shortest' to a square.")
    preprocess = Preprocess(
        width,
        height,
        fit="squash" if mode == "squash" else "crop",
        edge=width,
        resample=BILINEAR if given.get("interpolation") == "bilinear" else BICUBIC,
        mean=tuple(given.get("mean", OPENAI_MEAN)),
        std=tuple(given.get("std", OPENAI_STD)),
        round_margin=True,
    )
    return model["embed_dim"], model, preprocess


def _describe_trained(folder: Path, config: dict[str, Any]) -> Description:
    check_version(config["format_version"], str(folder))
    given = config["preprocess"]
    preprocess = Preprocess(**given | {"mean": tuple(given["mean"]), "std": tuple(given["std"])})
    return config["dimension"], {side: config[side] for side in ("image", "text")}, preprocess


DESCRIBERS = {
    **dict.fromkeys(files.TRANSFORMERS_TYPES, _describe_transformers),
    "open_clip": _describe_open_clip,
    files.TRAINED: _describe_trained,
}
