"""An image becomes the picture that a person sees."""

import io
import struct
import zlib
from functools import partial

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from support import SHARED, column, image_bytes, needs_shared, picture

from embedstore.images.decode import Undecodable, decode
from embedstore.images.preprocess import Preprocess

SQUASH = Preprocess(32, 32, "squash", 0, 2, (0.5,) * 3, (0.5,) * 3)
CROP = Preprocess(32, 32, "crop", 32, 3, (0.5,) * 3, (0.5,) * 3)


def saved(image, format, **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def distance(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(orientation, format):
    (exif := Image.Exif())[274] = orientation
    stored = picture(0, (1201, 817))  # large enough to be drafted, and no multiple of the draft's 8
    data = saved(stored, format, exif=exif, quality=95) if format != "TIFF" else saved(stored, format, exif=exif)
    stored.info["exif"] = exif.tobytes()
    upright = ImageOps.exif_transpose(stored)
    result = decode(data, SQUASH)
    assert (result.width, result.height) == upright.size
    assert distance(result.pixels, upright.resize((32, 32), 2)) < 1


@pytest.mark.parametrize(("side", "drafted"), [(190, False), (192, True)])
def test_a_jpeg_is_drafted_only_if_three_times_the_needed_pixels_remain(side, drafted):
    data = saved(picture(0, (side, side)), "JPEG")
    assert (distance(decode(data, SQUASH).pixels, decode(data, SQUASH, exact=True).pixels) > 0) == drafted
    assert decode(data, SQUASH).decoder == "turbojpeg" + "-draft" * drafted


def test_transparency_lies_over_white():
    clear = Image.new("RGBA", (8, 8), (255, 0, 0, 0))
    assert (decode(saved(clear, "PNG"), SQUASH).pixels == 255).all()
    assert (decode(saved(Image.new("P", (8, 8)), "GIF", transparency=0), SQUASH).pixels == 255).all()
    assert (decode(saved(Image.new("LA", (8, 8), (0, 128)), "PNG"), SQUASH).pixels == 127).all()


@pytest.mark.parametrize(
    ("value", "format"),
    [(np.uint16(100 * 257), "PNG"), (np.uint16(100 * 257), "TIFF"), (np.float32(100 / 255), "TIFF")],
)
def test_deep_pixels_are_scaled_and_not_clipped(value, format):
    assert (decode(saved(Image.fromarray(np.full((8, 8), value)), format), SQUASH).pixels == 100).all()


def test_cmyk_is_converted_and_an_animation_gives_its_first_frame():
    assert distance(decode(saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), SQUASH).pixels, [255, 0, 0]) < 2
    red, blue = Image.new("RGB", (8, 8), "red"), Image.new("RGB", (8, 8), "blue")
    assert (decode(saved(red, "GIF", save_all=True, append_images=[blue]), SQUASH).pixels == [255, 0, 0]).all()


def test_a_long_strip_is_cropped_without_being_scaled_whole():
    assert (decode(saved(Image.new("L", (1, 3_000_000), 7), "PNG"), CROP).pixels == 7).all()


def test_a_200_megapixel_photo_is_under_the_limit():
    result = decode(saved(Image.new("L", (16320, 12240), 90), "JPEG"), SQUASH)
    assert (result.width, result.height, result.pixels.max()) == (16320, 12240, 90)


def claiming(side):
    png = image_bytes(0, format="PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (image_bytes(0)[:-300], "truncated"),
        (image_bytes(0, format="PNG")[:-300], "truncated"),
        (claiming(16_000), "250 megapixels"),
        (claiming(60_000), "250 megapixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_gives_its_reason(data, reason):
    with pytest.raises(Undecodable, match=reason):
        decode(data, SQUASH)


@needs_shared
def test_every_common_format_encodes(encode, store):
    files = [path for path in (SHARED / "formats").rglob("*.*") if not path.name.startswith("LICENSE")]
    assert "failed" not in encode(SHARED / "formats")
    assert len(column(store, "path")) == len(files)


@needs_shared
@pytest.mark.parametrize(
    ("name", "same_as"),
    [
        *((f"exif-orientation/Landscape_{n}.jpg", "exif-orientation/Landscape_1.jpg") for n in range(2, 9)),
        ("avif/kimono.rotate90.avif", "avif/kimono.avif"),
        ("pillow/hopper.Lab.tif", "pillow/hopper.png"),
        ("pillow/16bit.MM.cropped.tif", "pillow/16bit.cropped.tif"),
        ("pngsuite/tbwn0g16.png", "pngsuite/tbbn0g04.png"),
    ],
)
def test_one_scene_looks_the_same_in_each_form(name, same_as):
    one, other = (decode((SHARED / "formats" / each).read_bytes(), SQUASH).pixels for each in (name, same_as))
    assert distance(one, other) < 6


def test_a_garbled_exif_block_does_not_hide_the_picture():
    assert (decode(saved(Image.new("L", (8, 8), 7), "PNG", exif=b"Exif\0\0garbled!"), SQUASH).pixels == 7).all()


@pytest.mark.parametrize("resample", [2, 3], ids=["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(320, 426), (481, 320), (64, 64), (224, 900), (1500, 97)])
def test_the_exact_method_equals_torchvision_bit_for_bit(size, resample):
    import torch
    from torchvision.transforms.v2.functional import resize

    noise = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
    expected = resize(torch.from_numpy(noise).permute(2, 0, 1), [224, 224], resample).permute(1, 2, 0).numpy()
    preprocess = Preprocess(224, 224, "squash", 0, resample, (), ())
    assert (decode(saved(Image.fromarray(noise), "PNG"), preprocess).pixels == expected).all()


@pytest.mark.parametrize("size", [(333, 217), (97, 1201), (33, 32)])
def test_a_crop_is_within_a_level_of_pillows(size):
    data = saved(picture(0, size), "JPEG")
    expected = Image.open(io.BytesIO(data)).resize((32, 32), 3, CROP.plan(*size)[1])
    assert np.abs(decode(data, CROP, exact=True).pixels.astype(int) - expected).max() <= 1


def test_pillow_takes_a_jpeg_that_libjpeg_turbo_warns_about():
    whole = image_bytes(0)
    stray = whole.replace(b"\xff\xda", b"stray\xff\xda", 1)
    assert decode(stray, SQUASH).decoder == "pillow-v3"
    assert (decode(stray, SQUASH).pixels == decode(whole, SQUASH).pixels).all()


SCENE = np.asarray(picture(3, (32, 32)))


def tiff(array, **options):
    tifffile.imwrite(buffer := io.BytesIO(), array, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("bits", [10, 11, 12, 14, 16])
@pytest.mark.parametrize("scene", [SCENE, SCENE[..., 0]], ids=["rgb", "grey"])
@pytest.mark.parametrize(
    "save", [imagecodecs.png_encode, tiff, partial(tiff, compression="lzw")], ids=["png", "tiff", "lzw"]
)
def test_few_bits_in_sixteen_fill_the_range(save, scene, bits):
    deep = scene.astype(np.uint16) << (bits - 8)
    assert distance(decode(bytes(save(deep)), SQUASH).pixels, np.atleast_3d(scene)) < 1


@pytest.mark.parametrize("mark", [-9999, np.nan, -3.4e38, 7])
def test_no_data_does_not_set_the_scale(mark):
    values = SCENE.astype(np.float32) / 255
    values[:4] = mark
    data = tiff(values, photometric="rgb", extratags=[(42113, "s", 0, "7")] * (mark == 7))
    assert distance(decode(data, SQUASH).pixels[4:], SCENE[4:]) < 1


def test_a_hot_pixel_or_an_offset_does_not_set_the_scale():
    large = np.asarray(picture(3, (64, 64)))[..., 0]
    hot = large.astype(np.uint16) << 4
    hot[0, 0] = 65535
    expected = decode(saved(Image.fromarray(large), "PNG"), SQUASH).pixels
    assert distance(decode(tiff(hot), SQUASH).pixels, expected) < 1
    assert decode(tiff(280 + large.astype(np.float32) / 20), SQUASH).pixels.std() >= expected.std()


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("layout", ["contig", "separate"])
def test_the_first_three_of_many_bands_are_the_colours(layout, dtype):
    bands = np.dstack([SCENE, 255 - SCENE, SCENE]).astype(dtype)
    data = tiff(
        bands if layout == "contig" else np.moveaxis(bands, 2, 0), photometric="minisblack", planarconfig=layout
    )
    assert distance(decode(data, SQUASH).pixels, SCENE) < 1


@pytest.mark.parametrize(("colour", "backdrop"), [("white", 0), ("#f8f8f0", 0), ("red", 255)])
def test_a_white_shape_stays_visible(colour, backdrop):
    (icon := Image.new("RGBA", (32, 32))).paste(colour, (8, 8, 24, 24))
    pixels = decode(saved(icon, "PNG"), SQUASH).pixels
    assert (pixels[0, 0].tolist(), pixels[16, 16].tolist()) == ([backdrop] * 3, list(icon.getpixel((16, 16))[:3]))


def test_a_png_may_carry_much_metadata_up_to_a_limit():
    assert (decode(saved(Image.fromarray(SCENE), "PNG", icc_profile=bytes(5 << 20)), SQUASH).pixels == SCENE).all()
    with pytest.raises(Undecodable, match="64 MiB of metadata"):
        decode(saved(Image.fromarray(SCENE), "PNG", icc_profile=bytes(65 << 20)), SQUASH)


@needs_shared
@pytest.mark.parametrize("file", sorted(SHARED.glob("field/pixels/[gr]*")), ids=lambda file: file.name)
def test_the_pictures_from_the_field_look_like_their_references(file):
    reference = file.with_name(f"{file.name.partition('_')[0]}_ref.png")
    assert distance(*(decode(each.read_bytes(), SQUASH).pixels[3:] for each in (file, reference))) < 1.5
