"""Chooses the arithmetic on torch: a device, a precision, and the fastest kernels for that pair."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from embedstore.errors import EmbedstoreError, check_choice, first_line
from embedstore.models.fp8 import Fp8Linear
from embedstore.models.layer_norm import Norm
from embedstore.models.networks.weights import Weights
from embedstore.resources import usable_cores
from embedstore.vectors import Vectors

log = logging.getLogger(__name__)

# With fewer images, or with narrower vectors, quantising the weights and checking them does not pay.
MIN_INT8_IMAGES = 16
MIN_INT8_WIDTH = 512
FP8_BLOCK = 16  # FP8 takes layers whose inputs and outputs are multiples of this
INT8_BLOCK = 64  # the int8 kernels take layers whose inputs and outputs are multiples of this

Layer = Callable[[Tensor], Tensor]


class ModelTraits(Protocol):
    """Lists the parts of a `Checkpoint` that the choice of an engine depends on."""

    @property
    def dimension(self) -> int: ...
    @property
    def vision_network(self) -> object | None: ...
    @property
    def text_network(self) -> object | None: ...


class Linear(Protocol):
    """Applies a linear layer to tensors, with whatever was fused into it."""

    def __call__(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """Returns the layer's output or, given `onto`, that tensor with the output added to it in place."""


# transformers' name -> the function, and oneDNN's name and algorithm where it can fuse it into the product.
ACTIVATIONS: dict[str, tuple[Layer, tuple[str, str] | None]] = {
    "none": (lambda x: x, ("none", "")),
    "gelu": (F.gelu, ("gelu", "none")),
    "gelu_new": (partial(F.gelu, approximate="tanh"), ("gelu", "tanh")),
    "gelu_pytorch_tanh": (partial(F.gelu, approximate="tanh"), ("gelu", "tanh")),
    "quick_gelu": (lambda x: x * torch.sigmoid(1.702 * x), None),
}


