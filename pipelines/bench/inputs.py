"""What a benchmark needs when it has no network and no data: the real architecture, and JPEGs of a photo's weight."""

import io
from pathlib import Path

import numpy as np
from PIL import Image


def random_model(folder: Path) -> Path:
    """SigLIP's ViT-B/16 image tower. The text tower, which encoding never runs, is cut to one small layer."""
    import torch
    import transformers as tf
    from tokenizers import Tokenizer, models

    if not (folder / "tokenizer.json").exists():
        torch.manual_seed(0)
        text = {"num_hidden_layers": 1, "vocab_size": 8, "bos_token_id": None, "eos_token_id": None}
        tf.SiglipModel(tf.SiglipConfig(text_config=text)).save_pretrained(folder)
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


def made_up_images(folder: Path, count: int) -> list[Path]:
    """A few scenes over and over. Each file ends in its own number, so that none is taken for a copy."""
    folder.mkdir(parents=True, exist_ok=True)
    scenes = [photo_like(seed, (500, 375)) for seed in range(min(count, 64))]
    paths = [folder / f"{n:07}.jpg" for n in range(count)]
    for n, path in enumerate(paths):
        path.write_bytes(scenes[n % len(scenes)] + path.stem.encode())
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
