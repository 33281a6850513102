"""Gives the picture of a stored frame, page or box, for whatever shows or exports a row."""

import io
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import BinaryIO

from PIL import Image

from embedstore.formats.store.fragments import rectangle_of
from embedstore.images.crops import CropSource
from embedstore.images.decode import Undecodable
from embedstore.images.pages import open_document
from embedstore.images.resize import Raster, upright


def fragment_pngs(file: BinaryIO, fragments: Iterable[str]) -> Iterator[tuple[str, bytes]]:
    """Yields each of a file's fragments, such as `t=12.5`, with a PNG of it. One that cannot be read is left out."""
    fragments = list(fragments)
    for key, read in (("t=", _frames), ("page=", _pages), ("xywh=", _boxes)):
        if wanted := [fragment for fragment in fragments if fragment.startswith(key)]:
            file.seek(0)
            with suppress(Undecodable):
                for fragment, raster in read(file, wanted):
                    yield fragment, _png(raster)


def _frames(file: BinaryIO, fragments: list[str]) -> Iterator[tuple[str, Raster]]:
    from embedstore.images.video import Video  # FFmpeg takes a while to load
    from embedstore.images.video_pixels import raster_of

    with Video(file) as video:
        for fragment in fragments:
            if frame := video.frame_at(float(fragment.removeprefix("t="))):
                yield fragment, raster_of(frame.image, video.pixel_aspect, {})


def _pages(file: BinaryIO, fragments: list[str]) -> Iterator[tuple[str, Raster]]:
    with closing(open_document(file.read())) as document:
        for fragment in fragments:
            number = int(fragment.removeprefix("page="))
            if 1 <= number <= document.page_count:
                with suppress(Undecodable):
                    yield fragment, document.page(number)


def _boxes(file: BinaryIO, fragments: list[str]) -> Iterator[tuple[str, Raster]]:
    image = CropSource(file.read())
    for fragment in fragments:
        crop = image.crop(rectangle_of(fragment))
        if crop.pixels.size:
            yield fragment, crop


def _png(raster: Raster) -> bytes:
    png = io.BytesIO()
    Image.fromarray(upright(raster)).save(png, "png", compress_level=1)
    return png.getvalue()
