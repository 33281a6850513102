"""An image tower through torch.compile, which is only ever shown two batch sizes.

Each new shape is compiled anew, and torch gives up after eight. There are no CUDA graphs: a batch is only about 150
kernels, and torch 2.11 and 2.12 assert that graphs are replayed on the thread that imported them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from embedstore.models.family import ImageTower

LARGE, SMALL = 256, 64
FEWEST = SMALL // 2  # images in a batch, below which padding would cost more than compiling gains


class Compiled:
    def __init__(self, tower: ImageTower, **options: Any) -> None:
        self._compiled = torch.compile(lambda pixels, fast: tower(pixels, fast), dynamic=False, **options)

    def __call__(self, pixels: Tensor, fast: bool = False) -> Tensor:
        size = LARGE if len(pixels) > LARGE - SMALL else SMALL
        chunk, rest = pixels[:size], pixels[size:]
        # Always a fresh tensor, so that its strides and offset are those that were compiled for.
        padded = F.pad(chunk, (0, 0) * 3 + (0, size - len(chunk))).contiguous()
        vectors: Tensor = self._compiled(padded, fast)[: len(chunk)]
        return torch.cat([vectors, self(rest, fast)]) if len(rest) else vectors
