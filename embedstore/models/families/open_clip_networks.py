"""Decides which towers of an open_clip checkpoint our own forward pass can run, and renames their tensors for it.

A setting that is not known here may change the network, so it sends the tower to open_clip itself. The functions
pop each setting that they understand from a copy of the config, and then look at what is left.
"""

import re
from typing import Any

from embedstore.models.family import Network

# Settings that change only the tensors' shapes, or only the training.
VISION_SHAPES = {"image_size", "patch_size", "layers", "width", "mlp_ratio", "patch_dropout", "output_tokens"}
TEXT_SHAPES = {"context_length", "vocab_size", "layers", "width", "mlp_ratio", "proj_bias", "output_tokens"}
TIMM_SHAPES = {"img_size", "patch_size", "depth", "embed_dim", "mlp_ratio"}
TIMM_TRAINING = {"timm_model_pretrained", "timm_drop", "timm_drop_path", "timm_proj_bias"}

TIMM_NAME = re.compile(
    r"vit_(?P<size>[a-z0-9]+)_patch(?P<patch>\d+)_(?P<variant>clip_quickgelu|clip|siglip|)_?(?P<pixels>\d+)"
)
TIMM_HEADS = {"tiny": 3, "small": 6, "base": 12}
TIMM_HEADS |= dict.fromkeys(["large", "huge", "giant", "gigantic", "so400m", "giantopt"], 16)
TIMM_ACTIVATIONS = {"gelu": "gelu", "gelu_tanh": "gelu_pytorch_tanh", "quick_gelu": "quick_gelu"}
# timm gives the tanh form of GELU only to the SigLIP architectures that came with SigLIP 2.
TIMM_WITH_TANH = re.compile(
    r"vit_(base_patch32|so400m_patch16|giantopt_patch16)_siglip_\d+|vit_large_patch16_siglip_512"
)

# Rules for `Weights.renamed`, which lead to transformers' names. They apply in order.
OPEN_CLIP_BLOCKS = {
    r"transformer\.resblocks": "encoder.layers",
    r"\.ln_([12])\.": r".layer_norm\1.",
    r"\.attn\.in_proj_": ".self_attn.qkv.",
    r"\.attn\.out_proj": ".self_attn.out_proj",
    r"\.c_fc\.": ".fc1.",
    r"\.c_proj\.": ".fc2.",
}
OPEN_CLIP_VISION = {
    r"^module\.": "",
    r"^visual\.proj$": "visual_projection.weight.T",
    r"^visual\.conv1": "visual.embeddings.patch_embedding",
    r"^visual\.class_embedding": "visual.embeddings.class_embedding",
    r"^visual\.positional_embedding": "visual.embeddings.position_embedding.weight",
    r"^visual\.ln_pre": "visual.pre_layrnorm",
    r"^visual\.ln_post": "visual.post_layernorm",
    r"^visual\.": "vision_model.",
    **OPEN_CLIP_BLOCKS,
}
OPEN_CLIP_TEXT = {
    r"^(module\.)?(text\.)?": "",
    r"^text_projection$": "text_projection.weight.T",
    r"^token_embedding": "text_model.embeddings.token_embedding",
    r"^positional_embedding": "text_model.embeddings.position_embedding.weight",
    r"^ln_final": "text_model.final_layer_norm",
    r"^transformer\.": "text_model.transformer.",
    **OPEN_CLIP_BLOCKS,
}
TIMM_VISION = {
    r"^module\.": "",
    r"^visual\.(head\.proj|trunk\.head)": "visual_projection",
    r"^visual\.trunk\.": "vision_model.",
    r"\.patch_embed\.proj": ".embeddings.patch_embedding",
    r"\.cls_token": ".embeddings.class_embedding",
    r"\.pos_embed$": ".embeddings.position_embedding.weight",
    r"\.norm_pre": ".pre_layrnorm",
    r"^vision_model\.norm\.": "vision_model.post_layernorm.",
    r"\.blocks\.": ".encoder.layers.",
    r"\.norm([12])\.": r".layer_norm\1.",
    r"\.attn\.qkv": ".self_attn.qkv",
    r"\.attn\.proj": ".self_attn.out_proj",
    r"\.attn_pool\.latent": ".head.probe",
    r"\.attn_pool\.norm": ".head.layernorm",
    r"\.attn_pool\.proj": ".head.attention.out_proj",
    r"\.attn_pool\.(q|kv)\.": r".head.attention.\1.",
    r"\.attn_pool\.": ".head.",
}


