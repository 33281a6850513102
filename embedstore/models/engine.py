"""The arithmetic: which device, which precision, and that pair's fastest kernels."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from embedstore.errors import EmbedstoreError, check_choice, first_line
from embedstore.models.family import Checkpoint
from embedstore.models.fp8 import Fp8Linear
from embedstore.models.networks.weights import Weights
from embedstore.resources import usable_cores
from embedstore.vectors import Vectors

log = logging.getLogger(__name__)

INT8_FROM_IMAGES, INT8_FROM_WIDTH = 16, 512  # below either, rounding the weights and checking them does not pay
INT8_BLOCK = 64  # the int8 kernels take layers whose inputs and outputs are multiples of this

Layer = Callable[[Tensor], Tensor]


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, *self)


class Linear(Protocol):
    def __call__(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """The layer's output or, given `onto`, that tensor with the output added to it in place."""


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
    """A `Backend` on torch."""

    device: torch.device
    dtype: torch.dtype = torch.float32  # of the matrix multiplications
    packed: bool = False  # through oneDNN's own operators, with the weights laid out for them
    eight_bits: bool = False  # in the layers that allow it: int8 on a CPU, FP8 on a GPU
    careful: bool = True  # the layers that 8 bits harm most stay in floating point
    automatic: bool = field(default=False, compare=False)  # `dtype` was chosen for speed, and not by the user

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> "Engine":
        where = find_device(device)
        if precision != "auto":
            engine = cls(where, getattr(torch, precision))
        elif where.type != "cpu":
            engine = cls(where, torch.float16)
        else:
            engine = cls(where, torch.bfloat16 if _has_bfloat16_units() else torch.float32)
        # With only AVX2, MKL's float32 is faster than oneDNN's.
        packed = engine._on_x86 and torch.backends.cpu.get_cpu_capability() == "AVX512" and _may_compile_kernels()
        return replace(engine, packed=packed, automatic=precision == "auto")

    def __str__(self) -> str:
        eight_bits = "+int8" if self.device.type == "cpu" else "+fp8"
        extras = "+onednn" * self.packed + eight_bits * self.eight_bits
        return f"torch-{self.device.type}/{str(self.dtype).removeprefix('torch.')}{extras}"

    @property
    def has_eight_bits(self) -> bool:
        if self.device.type == "cuda":
            return torch.cuda.get_device_capability(self.device) >= (8, 9)
        # AMX multiplies bfloat16 several times as fast as the vector units multiply int8.
        prefers_amx = self.dtype == torch.bfloat16 and torch.cpu._is_amx_tile_supported()
        return self._on_x86 and not prefers_amx and _may_compile_kernels()

    def sparing(self, is_sensitive: bool) -> "Engine":
        return replace(self, eight_bits=False) if is_sensitive and self.careful else self

    @property
    def exact(self) -> "Engine":
        """For the small layers at either end of a network."""
        return Engine(self.device, packed=self.packed)

    @property
    def stream_dtype(self) -> torch.dtype:
        """Of the residual stream. bfloat16's 8 bits are too few to add up a dozen layers; float16's 11 are enough."""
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

    def padded(self, up: Tensor, bias: Tensor, down: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """so400m's MLP is 4,304 wide. Hidden units with weights of zero make it fit the kernels, and add nothing."""
        extra = -len(up) % INT8_BLOCK
        if not (self._is_int8 and extra):
            return up, bias, down
        return F.pad(up, (0, 0, 0, extra)), F.pad(bias, (0, extra)), F.pad(down, (0, extra))

    def autocast(self) -> torch.autocast:
        """For networks that another library runs."""
        reduced = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if reduced else None, enabled=reduced)

    @contextmanager
    def fitting(self, what: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise EmbedstoreError(f"{what} does not fit in the free memory of {self.device}.") from None

    def norm(self, weight: Tensor, bias: Tensor | None, epsilon: float) -> Norm:
        return Norm(self.constant(weight), None if bias is None else self.constant(bias), epsilon)

    def linear(self, weight: Tensor, bias: Tensor | None, activation: str = "none", norm: Norm | None = None) -> Linear:
        """The norm, the product, the activation and the residual are one layer, so that an engine can fuse them."""
        check_choice("The model's activation", activation, ACTIVATIONS)
        if self._is_int8 and not any(side % INT8_BLOCK for side in weight.shape):
            from embedstore.models.kernels.linear import Int8Linear

            return Int8Linear(weight, bias, activation, norm)
        product = self._product(weight.to(self.device), None if bias is None else bias.to(self.device), activation)

        def layer(x: Tensor, onto: Tensor | None = None) -> Tensor:
            y = product((x if norm is None else norm(x)).to(self.dtype))
            return y if onto is None else onto.add_(y)

        return layer

    def attend(self, qkv: Tensor, *, bias: Tensor | None, causal: bool) -> Tensor:
        """[batch, tokens, 3, heads, width] -> [batch, tokens, heads, width]. `bias` [batch, tokens] favours keys."""
        if self._is_int8 and not causal:
            from embedstore.models.kernels import attention

            if attention.suits(qkv):
                return attention.attend(qkv, bias)
        q, k, v = qkv = qkv.permute(2, 0, 3, 1, 4)
        if bias is not None and self.device.type == "cuda":
            return attend_without_mask(qkv, bias).transpose(1, 2)
        mask = None if bias is None else bias.to(q.dtype)[:, None, None]
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=causal).transpose(1, 2)

    def _product(self, weight: Tensor, bias: Tensor | None, activation: str) -> Layer:
        activate, fused = ACTIVATIONS[activation]
        if self.eight_bits and self.device.type == "cuda" and not any(side % 16 for side in weight.shape):
            product = Fp8Linear(weight, bias, self.dtype)
            return lambda x: activate(product(x))
        weight, bias = weight.to(self.dtype), None if bias is None else bias.to(self.dtype, copy=True)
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
        """And in a precision that the processor has units for."""
        if self.device.type != "cpu" or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
            return False
        return self.dtype == torch.float32 or (self.dtype == torch.bfloat16 and _has_bfloat16_units())