@dataclass(frozen=True)
class Engine:
    """Runs layers on torch. It is a `Backend`, and that protocol says what each operation does."""

    device: torch.device
    dtype: torch.dtype = torch.float32  # of the matrix multiplications
    packed: bool = False  # through oneDNN's own operators, with the weights laid out for them
    eight_bits: bool = False  # in the layers that allow it: int8 on a CPU, FP8 on a GPU
    careful: bool = True  # the layers that 8 bits harm most stay in floating point
    automatic: bool = field(default=False, compare=False)  # `dtype` was chosen for speed, and not by the user

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> "Engine":
        """Returns the engine for a --device and a --precision, without 8 bits."""
        torch_device = find_device(device)
        engine = cls(torch_device, _choose_dtype(torch_device, precision))
        # With only AVX2, MKL's float32 is faster than oneDNN's.
        packed = engine._on_x86 and torch.backends.cpu.get_cpu_capability() == "AVX512" and _may_compile_kernels()
        return replace(engine, packed=packed, automatic=precision == "auto")

    def __str__(self) -> str:
        name = f"torch-{self.device.type}/{str(self.dtype).removeprefix('torch.')}"
        if self.packed:
            name += "+onednn"
        if self.eight_bits:
            name += "+int8" if self.device.type == "cpu" else "+fp8"
        return name

    @property
    def has_eight_bits(self) -> bool:
        """Says whether the device has int8 or FP8 arithmetic that is worth using."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_capability(self.device) >= (8, 9)
        # AMX multiplies bfloat16 several times as fast as the vector units multiply int8.
        prefers_amx = self.dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()
        return self._on_x86 and not prefers_amx and _may_compile_kernels()

    def for_layer(self, is_sensitive: bool) -> "Engine":
        return replace(self, eight_bits=False) if is_sensitive and self.careful else self

    @property
    def exact(self) -> "Engine":
        """Returns the same device in float32, for the small layers at either end of a network."""
        return Engine(self.device, packed=self.packed)

    @property
    def stream_dtype(self) -> torch.dtype:
        """Returns the type of the residual stream.

        bfloat16's 8 bits are too few to add up a dozen layers. float16's 11 are enough.
        """
        return torch.float32 if self.dtype == torch.bfloat16 else self.dtype

    def constant(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.stream_dtype, copy=True)

    def load(self, files: Sequence[Path]) -> Weights:
        return Weights.for_torch(files)

    def concatenate(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(tensors))

    def tokens_at(self, x: Tensor, positions: Sequence[int] | int) -> Tensor:
        if isinstance(positions, int):
            return x[:, positions, None].clone(memory_format=torch.contiguous_format)
        return x[list(range(len(x))), list(positions), None]

    def to_numpy(self, x: Tensor) -> Vectors:
        return x.float().cpu().numpy()

    def pad_mlp(self, up: Tensor, bias: Tensor, down: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Pads an MLP to fit the int8 kernels, with hidden units whose weights are zero. so400m's is 4,304 wide."""
        extra = -len(up) % INT8_BLOCK
        if not self._is_int8 or not extra:
            return up, bias, down
        return F.pad(up, (0, 0, 0, extra)), F.pad(bias, (0, extra)), F.pad(down, (0, extra))

    def autocast(self) -> torch.autocast:
        """Returns a context that applies this precision to a network that another library runs."""
        reduced = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if reduced else None, enabled=reduced)

    @contextmanager
    def fitting(self, what: str) -> Iterator[None]:
        """Turns running out of memory into an error that says `what` does not fit."""
        try:
            yield
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise EmbedstoreError(f"{what} does not fit in the free memory of {self.device}.") from None

    def norm(self, weight: Tensor, bias: Tensor | None, epsilon: float) -> Norm:
        return Norm(self.constant(weight), None if bias is None else self.constant(bias), epsilon)

    def linear(self, weight: Tensor, bias: Tensor | None, activation: str = "none", norm: Norm | None = None) -> Linear:
        """Builds one layer of the norm, the product, the activation and the residual, so that they can be fused."""
        check_choice("The model's activation", activation, ACTIVATIONS)
        if self._is_int8 and not any(side % INT8_BLOCK for side in weight.shape):
            from embedstore.models.kernels.linear import Int8Linear

            return Int8Linear(weight, bias, activation, norm)
        device_bias = None if bias is None else bias.to(self.device)
        product = self._product(weight.to(self.device), device_bias, activation)

        def layer(x: Tensor, onto: Tensor | None = None) -> Tensor:
            y = product((x if norm is None else norm(x)).to(self.dtype))
            return y if onto is None else onto.add_(y)

        return layer

    def attend(self, qkv: Tensor, *, bias: Tensor | None, causal: bool) -> Tensor:
        """Maps [batch, tokens, 3, heads, width] to [batch, tokens, heads, width], as `Backend.attend` says."""
        if self._is_int8 and not causal:
            from embedstore.models.kernels import attention

            if attention.supports(qkv):
                return attention.attend(qkv, bias)
        qkv = qkv.permute(2, 0, 3, 1, 4)  # [3, batch, heads, tokens, width]
        q, k, v = qkv
        if bias is not None and self.device.type == "cuda":
            return attend_without_mask(qkv, bias).transpose(1, 2)
        mask = None if bias is None else bias.to(q.dtype)[:, None, None]
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=causal).transpose(1, 2)

    def _product(self, weight: Tensor, bias: Tensor | None, activation: str) -> Layer:
        """Builds a matrix multiplication and its activation: in FP8, in plain torch or in oneDNN."""
        activate, fused = ACTIVATIONS[activation]
        if self.eight_bits and self.device.type == "cuda" and not any(side % FP8_BLOCK for side in weight.shape):
            product = Fp8Linear(weight, bias, self.dtype)
            return lambda x: activate(product(x))
        weight = weight.to(self.dtype)
        if bias is not None:
            bias = bias.to(self.dtype, copy=True)
        if not self.packed:
            return lambda x: activate(F.linear(x, weight, bias))

        # The operators behind torch.compile's CPU back end, without its minute of compiling. Weights are laid out
        # for the kernel once rather than at each call, and float32 leaves MKL, which is slow on AMD's AVX-512.
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 1024)
        name, algorithm = fused or ("none", "")

        def layer(x: Tensor) -> Tensor:
            y: Tensor = torch.ops.mkldnn._linear_pointwise(x, packed, bias, name, [], algorithm)
            return y if fused else activate(y)

        return layer

    @property
    def _is_int8(self) -> bool:
        return self.eight_bits and self.device.type == "cpu"

    @property
    def _on_x86(self) -> bool:
        """Says whether this is an x86 CPU with AVX, in a precision that it has units for."""
        if self.device.type != "cpu" or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
            return False
        return self.dtype == torch.float32 or (self.dtype == torch.bfloat16 and _has_bfloat16_units())


