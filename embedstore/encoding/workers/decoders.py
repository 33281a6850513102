"""Turns the files in a slot into batches of pixels: the interface, and its implementation for the CPU."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Protocol

from embedstore.encoding.workers.loader import Outcome
from embedstore.encoding.workers.loaders import Loaders
from embedstore.encoding.workers.slots import Slot, Span
from embedstore.images.preprocess import Pixels

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Decoded:
    """The pixels of some files, and what else decoding has shown."""

    outcomes: list[Outcome]  # for each file
    # Which files, and their uint8 [files, height, width, 3]. One batch, unless the model keeps each aspect ratio.
    batches: list[tuple[list[int], "Pixels | Tensor"]]
    seconds: float


class Decoder(Protocol):
    """Decodes and resizes images for the model."""

    def decode(self, slot: Slot, spans: Sequence[Span]) -> Decoded:
        """Decodes the files at these spans. The pixels are valid until the slot is used again."""


class CpuDecoder:
    """Decodes in the loader processes, which write the pixels into the slot."""

    def __init__(self, loaders: Loaders) -> None:
        self._loaders = loaders
        self._map_pixels = cache(Slot.map_pixels)

    def decode(self, slot: Slot, spans: Sequence[Span]) -> Decoded:
        outcomes, seconds = self._loaders.decode(slot, spans)
        file_in_row: list[int] = []  # a file that does not decode takes no row of the slot
        rows_by_shape = defaultdict(list)
        for file, outcome in enumerate(outcomes):
            if not isinstance(outcome, str):
                _width, _height, _decoder, shape, _exif = outcome
                rows_by_shape[shape].append(len(file_in_row))
                file_in_row.append(file)

        batches: list[tuple[list[int], Pixels | Tensor]] = []
        for shape, rows in rows_by_shape.items():
            selection = slice(len(rows)) if len(rows_by_shape) == 1 else rows  # a slice makes no copy
            pixels = self._map_pixels(slot)[selection, : math.prod(shape)]
            files = [file_in_row[row] for row in rows]
            batches.append((files, pixels.reshape(-1, *shape)))
        return Decoded(outcomes, batches, seconds)
