"""The arithmetic: which device, which precision, and that pair's fastest kernels."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from embedstore.errors import EmbedstoreError, check_choice, first_line
from embedstore.models.int8 import Int8Linear

Layer = Callable[[Tensor], Tensor]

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
    device: torch.device
    dtype: torch.dtype  # of the matrix products
    int8: bool = False  # where the processor has it, and the layer allows it

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> "Engine":
        where = find_device(device)
        if precision != "auto":
            return cls(where, getattr(torch, precision))
        if where.type != "cpu":
            return cls(where, torch.float16)
        return cls(where, torch.bfloat16 if _has_bfloat16_units() else torch.float32)

    def __str__(self) -> str:
        return f"torch-{self.device.type}/{str(self.dtype).removeprefix('torch.')}"

    @property
    def stream_dtype(self) -> torch.dtype:
        """Of the residual stream. bfloat16's 8 bits are too few to add up a dozen layers; float16's 11 are enough."""
        return torch.float32 if self.dtype == torch.bfloat16 else self.dtype

    def constant(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.stream_dtype, copy=True)

    def autocast(self) -> torch.autocast:
        """For networks that another library runs."""
        reduced = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if reduced else None, enabled=reduced)

    @contextmanager
    def fitting(self, what: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise EmbedstoreError(f"{what} does not fit in the free memory of {self.device}.") from None

    def norm(self, weight: Tensor, bias: Tensor | None, epsilon: float) -> Layer:
        weight, bias = self.constant(weight), None if bias is None else self.constant(bias)
        return lambda x: F.layer_norm(x, weight.shape, weight, bias, epsilon)

    def linear(self, weight: Tensor, bias: Tensor | None, activation: str = "none", *, coarse: bool = False) -> Layer:
        """`coarse` says that the input has no outliers so large that 8 bits would lose all the rest."""
        check_choice("The model's activation", activation, ACTIVATIONS)
        activate, fused = ACTIVATIONS[activation]
        if coarse and self.int8 and self._on_x86:
            product = Int8Linear(weight, bias, self.dtype)
            # The two forms of GELU differ by less than int8's rounding, and torch's exact one is three times as fast.
            activate = F.gelu if activation.startswith("gelu") else activate
            return lambda x: activate(product(x))
        weight = weight.to(self.device, self.dtype)
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        if not self._packs:
            return lambda x: activate(F.linear(x.to(self.dtype), weight, bias))

        # The operators behind torch.compile's CPU back end, without its minute of compiling. Weights are laid out
        # for the kernel once rather than at each call, and float32 leaves MKL, which is slow on AMD's AVX-512.
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 1024)
        name, algorithm = fused or ("none", "")

        def layer(x: Tensor) -> Tensor:
            y: Tensor = torch.ops.mkldnn._linear_pointwise(x.to(self.dtype), packed, bias, name, [], algorithm)
            return y if fused else activate(y)

        return layer

    def attend(self, qkv: Tensor, *, bias: Tensor | None, causal: bool) -> Tensor:
        """[3, batch, heads, tokens, width] -> [batch, heads, tokens, width]. `bias` is added to the scores."""
        if not (self.int8 and self._packs and self.dtype == torch.bfloat16) or torch.cpu._is_amx_tile_supported():
            mask = None if bias is None else bias.to(qkv.dtype)
            return F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], attn_mask=mask, is_causal=causal)
        # Without AMX, torch's fused attention takes twice as long in bfloat16 as the two products written out.
        # But these round the scores, which costs too much fidelity for anything but --fast. Images are never causal.
        q, k, v = qkv.contiguous()
        scores = q.mul_(q.shape[-1] ** -0.5) @ k.transpose(-1, -2)
        return torch.matmul((scores if bias is None else scores.add_(bias.to(scores.dtype))).softmax(-1), v)

    @property
    def _on_x86(self) -> bool:
        """And in a precision that the processor has units for."""
        if self.device.type != "cpu" or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
            return False
        return self.dtype == torch.float32 or (self.dtype == torch.bfloat16 and _has_bfloat16_units())

    @property
    def _packs(self) -> bool:
        """With only AVX2, MKL's products are faster than oneDNN's."""
        return self._on_x86 and torch.backends.cpu.get_cpu_capability() == "AVX512"


def find_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        raise EmbedstoreError(f"Cannot use the device {name} ({first_line(error)}). Try --device cpu.") from None


def _has_bfloat16_units() -> bool:
    """oneDNN also accepts bfloat16 on plain AVX-512, but emulates it there, slower than float32."""
    return torch.cpu._is_avx512_bf16_supported()
