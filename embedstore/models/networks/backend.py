"""Defines what the layers ask of an engine, so that one forward pass runs on both torch and NumPy."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from embedstore.models.networks.weights import Weights

Array: TypeAlias = Any  # a torch tensor or a NumPy array, whichever the backend works on


class Norm(Protocol):
    """Applies a layer norm."""

    def __call__(self, x: Array, /) -> Array: ...


class Linear(Protocol):
    """Applies a linear layer, with whatever was fused into it."""

    def __call__(self, x: Array, onto: Array | None = None) -> Array:
        """Returns the layer's output or, given `onto`, that array with the output added to it in place."""


class Backend(Protocol):
    """Builds layers from weights, and does the few other operations that a forward pass needs."""

    @property
    def exact(self) -> "Backend":
        """Returns the same device in float32, for the small layers at either end of a network."""

    def for_layer(self, is_sensitive: bool) -> "Backend":
        """Returns the backend for one layer, which may be too sensitive for 8 bits."""

    def load(self, files: Sequence[Path]) -> Weights:
        """Opens a checkpoint's tensors as this backend's kind of array."""

    def constant(self, array: Array) -> Array:
        """Returns a copy on the device, in the type of the residual stream."""

    def concatenate(self, arrays: Sequence[Array]) -> Array:
        """Joins arrays along their first axis."""

    def norm(self, weight: Array, bias: Array | None, epsilon: float) -> Norm:
        """Builds a layer norm."""

    def linear(self, weight: Array, bias: Array | None, activation: str = "none", norm: Any = None) -> Linear:
        """Builds a norm, a matrix multiplication and an activation as one layer, so that they can be fused."""

    def pad_mlp(self, up: Array, bias: Array, down: Array) -> tuple[Array, Array, Array]:
        """Returns an MLP's weights, with as many idle hidden units added as the backend's kernels need."""

    def attend(self, qkv: Array, *, bias: Array | None, causal: bool) -> Array:
        """Computes attention, from [batch, tokens, 3, heads, width] to [batch, tokens, heads, width].

        `bias` [batch, tokens] is added to each key's logits.
        """

    def tokens_at(self, x: Array, positions: Sequence[int] | int) -> Array:
        """Copies one token of each sequence: [batch, tokens, width] -> [batch, 1, width]."""

    def to_numpy(self, x: Array) -> Array:
        """Returns a float32 NumPy array."""
