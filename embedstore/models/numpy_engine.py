"""Runs layers in NumPy, which encodes a few prompts in less time than torch takes to import."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from embedstore.errors import check_choice
from embedstore.models.networks.backend import Array, Linear, Norm
from embedstore.models.networks.weights import Weights


def _gelu(x: Array) -> Array:
    from scipy.special import erf

    return x * (erf(x / math.sqrt(2)) + 1) / 2


def _gelu_tanh(x: Array) -> Array:
    """Computes x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3)))."""
    gate = x * x  # in place from here on, which halves the time
    gate *= 0.044715 * math.sqrt(2 / math.pi)
    gate += math.sqrt(2 / math.pi)
    gate *= x
    np.tanh(gate, out=gate)
    gate += 1
    gate *= x
    gate /= 2
    return gate


def _quick_gelu(x: Array) -> Array:
    return x * (np.tanh(0.851 * x) + 1) / 2  # x * sigmoid(1.702 x), in a form that cannot overflow


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "none": lambda x: x,
    "gelu": _gelu,
    "gelu_new": _gelu_tanh,
    "gelu_pytorch_tanh": _gelu_tanh,
    "quick_gelu": _quick_gelu,
}


class NumpyEngine:
    """Runs layers in float32. It is a `Backend`, and that protocol says what each operation does."""

    @property
    def exact(self) -> "NumpyEngine":
        return self

    def for_layer(self, is_sensitive: bool) -> "NumpyEngine":
        return self

    def load(self, files: Sequence[Path]) -> Weights:
        return Weights.for_numpy(files)

    def constant(self, array: Array) -> Array:
        return array.astype(np.float32)

    def concatenate(self, arrays: Sequence[Array]) -> Array:
        return np.concatenate(arrays)

    def norm(self, weight: Array, bias: Array | None, epsilon: float) -> Norm:
        def layer(x: Array) -> Array:
            centred = x - x.mean(-1, keepdims=True)
            variance = np.square(centred).mean(-1, keepdims=True)
            scaled = centred / np.sqrt(variance + epsilon) * weight
            return scaled if bias is None else scaled + bias

        return layer

    def linear(self, weight: Array, bias: Array | None, activation: str = "none", norm: Norm | None = None) -> Linear:
        check_choice("The model's activation", activation, ACTIVATIONS)
        weight = np.require(weight, np.float32, ["ALIGNED"])  # as BLAS needs it

        def layer(x: Array, onto: Array | None = None) -> Array:
            rows = x.reshape(-1, x.shape[-1])
            if norm:
                rows = norm(rows)
            y = rows @ weight.T
            if bias is not None:
                y += bias
            y = ACTIVATIONS[activation](y).reshape(*x.shape[:-1], -1)
            return y if onto is None else np.add(onto, y, out=onto)

        return layer

    def pad_mlp(self, up: Array, bias: Array, down: Array) -> tuple[Array, Array, Array]:
        return up, bias, down

    def attend(self, qkv: Array, *, bias: Array | None, causal: bool) -> Array:
        queries, keys, values = qkv.transpose(2, 0, 3, 1, 4)  # each [batch, heads, tokens, width]
        scores = queries @ keys.mT / math.sqrt(queries.shape[-1])
        if bias is not None:
            scores += bias[:, None, None]
        if causal:
            scores += np.triu(np.full(scores.shape[-2:], -np.inf, np.float32), 1)
        # The floor avoids subnormal numbers, which a CPU multiplies a hundred times slower.
        probabilities = np.exp((scores - scores.max(-1, keepdims=True)).clip(min=-60))
        probabilities /= probabilities.sum(-1, keepdims=True)
        return (probabilities @ values).transpose(0, 2, 1, 3)

    def tokens_at(self, x: Array, positions: Sequence[int] | int) -> Array:
        return x[np.arange(len(x)), positions, None]

    def to_numpy(self, x: Array) -> Array:
        return x
