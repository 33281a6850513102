"""Runs the stack of pre-norm blocks that both towers of CLIP and SigLIP are made of, for inference only."""

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from embedstore.models.family import Network
from embedstore.models.networks.backend import Array, Backend
from embedstore.models.networks.weights import Weights

if TYPE_CHECKING:
    from embedstore.models.networks.merging import TokenMerger


def feed_forward(
    weights: Weights, norm_name: str, network: Network, backend: Backend, *, is_sensitive: bool = False
) -> Callable[[Array], Array]:
    """Builds a norm and an MLP, whose output is added to the input in place."""
    up_weight, up_bias = weights.pair("mlp.fc1")
    down_weight, down_bias = weights.pair("mlp.fc2")
    up_weight, up_bias, down_weight = backend.pad_mlp(up_weight, up_bias, down_weight)
    norm = backend.norm(*weights.pair(norm_name), network.epsilon)
    up = backend.linear(up_weight, up_bias, network.activation, norm)
    down = backend.for_layer(is_sensitive).linear(down_weight, down_bias)
    return lambda x: down(up(x), onto=x)


class Block:
    """Holds one block's layers. `Transformer` calls them in turn, so that it can merge tokens in between."""

    def __init__(self, weights: Weights, network: Network, backend: Backend, *, is_first: bool) -> None:
        attention = weights / "self_attn"
        self._backend = backend
        self._heads = network.heads
        norm = backend.norm(*weights.pair("layer_norm1"), network.epsilon)
        self._qkv = backend.linear(*_fused_qkv(attention, backend), norm=norm)
        # What the first block adds to the stream is a small share of the arithmetic, and a large one of the error.
        self.project = backend.for_layer(is_first).linear(*attention.pair("out_proj"))
        self.feed_forward = feed_forward(weights, "layer_norm2", network, backend, is_sensitive=is_first)

    def attend(self, x: Array, bias: Array | None, causal: bool) -> tuple[Array, Array]:
        """Returns attention's output [batch, tokens, width], and the keys [batch, tokens, heads, width / heads]."""
        batch, tokens, width = x.shape
        qkv = self._qkv(x).reshape(batch, tokens, 3, self._heads, -1)
        attended = self._backend.attend(qkv, bias=bias, causal=causal)
        return attended.reshape(batch, tokens, width), qkv[:, :, 1]


class Transformer:
    """Runs as many blocks as the weights hold."""

    def __init__(self, weights: Weights, network: Network, backend: Backend) -> None:
        self._backend = backend
        self._blocks: list[Block] = []
        for index in itertools.count():
            layer = weights / f"layers.{index}"
            if "layer_norm1.weight" not in layer:
                break
            self._blocks.append(Block(layer, network, backend, is_first=index == 0))

    @property
    def depth(self) -> int:
        return len(self._blocks)

    @property
    def middle(self) -> int:
        """The number of blocks in the first half."""
        return self.depth // 2

    def __call__(
        self,
        x: Array,
        *,
        causal: bool = False,
        output_token: Sequence[int] | int | None = None,
        merger: "TokenMerger | None" = None,
        start: int = 0,
        stop: int | None = None,
    ) -> Array:
        """Runs the blocks from `start` up to `stop` on `x` [batch, tokens, width], which is overwritten.

        `output_token` is the position of the one token of each sequence that the caller will read. The last block
        then finishes no other, and the result is [batch, width].
        """
        for index, block in enumerate(self._blocks[start:stop], start):
            bias = merger.attention_bias() if merger else None
            attended, keys = block.attend(x, bias, causal)
            if output_token is not None and block is self._blocks[-1]:
                attended = self._backend.tokens_at(attended, output_token)
                x = self._backend.tokens_at(x, output_token)
                x = block.project(attended, onto=x)
                return block.feed_forward(x)[:, 0]
            x = block.project(attended, onto=x)
            if merger:
                x = merger.merge(x, keys, index)
            x = block.feed_forward(x)
        return x


def _fused_qkv(attention: Weights, backend: Backend) -> tuple[Array, Array]:
    """Returns the weight and the bias of one layer that gives the queries, the keys and the values."""
    if "qkv.weight" in attention:
        return attention.pair("qkv")
    layers = [attention.pair(name) for name in ("q_proj", "k_proj", "v_proj")]
    weights, biases = zip(*layers, strict=True)
    return backend.concatenate(weights), backend.concatenate(biases)
