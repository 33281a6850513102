"""Matrix multiplication in FP8, on recent NVIDIA GPUs. Each token and each output has a scale of its own."""

import torch
from torch import Tensor


class Fp8Linear:
    """Computes a linear layer in FP8, and returns its output as `dtype`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        levels, scales = _to_fp8(weight)
        self._weight = levels.T  # cuBLAS takes the second operand by columns
        self._scales = scales.T
        self._bias = None if bias is None else bias.to(torch.bfloat16)
        self._dtype = dtype

    def __call__(self, x: Tensor) -> Tensor:
        levels, scales = _to_fp8(x.flatten(0, -2))
        # With a scale for each row, bfloat16 is the one result type that every version of torch offers.
        # Without fast accumulation the tensor cores hand their sums to the slower CUDA cores every few steps.
        y = torch._scaled_mm(
            levels, self._weight, scales, self._scales, self._bias, out_dtype=torch.bfloat16, use_fast_accum=True
        )
        return y.to(self._dtype).view(*x.shape[:-1], -1)


def _to_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Quantises [rows, width], and returns it with the scales [rows, 1] that restore it."""
    peaks = rows.abs().amax(1, keepdim=True).float().clamp(min=1e-12)
    scales = peaks / torch.finfo(torch.float8_e4m3fn).max
    return (rows / scales).to(torch.float8_e4m3fn), scales
