"""Makes what a benchmark needs without a network or data: the real architecture, and JPEGs as large as photos."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

TINY_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}

# The layers of a made-up photo: the size of the noise's grain in pixels, and its strength in grey levels.
NOISE_LAYERS = ((128, 50), (32, 25), (8, 16), (2, 10), (1, 6))

# The standard deviation of a random byte.
NOISE_DEVIATION = 74

# The made-up photos that are drawn. A longer list repeats them.
MAX_SCENES = 64

# The marker of a JPEG comment, and its length: these two bytes and seven of text.
COMMENT_HEADER = b"\xff\xfe\x00\x09"

# Parts of the names of weights, in transformers and in timm. They are replaced in this order.
TIMM_NAMES = {
    "embeddings.patch_embedding": "patch_embed.proj",
    "encoder.layers": "blocks",
    "post_layernorm": "norm",
    "layer_norm": "norm",
    "self_attn.out_proj": "attn.proj",
    "head.probe": "attn_pool.latent",
    "head.attention.out_proj": "attn_pool.proj",
    "head.layernorm": "attn_pool.norm",
    "head.mlp": "attn_pool.mlp",
}


def random_model(folder: Path, *, tiny: bool = False, vision: dict | None = None) -> Path:
    """Saves a SigLIP with random weights in `folder`, unless one is there, and returns the folder.

    Its image tower is a ViT-B/16, a tiny one, or one with the sizes in `vision`. Its text tower has one layer.
    """
    import torch
    import transformers
    from tokenizers import Tokenizer, models

    if (folder / "tokenizer.json").exists():
        return folder

    text_config = {"num_hidden_layers": 1, "vocab_size": 8, "bos_token_id": None, "eos_token_id": None}
    vision_config = vision or {}
    if tiny:
        text_config.update(TINY_TOWER)
        vision_config = TINY_TOWER | {"patch_size": 32}

    torch.manual_seed(0)
    config = transformers.SiglipConfig(text_config=text_config, vision_config=vision_config)
    transformers.SiglipModel(config).save_pretrained(folder)
    transformers.SiglipImageProcessor(resample=2).save_pretrained(folder)  # 2 is bilinear
    tokenizer = Tokenizer(models.WordLevel({"<pad>": 0}, "<pad>"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder)
    return folder


def photo_like(seed: int, size: tuple[int, int]) -> bytes:
    """Returns a JPEG of noise at every scale. It costs a decoder about the 3 to 4 bits a pixel that a photo does."""
    random = np.random.default_rng(seed)
    width, height = size
    total = np.zeros((height, width, 3), np.float32)
    for grain, strength in NOISE_LAYERS:
        noise = random.integers(0, 256, (height // grain + 1, width // grain + 1, 3), np.uint8)
        layer = np.asarray(Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC))
        total += (layer - 128.0) * (strength / NOISE_DEVIATION)

    pixels = (total + 128).clip(0, 255).astype(np.uint8)
    jpeg = io.BytesIO()
    Image.fromarray(pixels).save(jpeg, "JPEG", quality=92)
    return jpeg.getvalue()


def evenly_spaced(paths: list[Path], count: int) -> list[Path]:
    """Returns up to `count` of the paths, at equal steps through the list."""
    step = max(1, len(paths) // count)
    return paths[::step][:count]


def jpegs_in(folder: Path, count: int) -> list[Path]:
    """Returns up to `count` JPEGs, from all over a folder and its subfolders."""
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    return evenly_spaced(paths, count)


def distinct_images(folder: Path, count: int, photos: Path | None = None) -> list[Path]:
    """Writes `count` JPEGs to a folder, by repeating the JPEGs in `photos`, or else a few made-up scenes.

    Each file has its number as a comment, so that no two have the same bytes.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if photos:
        scenes = [path.read_bytes() for path in jpegs_in(photos, count)]
    else:
        scenes = [photo_like(seed, (500, 375)) for seed in range(min(count, MAX_SCENES))]

    paths = [folder / f"{number:07}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        scene = scenes[number % len(scenes)]
        comment = COMMENT_HEADER + path.stem.encode()
        path.write_bytes(scene[:2] + comment + scene[2:])  # after the two bytes that start a JPEG
    return paths


def save_as_open_clip(model: Path, file: Path) -> None:
    """Saves a SigLIP ViT-B/16's image weights under timm's names, the only form that clip-retrieval can load."""
    import torch
    from safetensors.torch import load_file

    weights = {}
    for name, tensor in load_file(model / "model.safetensors").items():
        if name.startswith("vision_model."):
            timm_name = name.removeprefix("vision_model.")
            for old, new in TIMM_NAMES.items():
                timm_name = timm_name.replace(old, new)
            weights[timm_name] = tensor
    weights["pos_embed"] = weights.pop("embeddings.position_embedding.weight")[None]

    for kind in ("weight", "bias"):
        # timm keeps the pooling head's query apart from its key and value, but packs all three in each block.
        packed = weights.pop(f"head.attention.in_proj_{kind}")
        weights[f"attn_pool.q.{kind}"] = packed[:768]
        weights[f"attn_pool.kv.{kind}"] = packed[768:]
        for block in range(12):
            projections = [weights.pop(f"blocks.{block}.self_attn.{role}_proj.{kind}") for role in ("q", "k", "v")]
            weights[f"blocks.{block}.attn.qkv.{kind}"] = torch.cat(projections)
    torch.save(weights, file)
