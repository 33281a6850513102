"""The text tower of CLIP, SigLIP and SigLIP 2, each with the tokenising that it was trained on."""

import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from embedstore.errors import EmbedstoreError, first_line
from embedstore.models.checkpoint import Checkpoint
from embedstore.models.engine import Engine
from embedstore.models.transformer import Transformer
from embedstore.models.weights import Weights

NO_PUNCTUATION = str.maketrans("_", " ", string.punctuation.replace("_", ""))


def load_tokenizer(folder: Path, **options: Any) -> Any:
    from transformers import AutoTokenizer

    # Without its files transformers builds an empty tokenizer, which would make every prompt the same.
    if not any(file for pattern in ("tokenizer.json", "*.model", "vocab.*") for file in folder.glob(pattern)):
        raise EmbedstoreError(f"{folder} has no tokenizer files. Save the model's tokenizer beside it.")
    try:
        return AutoTokenizer.from_pretrained(folder, padding_side="right", **options)
    except (OSError, ValueError) as error:
        raise EmbedstoreError(f"Cannot load the tokenizer in {folder}: {first_line(error)}") from error


def canonical(prompt: str) -> str:
    """SigLIP saw only lower case without punctuation, and takes "Pink Primrose." for something else."""
    return " ".join(prompt.translate(NO_PUNCTUATION).lower().split())


class Text:
    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        root, settings = Weights.open(checkpoint.weights), checkpoint.settings["text"]
        weights = root / "text_model"
        self._clip = checkpoint.family == "clip"
        self._engine = engine
        self._tokenizer = load_tokenizer(checkpoint.folder)
        self._vocabulary = weights["embeddings.token_embedding.weight"]  # up to 1 GB, of which a few rows are read
        self._positions = engine.constant(weights["embeddings.position_embedding.weight"])
        self._transformer = Transformer(weights / "encoder", settings, engine)
        self._norm = engine.norm(*weights.pair("final_layer_norm"), settings["epsilon"])
        head = root.pair("text_projection") if self._clip else weights.pair("head")
        self._project = Engine(engine.device, torch.float32).linear(*head)
        self.length = len(self._positions)
        self.temperature = float(root["logit_scale"].float().neg().exp())

    def too_long(self, prompts: Sequence[str]) -> list[bool]:
        return [len(ids) > self.length for ids in self._tokenize(prompts, max_length=self.length + 1)["input_ids"]]

    def __call__(self, prompts: Sequence[str]) -> Tensor:
        # CLIP's attention is causal and ends at the last real token, so padding changes nothing. SigLIP attends to
        # its padding and is read at the last position: it needs all of it.
        padding = "longest" if self._clip else "max_length"
        tokens = self._tokenize(prompts, max_length=self.length, padding=padding, return_tensors="pt")
        ids = tokens["input_ids"]
        last = tokens["attention_mask"].sum(1) - 1 if self._clip else torch.full((len(ids),), self.length - 1)
        x = self._engine.constant(self._vocabulary[ids]).add_(self._positions[: ids.shape[1]])
        x, _ = self._transformer(x, causal=self._clip, only=last.to(x.device))
        return self._project(self._norm(x))

    def _tokenize(self, prompts: Sequence[str], **options: Any) -> Any:
        texts = list(prompts) if self._clip else [canonical(prompt) for prompt in prompts]
        return self._tokenizer(texts, truncation=True, return_attention_mask=True, **options)
