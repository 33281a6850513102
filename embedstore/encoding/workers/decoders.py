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
        picture_count = sum(not isinstance(outcome, str) for outcome in outcomes)
        return self.from_rows(slot, outcomes, range(picture_count), seconds)

    def from_rows(self, slot: Slot, outcomes: list[Outcome], rows: Sequence[int], seconds: float) -> Decoded:
        """Gathers pictures that lie in these rows of the slot, which rise. A file that did not decode has no row."""
        pictures = [(file, outcome) for file, outcome in enumerate(outcomes) if not isinstance(outcome, str)]
        row_of_file_by_shape: dict[tuple[int, ...], dict[int, int]] = defaultdict(dict)
        for (file, (_width, _height, _decoder, shape, _exif)), row in zip(pictures, rows, strict=True):
            row_of_file_by_shape[shape][file] = row

        batches: list[tuple[list[int], Pixels | Tensor]] = []
        for shape, row_of_file in row_of_file_by_shape.items():
            shape_rows = list(row_of_file.values())
            is_from_the_top = shape_rows[-1] == len(shape_rows) - 1
            selection = slice(len(shape_rows)) if is_from_the_top else shape_rows  # a slice makes no copy
            pixels = self._map_pixels(slot)[selection, : math.prod(shape)]
            batches.append((list(row_of_file), pixels.reshape(-1, *shape)))
        return Decoded(outcomes, batches, seconds)
