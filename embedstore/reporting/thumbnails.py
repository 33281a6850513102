"""Small pictures, as data URIs, of images wherever they are."""

import base64
import io
import re
from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from PIL import Image

from embedstore.models.decode import Undecodable, decode
from embedstore.models.preprocess import Preprocess
from embedstore.sources.containers import READERS, list_container
from embedstore.sources.items import Item
from embedstore.sources.source import kind_by_name
from embedstore.storage import storage_for

SIDE = 96
SQUARE = Preprocess(SIDE, SIDE, "crop", SIDE, Image.Resampling.BICUBIC, (), ())


def data_uri(image: Image.Image, format: str) -> str:
    image.save(encoded := io.BytesIO(), format)
    return f"data:image/{format};base64,{base64.b64encode(encoded.getvalue()).decode()}"


def thumbnails(uris: Collection[str]) -> dict[str, str]:
    """By uri, for those that can still be read. Each container is gone through once."""
    holders = defaultdict(set)
    for uri in uris:
        holders[_container_of(uri) or uri].add(uri)
    with ThreadPoolExecutor(8) as threads:
        return {
            uri: picture for found in threads.map(_from, holders, holders.values()) for uri, picture in found.items()
        }


def _container_of(uri: str) -> str | None:
    heads = (uri[: mark.start()] for mark in re.finditer("#", uri))
    return next((head for head in heads if kind_by_name(head) in READERS), None)


def _from(holder: str, wanted: set[str]) -> dict[str, str]:
    found = {}
    if holder in wanted:
        try:
            found[holder] = _thumbnail(storage_for(holder).read(holder))
        except OSError:
            return {}
    else:
        for item in list_container(holder, kind_by_name(holder)):
            if isinstance(item, Item) and item.uri in wanted:
                found[item.uri] = _thumbnail(item.data or b"")
            if len(found) == len(wanted):
                break
    return {uri: picture for uri, picture in found.items() if picture}


def _thumbnail(data: bytes) -> str | None:
    try:
        return data_uri(Image.fromarray(decode(data, SQUARE).pixels), "jpeg")
    except Undecodable:
        return None
