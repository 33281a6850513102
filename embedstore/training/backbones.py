"""Loads pretrained backbones by name, and saves the trained model as a MODEL folder."""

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

# The length of the vectors that a trained model gives to images and texts.
DIMENSION = 256


@dataclass(frozen=True)
class ModelConfig:
    """Holds all that is needed, apart from the weights, to build the model again without a network."""

    image: dict[str, Any]  # for timm.create_model
    text: dict[str, Any]  # for transformers' AutoConfig.for_model
    preprocess: Preprocess
    dimension: int


def load_pretrained(image_backbone: str, text_backbone: str) -> tuple[DualEncoder, ModelConfig]:
    """Builds a model from two pretrained backbones and new projections. Each backbone is a name or a folder."""
    image_network, image_arguments = _load_image_backbone(image_backbone)
    text_network, tokenizer = _load_text_backbone(text_backbone)

    image_config = {"model_name": image_network.pretrained_cfg["architecture"], **image_arguments}
    image_config.pop("num_classes", None)
    text_config = json.loads(text_network.config.to_json_string(use_diff=False))
    text_config.pop("_name_or_path", None)
    text_config.pop("transformers_version", None)
    config = ModelConfig(image_config, text_config, _preprocess_for(image_network), DIMENSION)

    model = DualEncoder(ImageSide(image_network, DIMENSION), TextSide(text_network, tokenizer, DIMENSION))
    return model, config


def save_model(model: DualEncoder, config: ModelConfig, settings: dict[str, Any], folder: Path) -> None:
    """Writes the tokenizer, the weights and config.json, which also records the `settings` of the run."""
    model.text.tokenizer.save_pretrained(folder)
    weights = {name: tensor.cpu().contiguous().clone() for name, tensor in model.state_dict().items()}
    Disk().publish(f"{folder}/model.safetensors", save(weights))

    # config.json comes last. Until it is there the folder is not a model, so no store can come to depend on it.
    contents = {"model_type": MODEL_TYPE, "format_version": FORMAT_VERSION, **asdict(config), "training": settings}
    Disk().publish(f"{folder}/config.json", json.dumps(contents, indent=2).encode())


def _load_image_backbone(backbone: str) -> tuple[Any, dict[str, Any]]:
    """Returns a timm model without its classifier, and the arguments with which its config.json builds it."""
    try:
        timm_name, config_file = _locate_timm_model(backbone)
        arguments = read_json(config_file).get("model_args", {}) if config_file else {}
        network = timm.create_model(timm_name, pretrained=True, num_classes=0)
    except Exception as error:  # from timm, the hub or its HTTP client
        raise EmbedstoreError(f"Cannot load the timm model {backbone}: {first_line(error)}") from error
    return network, arguments


def _locate_timm_model(backbone: str) -> tuple[str, Path | None]:
    """Returns timm's name for a backbone, and its config.json. The models that timm itself lists need no such file."""
    if Path(backbone).is_dir():
        return f"local-dir:{backbone}", Path(backbone, "config.json")
    name = backbone.removeprefix("timm/")
    if "/" not in name:
        return name, None
    repository = name.removeprefix("hf-hub:")
    return f"hf-hub:{repository}", Path(hf_hub_download(repository, "config.json"))


def _load_text_backbone(backbone: str) -> tuple[Any, Any]:
    """Returns a transformers model, and its tokenizer set up to pad on the right."""
    try:
        with quiet_transformers():
            network = AutoModel.from_pretrained(backbone, dtype="float32")
            tokenizer = AutoTokenizer.from_pretrained(backbone, padding_side="right")
    except Exception as error:
        raise EmbedstoreError(f"Cannot load the transformers model {backbone}: {first_line(error)}") from error
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return network, tokenizer


def _preprocess_for(image_network: Any) -> Preprocess:
    """Returns the resizing, cropping and normalisation that a timm model expects."""
    data_config = timm.data.resolve_model_data_config(image_network)
    crop_size = data_config["input_size"][-1]
    resized_edge = max(crop_size, int(crop_size / data_config["crop_pct"]))
    resample = BILINEAR if data_config["interpolation"] == "bilinear" else BICUBIC
    mean = tuple(data_config["mean"])
    std = tuple(data_config["std"])
    return Preprocess(crop_size, crop_size, "crop", resized_edge, resample, mean, std, round_margin=True)