def vision_network(model: dict[str, Any]) -> Network | None:
    """Describes the image tower of open_clip's `model_cfg`, or returns None unless it is a plain ViT."""
    if "multimodal_cfg" in model:
        return None
    config = _settings_in_use(model["vision_cfg"])
    if "timm_model_name" in config:
        return _timm_network(config)

    pool = config.pop("pool_type", "tok")
    pools_first = config.pop("final_ln_after_pool", False)
    heads = config.get("width", 768) // config.pop("head_width", 64)
    config.pop("no_ln_pre", None)  # the forward pass goes by whether that norm has weights
    layer_settings = _pop_layer_settings(config, model)
    if not layer_settings or config.keys() - VISION_SHAPES or pool not in ("tok", "avg"):
        return None
    if not isinstance(config.get("layers", 12), int):  # a ResNet
        return None
    if pool == "tok":
        pooling = "first"
    elif pools_first:
        pooling = "mean, then norm"
    else:
        pooling = "norm, then mean"
    return Network("clip", heads, *layer_settings, renames=OPEN_CLIP_VISION, pooling=pooling)


def text_network(model: dict[str, Any]) -> Network | None:
    """Describes the text tower of open_clip's `model_cfg`, or returns None unless it is CLIP's or SigLIP's."""
    config = _settings_in_use(model["text_cfg"])
    has_own_tokenizer = bool(config.pop("hf_tokenizer_name", None))
    tokenizer_options = config.pop("tokenizer_kwargs", {})
    is_bidirectional = config.pop("no_causal_mask", False)
    pool = config.pop("pool_type", "argmax")
    heads = config.pop("heads", 8)
    layer_settings = _pop_layer_settings(config, model)
    if not layer_settings or config.keys() - TEXT_SHAPES or "multimodal_cfg" in model:
        return None
    is_like_clip = not is_bidirectional and pool == "argmax"
    if is_like_clip and not has_own_tokenizer and not tokenizer_options:
        return Network("clip", heads, *layer_settings, renames=OPEN_CLIP_TEXT)
    is_like_siglip = is_bidirectional and pool == "last"
    if is_like_siglip and has_own_tokenizer and tokenizer_options == {"clean": "canonicalize"}:
        return Network("siglip", heads, *layer_settings, renames=OPEN_CLIP_TEXT)
    return None


def _settings_in_use(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy without the settings that are null or switched off."""
    return {key: value for key, value in config.items() if value is not None and value is not False}


def _pop_layer_settings(config: dict[str, Any], model: dict[str, Any]) -> tuple[str, float] | None:
    """Takes the activation and the norms' epsilon out of a tower's config. Returns None if they have other options."""
    activation_options = dict(config.pop("act_kwargs", {}))
    norm_options = dict(config.pop("norm_kwargs", {}))
    is_tanh = activation_options.pop("approximate", "none") == "tanh"
    epsilon = norm_options.pop("eps", 1e-5)
    if activation_options or norm_options:
        return None
    if model.get("quick_gelu"):
        return "quick_gelu", epsilon
    activation = "gelu_pytorch_tanh" if is_tanh else "gelu"
    return activation, epsilon


def _timm_network(config: dict[str, Any]) -> Network | None:
    """Describes an image tower that timm defines, or returns None unless it is a plain ViT."""
    name = config.pop("timm_model_name")
    pool = config.pop("timm_pool", "avg")
    projection = config.pop("timm_proj", "linear")
    options = dict(config.pop("timm_model_kwargs", {}))
    match = TIMM_NAME.fullmatch(name)
    if not match or match["size"] not in TIMM_HEADS or config.keys() - VISION_SHAPES - TIMM_TRAINING:
        return None

    variant = match["variant"]
    activation = TIMM_ACTIVATIONS.get(options.pop("act_layer", _default_timm_activation(name, variant)))
    heads = options.pop("num_heads", TIMM_HEADS[match["size"]])
    if not activation or options.keys() - TIMM_SHAPES:
        return None
    if variant == "siglip" and (pool, projection) == ("map", "none"):
        return Network("siglip", heads, activation, 1e-6, renames=TIMM_VISION)
    if variant != "siglip" and (pool, projection) in (("token", "linear"), ("", "linear"), ("token", "")):
        epsilon = 1e-5 if variant else 1e-6  # timm's CLIP variants, or its plain ViT
        return Network("clip", heads, activation, epsilon, renames=TIMM_VISION)
    return None


def _default_timm_activation(name: str, variant: str) -> str:
    if "quick" in variant:
        return "quick_gelu"
    return "gelu_tanh" if TIMM_WITH_TANH.fullmatch(name) else "gelu"
