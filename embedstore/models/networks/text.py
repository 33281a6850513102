"""The text tower of CLIP, SigLIP and SigLIP 2, each with the tokenising that it was trained on."""

import functools
import string
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from embedstore.errors import EmbedstoreError, first_line
from embedstore.models.engine import Engine
from embedstore.models.family import Checkpoint, require_tokenizer
from embedstore.models.networks.transformer import Transformer
from embedstore.models.networks.weights import Weights

NO_PUNCTUATION = str.maketrans("_", " ", string.punctuation.replace("_", ""))


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """transformers prints progress bars, and warnings about a config that the user can do nothing about."""
    from transformers.utils import logging

    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def load_tokenizer(folder: Path, **options: Any) -> Any:
    from transformers import AutoTokenizer

    require_tokenizer(folder)
    try:
        with quiet_transformers():
            return AutoTokenizer.from_pretrained(folder, padding_side="right", **options)
    except Exception as error:  # the tokenizers library raises a bare Exception
        raise EmbedstoreError(f"Cannot load the tokenizer in {folder}: {first_line(error)}") from error


@functools.lru_cache(1)
def _shared_tokenizer(folder: Path, space_id: str) -> tuple[Any, threading.Lock]:
    """Loading one takes seconds, and the guard builds a tower several times."""
    return load_tokenizer(folder), threading.Lock()


def canonical(prompt: str) -> str:
    """SigLIP saw only lower case without punctuation, and takes "Pink Primrose." for something else."""
    return " ".join(prompt.translate(NO_PUNCTUATION).lower().split())


class Text:
    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        root, settings = Weights.open(checkpoint.weights), checkpoint.settings["text"]
        weights = root / "text_model"
        self._clip = checkpoint.architecture == "clip"
        self._engine = engine
        self._tokenizer, self._tokenizing = _shared_tokenizer(checkpoint.folder, checkpoint.space.id)
        self._vocabulary = weights["embeddings.token_embedding.weight"]  # up to 1 GB, of which a few rows are read
        self._positions = engine.constant(weights["embeddings.position_embedding.weight"])
        self._transformer = Transformer(weights / "encoder", settings, engine)
        self._norm = engine.norm(*weights.pair("final_layer_norm"), settings["epsilon"])
        head = root.pair("text_projection") if self._clip else weights.pair("head")
        self._project = engine.exact.linear(*head)
        self.length = len(self._positions)
        self.temperature = float(root["logit_scale"].float().neg().exp())
        self.offset = float(root["logit_bias"]) if "logit_bias" in root else None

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
        with self._tokenizing:
            return self._tokenizer(texts, truncation=True, return_attention_mask=True, **options)
