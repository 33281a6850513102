"""Runs the text tower of CLIP, SigLIP and SigLIP 2."""

import math
from collections.abc import Sequence

import numpy as np

from embedstore.models.family import Checkpoint, Network, Tokenizer
from embedstore.models.networks.backend import Backend
from embedstore.models.networks.transformer import Transformer
from embedstore.vectors import Vectors


class TextTransformer:
    """Embeds prompts on any backend. It is a `TextTower`."""

    def __init__(self, checkpoint: Checkpoint, network: Network, tokenizer: Tokenizer, backend: Backend) -> None:
        root = backend.load(checkpoint.weights).renamed(network.renames)
        weights = root / "text_model"
        self._is_causal = network.kind == "clip"
        self._backend = backend
        self._tokenizer = tokenizer
        self._vocabulary = weights["embeddings.token_embedding.weight"]  # up to 1 GB, of which a few rows are read
        self._positions = backend.constant(weights["embeddings.position_embedding.weight"])
        self._transformer = Transformer(weights / "encoder", network, backend)
        self._norm = backend.norm(*weights.pair("final_layer_norm"), network.epsilon)
        head = weights.pair("head") if "head.weight" in weights else root.pair("text_projection")
        self._project = backend.exact.linear(*head)
        self.length = len(self._positions)
        self.temperature = math.exp(-root["logit_scale"].item())
        self.offset: float | None = root["logit_bias"].item() if "logit_bias" in root else None

    def tokens(self, prompts: Sequence[str]) -> list[list[int]]:
        return self._tokenizer.encode(prompts, self.length)

    def too_long(self, prompts: Sequence[str]) -> list[bool]:
        return [len(ids) > self.length for ids in self._tokenizer.encode(prompts, self.length + 1)]

    def __call__(self, prompts: Sequence[str]) -> Vectors:
        sequences = self._tokenizer.encode(prompts, self.length)
        # CLIP's attention is causal and ends at the last real token, so padding changes nothing. SigLIP attends to
        # its padding and is read at the last position: it needs all of it.
        last_positions = [len(ids) - 1 if self._is_causal else self.length - 1 for ids in sequences]
        length = max(last_positions) + 1
        padded = np.array([ids + [self._tokenizer.pad_id] * (length - len(ids)) for ids in sequences])

        x = self._backend.constant(self._vocabulary[padded])
        x += self._positions[:length]
        x = self._transformer(x, causal=self._is_causal, output_token=last_positions)
        vectors: Vectors = self._backend.to_numpy(self._project(self._norm(x)))
        return vectors
