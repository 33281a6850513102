"""Animations, pages, and the formats that need another decoder than Pillow."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from support import column, picture, put

from embedstore import duplicates
from embedstore.images.decode import Undecodable, decode
from embedstore.images.deep import read_jxl
from embedstore.images.preprocess import BILINEAR, Preprocess

AS_IT_IS, RGB = Preprocess(61, 47, "squash", 0, BILINEAR, (), ()), np.asarray(picture(0))


def error(data, expected=RGB):
    return np.abs(decode(data, AS_IT_IS).pixels.astype(int) - expected).mean()


def several(frames, format):
    if format == "JXL":
        return imagecodecs.jpegxl_encode(np.stack(frames), lossless=True)
    first, *rest = (Image.fromarray(np.asarray(each)) for each in frames)
    first.save(file := io.BytesIO(), format, save_all=True, append_images=rest, lossless=True, quality=95)
    return file.getvalue()


def as_tiff(values):
    tifffile.imwrite(file := io.BytesIO(), values, photometric="rgb")
    return file.getvalue()


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "JXL"])
def test_an_animation_gives_its_first_frame_unless_that_shows_little(format):
    for start in (0, 255):
        fade = [(start + (RGB.astype(float) - start) * share).astype(np.uint8) for share in (0, 0.1, 0.3, 0.6, 1)]
        assert error(several(fade, format)) < 8
    assert error(several([RGB, np.asarray(picture(1))], format)) < 8


@pytest.mark.parametrize(
    "encoded",
    [
        lambda: imagecodecs.jpegxl_encode(RGB, lossless=True),
        lambda: imagecodecs.jpegxl_encode(RGB.astype(np.uint16) * 257, lossless=True, usecontainer=True),
        lambda: imagecodecs.jpeg2k_encode(RGB.astype(np.uint16) * 257),
        lambda: imagecodecs.jpeg2k_encode(RGB.astype(np.uint16) << 4, codecformat="j2k"),
        lambda: as_tiff((RGB.astype(int) - 128).astype(np.int8)),
        lambda: as_tiff((RGB.astype(int) * 257 - 32768).astype(np.int16)),
    ],
    ids=["jxl", "16-bit jxl", "16-bit jp2", "12 bits in j2k", "int8 tiff", "int16 tiff"],
)
def test_other_depths_and_signs_give_the_same_picture(encoded):
    assert error(bytes(encoded())) < 2


def test_only_a_jpeg_xl_that_moves_has_several_frames():
    still, moving = (bytes(imagecodecs.jpegxl_encode(each)) for each in (RGB, np.stack([0 * RGB, RGB])))
    assert len(list(read_jxl(still, 10**6))) == 1 and error(moving) < 2


def test_a_large_jpeg_xl_is_refused_from_its_header(monkeypatch):
    monkeypatch.setattr("embedstore.images.decode.MAX_PIXELS", 61 * 47 - 1)
    for container in (False, True):
        with pytest.raises(Undecodable, match="too large"):
            decode(imagecodecs.jpegxl_encode(RGB, usecontainer=container), AS_IT_IS)


def test_files_that_are_seen_only_in_part_are_no_near_copies(encode, store, tmp_path, caplog):
    for n in (1, 2):
        put(tmp_path / f"in/pages{n}.tif", several([picture(0), picture(n)], "TIFF"))
        picture(5, (40, 400 + n)).save(tmp_path / f"in/long{n}.png")
        picture(6, (40, 40 + n)).save(tmp_path / f"in/near{n}.png")
    with tifffile.TiffWriter(tmp_path / "in/overview.tif") as file:
        file.write(other := np.asarray(picture(7)))
        file.write(other[::2, ::2], subfiletype=1)
    encode(tmp_path / "in")
    assert "2 files have more than one page" in caplog.text
    assert [name.endswith("-pages") for name in column(store, "encoder")] == [False] * 5 + [True] * 2
    assert (
        {"near1.png", "near2.png"}
        <= {*duplicates(store)["path"].to_pylist()}
        <= {"near1.png", "near2.png", "overview.tif"}
    )


def test_no_frame_past_the_end_of_a_jpeg_xl_shows_what_was_in_memory():
    data = bytes(several([RGB, RGB], "JXL"))
    assert not any(np.asarray(frame).any() for frame in list(read_jxl(data, 10**6))[2:])
