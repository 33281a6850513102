"""From the files in a slot to batches of pixels. This is the interface, and the way that the CPU does it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Protocol

from embedstore.encoding.workers.loader import Facts
from embedstore.encoding.workers.loaders import Loaders
from embedstore.encoding.workers.slots import Slot, Span
from embedstore.images.preprocess import Pixels

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Decoded:
    outcomes: list[Facts | str]  # for each file
    # Which files, and their uint8 [files, height, width, 3]. One batch, unless the model keeps each aspect ratio.
    batches: list[tuple[list[int], "Pixels | Tensor"]]
    seconds: float


class Decoder(Protocol):
    def decode(self, slot: Slot, spans: Sequence[Span]) -> Decoded:
        """The pixels are good until the slot is used again."""


class CpuDecoder:
    def __init__(self, loaders: Loaders) -> None:
        self._loaders = loaders
        self._pixels = cache(Slot.map_pixels)

    def decode(self, slot: Slot, spans: Sequence[Span]) -> Decoded:
        outcomes, seconds = self._loaders.decode(slot, spans)
        pictures = [(file, facts[3]) for file, facts in enumerate(outcomes) if not isinstance(facts, str)]
        by_shape = defaultdict(list)
        for row, (_, shape) in enumerate(pictures):
            by_shape[shape].append(row)
        batches: list[tuple[list[int], Pixels | Tensor]] = []
        for shape, rows in by_shape.items():
            pixels = self._pixels(slot)[slice(len(rows)) if len(by_shape) == 1 else rows, : math.prod(shape)]
            batches.append(([pictures[row][0] for row in rows], pixels.reshape(-1, *shape)))
        return Decoded(outcomes, batches, seconds)
