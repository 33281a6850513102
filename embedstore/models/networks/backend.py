"""What the transformer and the text tower ask of an engine, so that one forward pass runs on torch and on NumPy."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from embedstore.models.networks.weights import Weights

Array: TypeAlias = Any  # a torch tensor or a NumPy array, whichever the backend works on


class Norm(Protocol):
    def __call__(self, x: Array, /) -> Array: ...


class Linear(Protocol):
    def __call__(self, x: Array, onto: Array | None = None) -> Array:
        """The layer's output or, given `onto`, that array with the output added to it in place."""


class Backend(Protocol):
    @property
    def exact(self) -> "Backend":
        """The same device in float32, for the small layers at either end of a network."""

    def sparing(self, is_sensitive: bool) -> "Backend":
        """The backend for a layer that may be too sensitive for 8 bits."""

    def load(self, files: Sequence[Path]) -> Weights: ...

    def constant(self, array: Array) -> Array:
        """A copy on the device, in the type of the residual stream."""

    def concatenate(self, arrays: Sequence[Array]) -> Array: ...

    def norm(self, weight: Array, bias: Array | None, epsilon: float) -> Norm: ...

    def linear(self, weight: Array, bias: Array | None, activation: str = "none", norm: Any = None) -> Linear:
        """A norm, a matrix multiplication and an activation as one layer, so that a backend can fuse them."""

    def padded(self, up: Array, bias: Array, down: Array) -> tuple[Array, Array, Array]:
        """An MLP's weights, with as many idle hidden units added as the backend's kernels need."""

    def attend(self, qkv: Array, *, bias: Array | None, causal: bool) -> Array:
        """[batch, tokens, 3, heads, width] -> [batch, tokens, heads, width]. `bias` [batch, tokens] favours keys."""

    def tokens_at(self, x: Array, positions: Sequence[int] | int) -> Array:
        """One token of each sequence: [batch, tokens, width] -> a new array [batch, 1, width]."""

    def to_numpy(self, x: Array) -> Array: ...
