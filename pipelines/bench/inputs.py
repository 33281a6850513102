"""What a benchmark needs when it has no network and no data: the real architecture, and JPEGs of a photo's weight."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def random_model(folder: Path, *, tiny: bool = False, vision: dict | None = None) -> Path:
    """SigLIP's ViT-B/16 image tower, a tiny one, or one of the sizes in `vision`. The text tower has one layer."""
    import torch
    import transformers as tf
    from tokenizers import Tokenizer, models

    if not (folder / "tokenizer.json").exists():
        torch.manual_seed(0)
        text = {"num_hidden_layers": 1, "vocab_size": 8, "bos_token_id": None, "eos_token_id": None}
        vision = TINY | {"patch_size": 32} if tiny else vision or {}
        tf.SiglipModel(
            tf.SiglipConfig(text_config=text | (TINY if tiny else {}), vision_config=vision)
        ).save_pretrained(folder)
        tf.SiglipImageProcessor(resample=2).save_pretrained(folder)
        tokenizer = Tokenizer(models.WordLevel({"<pad>": 0}, "<pad>"))
        tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder)
    return folder


def photo_like(seed: int, size: tuple[int, int]) -> bytes:
    """Noise at every scale, so that it costs a decoder about the 3 to 4 bits a pixel that a photo does."""
    random, total = np.random.default_rng(seed), np.zeros((size[1], size[0], 3), np.float32)
    for scale, strength in ((128, 50), (32, 25), (8, 16), (2, 10), (1, 6)):
        noise = random.integers(0, 256, (size[1] // scale + 1, size[0] // scale + 1, 3), np.uint8)
        total += (np.asarray(Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)) - 128.0) * (strength / 74)
    Image.fromarray((total + 128).clip(0, 255).astype(np.uint8)).save(jpeg := io.BytesIO(), "JPEG", quality=92)
    return jpeg.getvalue()


def jpegs_in(folder: Path, count: int) -> list[Path]:
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    return paths[:: max(1, len(paths) // count)][:count]


def distinct_images(folder: Path, count: int, photos: Path | None = None) -> list[Path]:
    """Those photos, or a few made-up scenes, over and over. Each has its number as a comment, so none is a copy."""
    folder.mkdir(parents=True, exist_ok=True)
    made_up = (photo_like(seed, (500, 375)) for seed in range(min(count, 64)))
    scenes = [path.read_bytes() for path in jpegs_in(photos, count)] if photos else list(made_up)
    paths = [folder / f"{n:07}.jpg" for n in range(count)]
    for n, path in enumerate(paths):
        scene = scenes[n % len(scenes)]
        path.write_bytes(scene[:2] + b"\xff\xfe\x00\x09" + path.stem.encode() + scene[2:])
    return paths


def as_open_clip(model: Path, file: Path) -> None:
    """A SigLIP ViT-B/16's image weights under timm's names, which is the only form that clip-retrieval can load."""
    import torch
    from safetensors.torch import load_file

    theirs = {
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
    weights = {}
    for name, tensor in load_file(model / "model.safetensors").items():
        if name.startswith("vision_model."):
            for old, new in theirs.items():
                name = name.replace(old, new)
            weights[name.removeprefix("vision_model.")] = tensor
    weights["pos_embed"] = weights.pop("embeddings.position_embedding.weight")[None]
    for kind in ("weight", "bias"):
        packed = weights.pop(f"head.attention.in_proj_{kind}")
        weights[f"attn_pool.q.{kind}"], weights[f"attn_pool.kv.{kind}"] = packed[:768], packed[768:]
        for block in (f"blocks.{n}" for n in range(12)):
            parts = [weights.pop(f"{block}.self_attn.{each}_proj.{kind}") for each in "qkv"]
            weights[f"{block}.attn.qkv.{kind}"] = torch.cat(parts)
    torch.save(weights, file)
