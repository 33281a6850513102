"""Runs an image tower through torch.compile, which only ever sees two batch sizes.

Each new shape is compiled anew, and torch gives up after eight. There are no CUDA graphs: a batch is only about 150
kernels, and torch 2.11 and 2.12 assert that graphs are replayed on the thread that imported them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from embedstore.models.family import ImageTower

# The two batch sizes that are compiled. Every batch is cut and padded to them.
LARGE_BATCH = 256
SMALL_BATCH = 64
# With fewer images in a batch, padding would cost more than compiling gains.
MIN_BATCH = SMALL_BATCH // 2


class CompiledTower:
    """Wraps an `ImageTower` in its compiled form, which takes batches of any size."""

    def __init__(self, tower: ImageTower, **options: Any) -> None:
        self._compiled = torch.compile(lambda pixels, fast: tower(pixels, fast), dynamic=False, **options)

    def __call__(self, pixels: Tensor, fast: bool = False) -> Tensor:
        size = LARGE_BATCH if len(pixels) > LARGE_BATCH - SMALL_BATCH else SMALL_BATCH
        chunk = pixels[:size]
        rest = pixels[size:]
        padding = (0, 0, 0, 0, 0, 0, 0, size - len(chunk))  # last axis first, so only the batch grows
        # Always a fresh tensor, so that its strides and offset are those that were compiled for.
        padded = F.pad(chunk, padding).contiguous()
        vectors: Tensor = self._compiled(padded, fast)[: len(chunk)]
        if len(rest):
            return torch.cat([vectors, self(rest, fast)])
        return vectors
