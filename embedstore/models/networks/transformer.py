"""The stack of pre-norm blocks that both towers of CLIP and SigLIP are made of, for inference only."""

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
    """A norm and an MLP, whose output is added to the input in place."""
    up_weight, up_bias = weights.pair("mlp.fc1")
    down_weight, down_bias = weights.pair("mlp.fc2")
    up_weight, up_bias, down_weight = backend.padded(up_weight, up_bias, down_weight)
    norm = backend.norm(*weights.pair(norm_name), network.epsilon)
    up = backend.linear(up_weight, up_bias, network.activation, norm)
    down = backend.sparing(is_sensitive).linear(down_weight, down_bias)
    return lambda x: down(up(x), onto=x)


class Block:
    def __init__(self, weights: Weights, network: Network, backend: Backend, *, is_first: bool) -> None:
        attention = weights / "self_attn"
        self._backend = backend
        self._heads = network.heads
        norm = backend.norm(*weights.pair("layer_norm1"), network.epsilon)
        self._qkv = backend.linear(*_fused_qkv(attention, backend), norm=norm)
        # What the first block adds to the stream is a small share of the arithmetic, and a large one of the error.
        self.project = backend.sparing(is_first).linear(*attention.pair("out_proj"))
        self.feed_forward = feed_forward(weights, "layer_norm2", network, backend, is_sensitive=is_first)

    def attend(self, x: Array, bias: Array | None, causal: bool) -> tuple[Array, Array]:
        """What each token gathered [batch, tokens, width], and the keys [batch, tokens, heads, width / heads]."""
        batch, tokens, width = x.shape
        qkv = self._qkv(x).reshape(batch, tokens, 3, self._heads, -1)
        gathered = self._backend.attend(qkv, bias=bias, causal=causal)
        return gathered.reshape(batch, tokens, width), qkv[:, :, 1]


class Transformer:
    def __init__(self, weights: Weights, network: Network, backend: Backend) -> None:
        self._backend = backend
        self._blocks: list[Block] = []
        while "layer_norm1.weight" in (layer := weights / f"layers.{len(self._blocks)}"):
            self._blocks.append(Block(layer, network, backend, is_first=not self._blocks))

    @property
    def depth(self) -> int:
        return len(self._blocks)

    def __call__(
        self,
        x: Array,
        *,
        causal: bool = False,
        only: Sequence[int] | int | None = None,
        merger: "TokenMerger | None" = None,
    ) -> Array:
        """Runs the blocks on `x` [batch, tokens, width], which is overwritten.

        `only` is the one token of each sequence that the caller will read. The last block then finishes no other, and
        the result is [batch, width].
        """
        for depth, block in enumerate(self._blocks):
            gathered, keys = block.attend(x, merger.attention_bias() if merger else None, causal)
            if only is not None and block is self._blocks[-1]:
                x = block.project(self._backend.tokens_at(gathered, only), onto=self._backend.tokens_at(x, only))
                return block.feed_forward(x)[:, 0]
            x = block.project(gathered, onto=x)
            if merger:
                x = merger.merge(x, keys, depth)
            x = block.feed_forward(x)
        return x


def _fused_qkv(attention: Weights, backend: Backend) -> tuple[Array, Array]:
    """The weight and the bias of one layer that gives the queries, the keys and the values."""
    if "qkv.weight" in attention:
        return attention.pair("qkv")
    weights, biases = zip(*(attention.pair(f"{name}_proj") for name in "qkv"), strict=True)
    return backend.concatenate(weights), backend.concatenate(biases)