def engine_for(
    checkpoint: ModelTraits, device: str, precision: str, *, fast: bool, images: float = math.inf, tower: str = "vision"
) -> Engine:
    """Returns the fastest engine that these options allow, for one tower and a job of about so many images."""
    engine = Engine.choose(device, precision)
    network = checkpoint.vision_network if tower == "vision" else checkpoint.text_network
    if network is None:  # another library runs it, and uses neither our oneDNN layers nor our 8 bits
        return replace(engine, packed=False)
    is_cpu = engine.device.type == "cpu"
    int8_pays = images >= MIN_INT8_IMAGES and checkpoint.dimension >= MIN_INT8_WIDTH
    by_default = precision == "auto" and is_cpu and int8_pays
    eight_bits = (fast or by_default) and engine.has_eight_bits
    return replace(engine, eight_bits=eight_bits, careful=not (fast and is_cpu))


@contextmanager
def torch_threads(count: int | None = None) -> Iterator[None]:
    """Runs torch on `count` threads, or on its usual number within a container's CPU quota, which torch ignores."""
    usual = torch.get_num_threads()
    torch.set_num_threads(count or min(usual, usable_cores()))
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def attend_without_mask(qkv: Tensor, bias: Tensor) -> Tensor:
    """Attends with a bias on the keys, but without a mask, which FlashAttention does not take.

    The bias goes in an extra channel of the keys, where each query has a 1. `qkv` is [3, batch, heads, tokens, width].
    """
    width = qkv.shape[-1]
    padded = F.pad(qkv, (0, 8))  # its widths are multiples of 8
    padded[0, ..., width] = 1
    padded[1, ..., width] = bias[:, None] * width**0.5
    return F.scaled_dot_product_attention(padded[0], padded[1], padded[2], scale=width**-0.5)[..., :width]


def is_out_of_memory(error: BaseException) -> bool:
    """Says whether a device ran out of memory. MPS and some of CUDA's libraries raise a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def find_device(name: str) -> torch.device:
    """Returns the device that a --device names, after checking that it works."""
    if name == "auto":
        name = _best_device_name()
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        raise EmbedstoreError(f"Cannot use the device {name} ({first_line(error)}). Try --device cpu.") from None


def _best_device_name() -> str:
    if torch.cuda.is_available():
        return "cuda"
    if torch.backends.mps.is_available():
        return "mps"
    return "cpu"


def _choose_dtype(device: torch.device, precision: str) -> torch.dtype:
    """Returns the type that `precision` names or, for "auto", the device's fastest."""
    if precision != "auto":
        dtype: torch.dtype = getattr(torch, precision)
        return dtype
    if device.type != "cpu":
        return torch.float16
    return torch.bfloat16 if _has_bfloat16_units() else torch.float32


@cache
def _may_compile_kernels() -> bool:
    """Says whether this x86 process may make memory executable. If not, calling a compiled kernel crashes it."""
    from llvmlite.binding import check_jit_execution

    try:
        check_jit_execution()
    except OSError:
        log.warning("Going on without int8 and oneDNN, because this process may not run code that it compiles.")
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        return False
    return True


def _has_bfloat16_units() -> bool:
    """Says whether the CPU has bfloat16 instructions. On plain AVX-512 oneDNN emulates them, slower than float32."""
    return torch.cpu._is_avx512_bf16_supported() and _may_compile_kernels()
