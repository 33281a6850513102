"""Checkpoints in open_clip's layout, on our own forward pass, against open_clip."""

import json
import shutil

import numpy as np
import open_clip
import pyarrow.parquet as pq
import pytest
import timm
import tiny_models
import torch
from PIL import Image
from safetensors.torch import save_file
from support import SHARED, column, cosines, needs_shared, picture, put, vectors

from embedstore import Embedder, encode_images, info
from embedstore.models.checkpoint import open_checkpoint
from embedstore.models.engine import Engine, engine_for
from embedstore.models.families.open_clip_networks import vision_network
from embedstore.models.reference_encoder import ReferenceEncoder

VIT = {"image_size": 32, "patch_size": 8, "layers": 2, "width": 32, "head_width": 8}
TEXT = {"context_length": 16, "vocab_size": 49408, "layers": 2, "width": 32, "heads": 4}
SIGLIP_TEXT = TEXT | {
    "vocab_size": len(tiny_models.LETTERS),
    "hf_tokenizer_name": "its own",
    "tokenizer_kwargs": {"clean": "canonicalize"},
    "no_causal_mask": True,
    "proj_bias": True,
    "pool_type": "last",
    "norm_kwargs": {"eps": 1e-6},
    "act_kwargs": {"approximate": "tanh"},
}
PROMPTS = ["A Pink_Primrose &amp; a cafÃ©!", "owl", "owl " * 30]


def from_timm(name, pool, projection):
    sizes = {"img_size": 32, "patch_size": 8, "depth": 2, "embed_dim": 32, "num_heads": 4}
    names = {"timm_model_name": name, "timm_pool": pool, "timm_proj": projection}
    return {"image_size": 32, "timm_model_kwargs": sizes, **names}


SIGLIP = {
    "vision_cfg": from_timm("vit_base_patch16_siglip_224", "map", "none"),
    "text_cfg": SIGLIP_TEXT,
    "custom_text": True,
    "init_logit_bias": -10,
}
PLAIN = {
    "LAION": {},
    "OpenAI": {"quick_gelu": True},
    "CLIPA": {"vision_cfg": VIT | {"no_ln_pre": True, "pool_type": "avg", "final_ln_after_pool": True}},
    "mean of normed tokens": {"vision_cfg": VIT | {"pool_type": "avg"}},
    "SigLIP": SIGLIP,
    "BiomedCLIP's ViT": {"vision_cfg": from_timm("vit_base_patch16_224", "", "linear")},
    "timm's CLIP": {"vision_cfg": from_timm("vit_base_patch32_clip_quickgelu_224", "token", "")},
}
OTHERS = {
    "ResNet": {"vision_cfg": {"image_size": 32, "layers": [1, 1, 1, 1], "width": 8}},
    "layer scale": {"vision_cfg": VIT | {"ls_init_value": 0.5}, "text_cfg": TEXT | {"ls_init_value": 0.5}},
}


def saved(folder, changes):
    config = {"embed_dim": 32, "vision_cfg": VIT, "text_cfg": TEXT} | changes
    about = {"model_cfg": config, "preprocess_cfg": {"resize_mode": "squash"}}
    put(folder / "open_clip_config.json", json.dumps(about))
    tiny_models.letter_tokenizer().save_pretrained(folder)
    torch.manual_seed(0)
    model = open_clip.create_model(f"local-dir:{folder}", load_weights=False, pretrained_text=False)
    save_file(tiny_models.shake(model).state_dict(), folder / "open_clip_model.safetensors")
    return folder


@torch.no_grad()
def by_open_clip(name, pictures):
    model, preprocess = open_clip.create_model_from_pretrained(name)
    images = model.eval().encode_image(torch.stack([preprocess(image) for image in pictures]))
    return images, model.encode_text(open_clip.get_tokenizer(name)(PROMPTS))


@pytest.mark.parametrize("kind", [*PLAIN, *OTHERS])
def test_each_architecture_gives_open_clips_vectors(kind, tmp_path):
    folder = saved(tmp_path, (PLAIN | OTHERS)[kind])
    assert (open_checkpoint(str(folder)).vision_network is not None) == (kind in PLAIN)
    pictures = [picture(seed, (32, 32)) for seed in range(3)]
    images, texts = by_open_clip(f"local-dir:{folder}", pictures)
    ours = Embedder(folder, precision="float32")
    assert cosines(ours.images(pictures), images).min() > 0.99999
    assert cosines(ours.texts(PROMPTS), texts).min() > 0.99999
    reference = ReferenceEncoder(open_checkpoint(str(folder)), "cpu")
    assert cosines(np.stack(reference.embed(pictures)), images).min() > 0.99999


