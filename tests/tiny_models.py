"""Real architectures, a few kilobytes each, saved by their own libraries."""

import json
import string

import torch
import transformers as tf
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors

TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
LETTERS = ["<pad>", "<unk>", "<eos>", *string.printable]


def letter_tokenizer():
    """One token a character, and sensitive to case, so that a test sees whether text was cleaned."""
    tokenizer = Tokenizer(models.WordLevel({letter: n for n, letter in enumerate(LETTERS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    tokenizer.post_processor = processors.TemplateProcessing(single="$A <eos>", special_tokens=[("<eos>", 2)])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>", eos_token="<eos>"
    )


def shake(model):
    """Fresh biases are zero and fresh norms are one, which would hide a forward pass that forgot them."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.08 * torch.randn_like(parameter)
    return model.eval()


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def siglip(folder, seed=0, width=32, hidden=64):
    torch.manual_seed(seed)
    tower = TOWER | {"hidden_size": width, "intermediate_size": hidden}
    text = tower | {"vocab_size": len(LETTERS), "bos_token_id": None, "eos_token_id": 2}
    config = tf.SiglipConfig(text_config=text, vision_config=tower | {"image_size": 32, "patch_size": 4})
    model = shake(tf.SiglipModel(config))
    model.logit_scale.data.fill_(4.0)
    return save(folder, model, tf.SiglipImageProcessor(size={"height": 32, "width": 32}), letter_tokenizer())


def naflex(folder):
    torch.manual_seed(0)
    text = TOWER | {"vocab_size": len(LETTERS), "bos_token_id": None, "eos_token_id": 2}
    config = tf.Siglip2Config(text_config=text, vision_config=TOWER | {"num_patches": 36, "patch_size": 4})
    processor = tf.Siglip2ImageProcessor(patch_size=4, max_num_patches=64)
    return save(folder, shake(tf.Siglip2Model(config)), processor, letter_tokenizer())


def clip(folder):
    torch.manual_seed(0)
    vocabulary = [
        *(letter + end for end in ("", "</w>") for letter in string.printable),
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    tokenizer = tf.CLIPTokenizer(vocab={token: n for n, token in enumerate(vocabulary)}, merges=[])
    text = TOWER | {"vocab_size": len(vocabulary), "bos_token_id": 200, "eos_token_id": 201}
    config = tf.CLIPConfig(
        text_config=text, vision_config=TOWER | {"image_size": 32, "patch_size": 4}, projection_dim=24
    )
    processor = tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    return save(folder, shake(tf.CLIPModel(config)), processor, tokenizer)


def open_clip(folder):
    import open_clip
    from safetensors.torch import save_file

    torch.manual_seed(0)
    config = {
        "embed_dim": 24,
        "vision_cfg": {"image_size": 32, "patch_size": 8, "layers": 2, "width": 32, "head_width": 8},
        "text_cfg": {"context_length": 16, "vocab_size": 49408, "layers": 2, "width": 32, "heads": 4},
    }
    preprocess = {"mean": [0.4, 0.5, 0.6], "std": [0.3, 0.2, 0.25]}
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocess}))
    save_file(shake(open_clip.CLIP(**config)).state_dict(), folder / "open_clip_model.safetensors")
    return folder


def timm_backbone(folder):
    import timm
    from safetensors.torch import save_file

    torch.manual_seed(0)
    folder.mkdir()
    save_file(timm.create_model("test_resnet").state_dict(), folder / "model.safetensors")
    inputs = {"input_size": [3, 32, 32], "crop_pct": 0.9, "num_classes": 1000, "classifier": "fc"}
    (folder / "config.json").write_text(json.dumps({"architecture": "test_resnet", "pretrained_cfg": inputs}))
    return folder


def text_backbone(folder):
    torch.manual_seed(0)
    config = tf.DistilBertConfig(vocab_size=len(LETTERS), dim=32, hidden_dim=64, n_layers=1, n_heads=2)
    return save(folder, tf.DistilBertModel(config), letter_tokenizer())
