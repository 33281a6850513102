"""The stack of pre-norm blocks that both towers of CLIP and SigLIP are made of, for inference only."""

from itertools import count, takewhile
from typing import Any

import torch
from torch import Tensor

from embedstore.models.engine import Engine, Layer
from embedstore.models.networks.merging import merge_tokens, schedule
from embedstore.models.networks.weights import Weights


def feed_forward(weights: Weights, norm_name: str, settings: dict[str, Any], engine: Engine, last: Engine) -> Layer:
    norm = engine.norm(*weights.pair(norm_name), settings["epsilon"])
    up = engine.linear(*weights.pair("mlp.fc1"), settings["activation"], norm)
    down = last.linear(*weights.pair("mlp.fc2"))
    return lambda x: down(up(x), onto=x)


class Block:
    def __init__(self, weights: Weights, settings: dict[str, Any], engine: Engine, *, is_first: bool) -> None:
        # What the first block adds to the stream is a small share of the arithmetic, and a large one of the error.
        adding = engine.sparing(is_first)
        attention = weights / "self_attn"
        self._engine = engine
        self._heads = settings["heads"]
        self._qkv = engine.linear(
            torch.cat([attention[f"{name}_proj.weight"] for name in "qkv"]),
            torch.cat([attention[f"{name}_proj.bias"] for name in "qkv"]),
            norm=engine.norm(*weights.pair("layer_norm1"), settings["epsilon"]),
        )
        self.project = adding.linear(*attention.pair("out_proj"))
        self.feed_forward = feed_forward(weights, "layer_norm2", settings, engine, adding)

    def attend(self, x: Tensor, sizes: Tensor | None, causal: bool) -> tuple[Tensor, Tensor]:
        """What each token gathered [batch, tokens, width], and the keys [batch, tokens, heads, width / heads]."""
        qkv = self._qkv(x).unflatten(-1, (3, self._heads, -1))
        # A token that stands for n patches draws the attention that those n would have drawn.
        bias = None if sizes is None else sizes.log()
        return self._engine.attend(qkv, bias=bias, causal=causal).flatten(2), qkv[:, :, 1]


class Transformer:
    def __init__(self, weights: Weights, settings: dict[str, Any], engine: Engine) -> None:
        layers = list(takewhile(lambda n: f"layers.{n}.layer_norm1.weight" in weights, count()))
        self._blocks = [Block(weights / f"layers.{n}", settings, engine, is_first=not n) for n in layers]

    def __call__(
        self, x: Tensor, *, causal: bool = False, only: Tensor | None = None, merge: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """[batch, tokens, width], overwritten -> the output tokens, and how many patches each stands for if merged.

        `only` [batch] is the one token of each sequence that the caller will read: the last block finishes no other,
        and the result is [batch, width]. With `merge`, the later blocks merge tokens that are alike.
        """
        sizes, merges = None, schedule(x.shape[1], len(self._blocks))
        for depth, block in enumerate(self._blocks):
            gathered, keys = block.attend(x, sizes, causal)
            if only is not None and block is self._blocks[-1]:
                rows = torch.arange(len(x), device=x.device)
                x = block.project(gathered[rows, only, None], onto=x[rows, only, None])
                return block.feed_forward(x)[:, 0], None
            x = block.project(gathered, onto=x)
            if merge and merges[depth]:
                x, sizes = merge_tokens(x, sizes, keys.mean(2), merges[depth])
            x = block.feed_forward(x)
        return x, sizes