def engine_for(
    checkpoint: Checkpoint, device: str, precision: str, *, fast: bool, images: float = math.inf, tower: str = "vision"
) -> Engine:
    """The fastest engine that these options allow, for one tower and a job of about so many images."""
    engine = Engine.choose(device, precision)
    network = checkpoint.vision_network if tower == "vision" else checkpoint.text_network
    if network is None:  # another library runs it, and uses neither our oneDNN layers nor our 8 bits
        return replace(engine, packed=False)
    is_cpu = engine.device.type == "cpu"
    pays = images >= INT8_FROM_IMAGES and checkpoint.dimension >= INT8_FROM_WIDTH
    by_default = precision == "auto" and is_cpu and pays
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
    """FlashAttention takes no mask. So the bias rides in an extra channel of the keys, where each query has a 1."""
    width = qkv.shape[-1]
    padded = F.pad(qkv, (0, 8))  # its widths are multiples of 8
    padded[0, ..., width] = 1
    padded[1, ..., width] = bias[:, None] * width**0.5
    return F.scaled_dot_product_attention(padded[0], padded[1], padded[2], scale=width**-0.5)[..., :width]


def is_out_of_memory(error: BaseException) -> bool:
    """MPS, and some of CUDA's libraries, say so in a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        raise EmbedstoreError(f"Cannot use the device {name} ({first_line(error)}). Try --device cpu.") from None


@cache
def _may_compile_kernels() -> bool:
    """Whether this x86 process may make memory executable. If it may not, calling a compiled kernel crashes it."""
    from llvmlite.binding import check_jit_execution

    try:
        check_jit_execution()
    except OSError:
        log.warning("Going on without int8 and oneDNN, because this process may not run code that it compiles.")
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        return False
    return True


def _has_bfloat16_units() -> bool:
    """oneDNN also accepts bfloat16 on plain AVX-512, but emulates it there, slower than float32."""
    return torch.cpu._is_avx512_bf16_supported() and _may_compile_kernels()
