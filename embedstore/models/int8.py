"""Matrix products in 8 bits on x86 processors, which is half of what `--fast` does there."""

import torch
from torch import Tensor


class Int8Linear:
    """Weights have a scale for each output, and activations one for each token.

    A token's scale is read off the token itself, so there is nothing to calibrate, and a vector does not depend on
    the other images of its batch. One scale for a whole image would let oneDNN fuse more, at seven times the error.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        # Without VNNI, pairs of products are summed in 16 bits, and only 7-bit weights are sure to fit.
        limit = 127 if torch.cpu._is_vnni_supported() else 63
        weight = weight.float()
        scales = weight.abs().amax(1).clamp_(min=1e-12) / limit
        packed = torch.ops.onednn.qlinear_prepack((weight / scales[:, None]).round_().to(torch.int8), None)
        self._weights = packed, scales, torch.zeros(len(weight), dtype=torch.long)
        self._bias = torch.zeros(len(weight), dtype=dtype) if bias is None else bias.to(dtype, copy=True)

    def __call__(self, x: Tensor) -> Tensor:
        x, dtype = x.float(), self._bias.dtype
        peak = torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True))
        step = (peak / 126).clamp_(min=1e-12).to(dtype)  # 126 leaves room for the rounding of the step itself
        levels = torch.addcmul(torch.tensor(128.5), x, 1 / step.float()).to(torch.uint8)
        y = torch.ops.onednn.qlinear_pointwise(levels, 1.0, 128, *self._weights, None, 1.0, 0, dtype, "none", [], "")
        return torch.addcmul(self._bias, y, step, out=y)
