"""Pretrained backbones by name, and the MODEL folder that they end up in."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import hf_hub_download
from safetensors.torch import save
from transformers import AutoModel, AutoTokenizer

from embedstore.errors import EmbedstoreError, first_line
from embedstore.formats.footer import FORMAT_VERSION
from embedstore.images.preprocess import BICUBIC, BILINEAR, Preprocess
from embedstore.models.families.trained import MODEL_TYPE
from embedstore.models.family import read_json
from embedstore.models.networks.trained import DualEncoder, ImageSide, TextSide
from embedstore.models.tokenizer import quiet_transformers
from embedstore.storage.disk import Disk

DIMENSION = 256


@dataclass(frozen=True)
class Blueprint:
    """With the weights, all that is needed to build the model again, without a network."""

    image: dict[str, Any]  # for timm.create_model
    text: dict[str, Any]  # for transformers' AutoConfig.for_model
    preprocess: Preprocess
    dimension: int


def pretrained(image_backbone: str, text_backbone: str) -> tuple[DualEncoder, Blueprint]:
    """Each is a name or a folder."""
    name = image_backbone.removeprefix("timm/")
    try:
        if Path(image_backbone).is_dir():
            name, config_file = f"local-dir:{image_backbone}", Path(image_backbone, "config.json")
        elif "/" in name:
            repository = name.removeprefix("hf-hub:")
            name, config_file = f"hf-hub:{repository}", Path(hf_hub_download(repository, "config.json"))
        else:
            config_file = None
        arguments = read_json(config_file).get("model_args", {}) if config_file else {}
        image = timm.create_model(name, pretrained=True, num_classes=0)
    except Exception as error:  # timm's, the hub's or its HTTP client's
        raise EmbedstoreError(f"Cannot load the timm model {image_backbone}: {first_line(error)}") from error
    try:
        with quiet_transformers():
            text = AutoModel.from_pretrained(text_backbone, dtype="float32")
            tokenizer = AutoTokenizer.from_pretrained(text_backbone, padding_side="right")
    except Exception as error:
        raise EmbedstoreError(f"Cannot load the transformers model {text_backbone}: {first_line(error)}") from error
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token

    data = timm.data.resolve_model_data_config(image)
    side, resample = data["input_size"][-1], BILINEAR if data["interpolation"] == "bilinear" else BICUBIC
    edge = max(side, int(side / data["crop_pct"]))
    preprocess = Preprocess(
        side, side, "crop", edge, resample, tuple(data["mean"]), tuple(data["std"]), round_margin=True
    )
    config = json.loads(text.config.to_json_string(use_diff=False))
    blueprint = Blueprint(
        image={
            "model_name": image.pretrained_cfg["architecture"],
            **{k: v for k, v in arguments.items() if k != "num_classes"},
        },
        text={key: value for key, value in config.items() if key not in ("_name_or_path", "transformers_version")},
        preprocess=preprocess,
        dimension=DIMENSION,
    )
    return DualEncoder(ImageSide(image, DIMENSION), TextSide(text, tokenizer, DIMENSION)), blueprint


def save_model(model: DualEncoder, blueprint: Blueprint, training: dict[str, Any], folder: Path) -> None:
    """config.json comes last: until it is there the folder is no model, and no store can come to depend on it."""
    model.text.tokenizer.save_pretrained(folder)
    weights = {name: tensor.cpu().contiguous().clone() for name, tensor in model.state_dict().items()}
    Disk().publish(f"{folder}/model.safetensors", save(weights))
    config = {"model_type": MODEL_TYPE, "format_version": FORMAT_VERSION, **asdict(blueprint), "training": training}
    Disk().publish(f"{folder}/config.json", json.dumps(config, indent=2).encode())
