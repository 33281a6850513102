"""A layer norm on torch, whose parameters stay readable so that the int8 kernels can fuse it into the next layer."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Norm(NamedTuple):
    """Normalises the last axis, then scales it by `weight` and shifts it by `bias`."""

    weight: Tensor
    bias: Tensor | None
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.epsilon)