def test_timms_architectures_have_the_settings_that_we_assume():
    checked = 0
    for name in timm.list_models("vit_*"):
        pool, projection = ("map", "none") if "siglip" in name else ("token", "linear")
        config = {"timm_model_name": name, "timm_pool": pool, "timm_proj": projection}
        if network := vision_network({"vision_cfg": config}):
            with torch.device("meta"):
                model = timm.create_model(name, depth=1)
            block = model.blocks[0]
            activations = {"GELU": "gelu", "GELUTanh": "gelu_pytorch_tanh", "QuickGELU": "quick_gelu"}
            timm_settings = block.attn.num_heads, activations[type(block.mlp.act).__name__], block.norm1.eps
            assert (network.heads, network.activation, network.epsilon) == timm_settings, name
            assert model.num_prefix_tokens == (network.kind == "clip") and not model.no_embed_class, name
            assert not any(".ls1." in key or "q_norm" in key for key in model.state_dict()), name
            checked += 1
    assert checked > 40


def test_fast_and_regions_work_in_open_clips_layout(photos, encode, store, tmp_path):
    model = saved(tmp_path / "model", SIGLIP)
    encode(photos, model=model, regions=True)
    encode(photos, model=model, fast=True, out=tmp_path / "fast")
    assert info(store).regions == 3
    assert cosines(vectors(tmp_path / "fast"), vectors(store)).min() > 0.95


def test_a_tower_that_open_clip_runs_claims_no_step_of_ours(tmp_path, monkeypatch):
    checkpoint = open_checkpoint(str(saved(tmp_path, OTHERS["ResNet"])))
    monkeypatch.setattr(Engine, "choose", lambda *_: Engine(torch.device("cpu"), packed=True))
    assert str(engine_for(checkpoint, "cpu", "auto", fast=False)) == "torch-cpu/float32"


def test_a_config_that_only_wraps_open_clip_does_not_decide_the_family(tiny_model, tmp_path):
    """As in Marqo's fashion models, whose model.safetensors has open_clip's tensors under another prefix."""
    folder = saved(tmp_path, SIGLIP)
    wrapper = {"model_type": "siglip", "auto_map": {"AutoModel": "marqo.Model"}, "open_clip_model_name": "x"}
    put(folder / "config.json", json.dumps(wrapper))
    processor = {"size": {"height": 32, "width": 32}, "image_mean": open_clip.OPENAI_DATASET_MEAN}
    put(folder / "preprocessor_config.json", json.dumps(processor | {"image_std": open_clip.OPENAI_DATASET_STD}))
    shutil.copy(folder / "open_clip_model.safetensors", folder / "model.safetensors")
    assert open_checkpoint(str(folder)).architecture == "open_clip"
    assert Embedder(folder).images(picture(0)).shape == Embedder(folder).texts("owl").shape == (1, 32)


def test_a_text_backbone_whose_config_is_in_the_hubs_cache_needs_no_network(tmp_path, monkeypatch):
    """As in BiomedCLIP, which names a BERT."""
    import transformers

    backbone = tmp_path / "backbone"
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    transformers.BertConfig(vocab_size=len(tiny_models.LETTERS), **sizes).save_pretrained(backbone)
    text = {"hf_tokenizer_name": "its own", "hf_pooler_type": "cls_last_hidden_state_pooler", "context_length": 16}
    folder = saved(tmp_path / "model", {"text_cfg": text | {"hf_model_name": str(backbone)}})
    expected = by_open_clip(f"local-dir:{folder}", [picture(0)])[1]

    repository = tmp_path / "hub/models--nobody--bert"
    shutil.copytree(backbone, repository / "snapshots" / ("0" * 40))
    put(repository / "refs/main", "0" * 40)
    config = folder / "open_clip_config.json"
    put(config, config.read_text().replace(str(backbone), "nobody/bert"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    connections = []
    monkeypatch.setattr("socket.getaddrinfo", lambda *address, **_: connections.append(address) or [])
    assert cosines(Embedder(folder, precision="float32").texts(PROMPTS), expected).min() > 0.99999
    assert not connections


@needs_shared
def test_the_real_siglip_2_gives_open_clips_vectors_and_keeps_its_space(tmp_path):
    name = "timm/ViT-B-16-SigLIP2"
    reference = pq.read_table(SHARED / "reference" / "imagenette-500.parquet", columns=["path"])["path"]
    files = [SHARED / "imagenette-500" / path for path in reference.to_pylist()[::31]]
    encode_images(files, out=tmp_path / "store", model=name)
    pictures = [Image.open(uri).convert("RGB") for uri in column(tmp_path / "store", "uri")[:4]]
    images, texts = by_open_clip(f"local-dir:{open_checkpoint(name).folder}", pictures)
    assert cosines(vectors(tmp_path / "store")[:4], images).min() > 0.999
    np.testing.assert_allclose(cosines(Embedder(name).texts(PROMPTS), texts), 1, atol=1e-5)
    assert info(tmp_path / "store").space_id == "a7c50b76ac50496d020aa7194235a99f14fdffcc570cff4a7f3203ae3df4b9e2"
