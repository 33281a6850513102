"""Matrix multiplication in 8 bits: int8 on x86 CPUs, and FP8 on recent NVIDIA GPUs.

In both, weights have a scale for each output and activations have one for each token. A token's scale is read off
the token itself, so there is nothing to calibrate, and a vector does not depend on the other images of its batch.
"""

import functools

import torch
from torch import Tensor

BLOCK = 64  # channels that are rotated together


@functools.cache
def rotation() -> Tensor:
    """An orthogonal [BLOCK, BLOCK] matrix whose entries all have one size: Hadamard's, with random signs."""
    matrix = torch.ones(1, 1)
    while len(matrix) < BLOCK:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    # Without the signs, the channels' common mean would all land in the first output.
    signs = torch.randint(2, (BLOCK, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return matrix.mul(signs).div(BLOCK**0.5)


class Int8Linear:
    """A few channels are a thousand times the usual size, and would take up the whole range of an int8. So inputs
    and weights are both rotated first, which spreads those channels out and leaves the product as it was (QuaRot)."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        weight = (weight.float().reshape(-1, BLOCK) @ rotation()).view(weight.shape)
        peaks = weight.abs().amax(1)
        if not torch.cpu._is_vnni_supported():
            # Without VNNI, two neighbouring products are added in 16 bits, so two weights may add up to 128 at most.
            peaks = torch.maximum(peaks, (weight[:, ::2] + weight[:, 1::2]).abs_().amax(1))
        scales = peaks.clamp_(min=1e-12) / 127
        packed = torch.ops.onednn.qlinear_prepack(weight.div_(scales[:, None]).round_().to(torch.int8), None)
        self._weights = packed, scales, torch.zeros(len(weight), dtype=torch.long)
        self._bias = torch.zeros(len(weight), dtype=dtype) if bias is None else bias.to(dtype, copy=True)
        self._rotation = rotation().to(dtype)

    def __call__(self, x: Tensor) -> Tensor:
        dtype = self._bias.dtype
        x = (x.to(dtype).reshape(-1, BLOCK) @ self._rotation).view(x.shape).float()
        peak = torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True))
        step = (peak / 126.5).clamp_(min=1e-12).to(dtype)  # 126.5 leaves room for the rounding of the step itself
        levels = torch.addcmul(torch.tensor(128.5), x, 1 / step.float(), out=x).to(torch.uint8)
        y = torch.ops.onednn.qlinear_pointwise(levels, 1.0, 128, *self._weights, None, 1.0, 0, dtype, "none", [], "")
        return torch.addcmul(self._bias, y, step, out=y)


class Fp8Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        levels, scales = _to_fp8(weight)
        self._weight, self._scales = levels.T, scales.T  # cuBLAS takes the second operand by columns
        self._bias = None if bias is None else bias.to(torch.bfloat16)
        self._dtype = dtype

    def __call__(self, x: Tensor) -> Tensor:
        levels, scales = _to_fp8(x.flatten(0, -2))
        # With a scale for each row, bfloat16 is the one result type that every version of torch offers.
        y = torch._scaled_mm(levels, self._weight, scales, self._scales, self._bias, out_dtype=torch.bfloat16)
        return y.to(self._dtype).view(*x.shape[:-1], -1)


def _to_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / torch.finfo(torch.float8_e4m3fn).max
    return (rows / scales).to(torch.float8_e4m3fn), scales
