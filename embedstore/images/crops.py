"""Cuts boxes out of an image, which is decoded once for all of them."""

import math
from dataclasses import replace

import numpy as np

from embedstore.formats.store.fragments import Rectangle
from embedstore.formats.store.rows import FRAMES, PAGES
from embedstore.images.decode import full_raster
from embedstore.images.preprocess import Box
from embedstore.images.resize import REVERSES_X, REVERSES_Y, SWAPS_SIDES, Raster, upright

MARGIN = 0.1  # the model also sees this share of a box's width and height on each side of it


class CropSource:
    """A decoded image, turned upright."""

    def __init__(self, data: bytes) -> None:
        """Raises Undecodable."""
        raster = full_raster(data)
        self._orientation = raster.orientation
        decoder = raster.decoder.removesuffix(FRAMES).removesuffix(PAGES)
        self._raster = Raster(upright(raster), 1, decoder, exif=raster.exif)
        self.height, self.width, _ = self._raster.pixels.shape

    def place(self, edges: Box, canvas: tuple[float, float] | None) -> Box:
        """Returns a box in pixels of the upright image.

        `canvas` is the width and height that the box was drawn on, or None if that is this image. A canvas that lies
        on its side shows that the box was drawn without regard to the EXIF rotation.
        """
        if canvas is None:
            return edges
        canvas_width, canvas_height = canvas
        left, top, right, bottom = np.divide(edges, [canvas_width, canvas_height] * 2).tolist()
        is_on_its_side = (canvas_width - canvas_height) * (self.width - self.height) < 0
        if self._orientation in SWAPS_SIDES and is_on_its_side:
            left, top, right, bottom = top, left, bottom, right
            if self._orientation in REVERSES_X:
                left, right = 1 - right, 1 - left
            if self._orientation in REVERSES_Y:
                top, bottom = 1 - bottom, 1 - top
        return left * self.width, top * self.height, right * self.width, bottom * self.height

    def inside(self, edges: Box) -> Rectangle | None:
        """Returns the whole pixels of a box that lie inside the image, at least one. None if it lies outside."""
        left, top, right, bottom = edges
        if right <= 0 or bottom <= 0 or left >= self.width or top >= self.height:
            return None
        x, width = _whole_pixels(left, right, self.width)
        y, height = _whole_pixels(top, bottom, self.height)
        return Rectangle(x, y, width, height)

    def crop(self, box: Rectangle, margin: float = 0) -> Raster:
        """Returns a box, with as much of a margin around it as the image has."""
        x_margin = round(margin * box.width)
        y_margin = round(margin * box.height)
        rows = slice(max(0, box.y - y_margin), box.y + box.height + y_margin)
        columns = slice(max(0, box.x - x_margin), box.x + box.width + x_margin)
        return replace(self._raster, pixels=np.ascontiguousarray(self._raster.pixels[rows, columns]))


def _whole_pixels(start: float, stop: float, side: int) -> tuple[int, int]:
    """Returns the first pixel and the number of pixels of a span that overlaps the side."""
    first = min(max(0, math.floor(start + 0.5)), side - 1)
    last = min(math.floor(stop + 0.5), side)
    return first, max(1, last - first)
