"""Small pictures, as data URIs, of images wherever they are."""

import base64
import io
from collections.abc import Collection

from PIL import Image

from embedstore.images.decode import Undecodable, decode
from embedstore.images.preprocess import BICUBIC, Preprocess
from embedstore.sources.fetch import fetch


def data_uri(image: Image.Image, format: str) -> str:
    image.save(encoded := io.BytesIO(), format)
    return f"data:image/{format};base64,{base64.b64encode(encoded.getvalue()).decode()}"


def thumbnails(uris: Collection[str], side: int = 96) -> dict[str, str]:
    """By uri, for those that can still be read."""
    found, square = {}, Preprocess(side, side, "crop", side, BICUBIC, (), ())
    for uri, data in fetch(uris):
        try:
            found[uri] = data_uri(Image.fromarray(decode(data, square).pixels), "jpeg")
        except Undecodable:
            continue
    return found
