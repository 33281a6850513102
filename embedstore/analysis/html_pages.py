"""Writes self-contained HTML pages, with thumbnails of images from any storage."""

import base64
import logging
import math
from collections.abc import Collection, Sequence
from typing import Any

import jinja2
import pyarrow as pa

from embedstore.errors import IF_MOVED
from embedstore.formats.outputs import Output
from embedstore.images.decode import thumbnail
from embedstore.sources.fetch import fetch

log = logging.getLogger(__name__)

MAX_THUMBNAILS = 3000  # on one page, which holds their bytes
MAX_PER_STRIP = 8  # thumbnails in one strip of a report
GROUPS_PAGE_PIXELS = 50_000_000  # in all the pictures on the page of groups
MAX_ENLARGED_SIDE = 560  # pixels, for one of them
HIT_SIDE = 160  # pixels, as in the style sheet of hits.html


def pictures_per_strip(strip_count: int) -> int:
    """Returns how many thumbnails each strip may have, on a page with that many strips."""
    return max(1, min(MAX_PER_STRIP, MAX_THUMBNAILS // strip_count))


def data_uri(data: bytes, format: str = "jpeg") -> str:
    """Returns a URL that holds the image itself."""
    return f"data:image/{format};base64,{base64.b64encode(data).decode()}"


def write_page(
    out: Output, template: str, contents: dict[str, Any], uris: Collection[str], side: int = 96, *, square: bool = True
) -> None:
    """Renders a template with `contents`, and with the thumbnails of the images `uris` in `pictures`."""
    pictures = thumbnails(uris, side, square=square)
    loader = jinja2.PackageLoader("embedstore.analysis")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    html = environment.get_template(template).render(contents, pictures=pictures)
    out.write_page(html.lstrip())


def thumbnails(uris: Collection[str], side: int, *, square: bool) -> dict[str, str]:
    """Returns a data URL for each image that can be read, by its uri, and warns of the others."""
    pictures = {}
    for uri, data in fetch(uris):
        if jpeg := thumbnail(data, side, square=square):
            pictures[uri] = data_uri(jpeg)
    if missing := len(uris) - len(pictures):
        message = "%d of %d images can no longer be read, and are shown by name. %s."
        log.warning(message, missing, len(uris), IF_MOVED)
    return pictures


def write_groups(out: Output, contents: dict[str, Any]) -> None:
    """Writes the page of `discover`. The more pictures it has, the smaller each is, so that the file stays small."""
    galleries = [group["pictured"] for group in contents["groups"]]
    per_group = max(1, (MAX_THUMBNAILS - len(contents["outliers"])) // len(galleries))
    for gallery in galleries:
        del gallery[per_group:]
    uris = {image["uri"] for gallery in [*galleries, contents["outliers"]] for image in gallery}
    side = min(MAX_ENLARGED_SIDE, math.isqrt(GROUPS_PAGE_PIXELS // len(uris)))
    write_page(out, "groups.html", contents, uris, side=side, square=False)


def write_hits(out: Output, titles: Sequence[str], hits: pa.Table) -> None:
    """Writes a page with a titled section for each query. Hits past `MAX_THUMBNAILS` are shown by name."""
    uris = set(hits["uri"].unique()[:MAX_THUMBNAILS].to_pylist())
    contents = {"titles": titles, "hits": hits.to_pylist()}
    has_boxes = "box" in hits.column_names  # a box is drawn on the whole image, so that must not be cropped
    write_page(out, "hits.html", contents, uris, side=HIT_SIDE, square=not has_boxes)
