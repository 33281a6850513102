"""Self-contained HTML pages."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

import jinja2
import pyarrow as pa

from embedstore.analysis.thumbnails import thumbnails
from embedstore.errors import EmbedstoreError
from embedstore.files.locations import Location, absolute, storage_for

log = logging.getLogger(__name__)

MOST_THUMBNAILS, MOST_IN_A_ROW = 3000, 8


def pictures_each(strips: int) -> int:
    return max(1, min(MOST_IN_A_ROW, MOST_THUMBNAILS // strips))


def check_page_name(out: Location) -> None:
    if not str(out).lower().endswith((".html", ".htm")):
        raise EmbedstoreError(f"{out} would be a web page, and is not named like one. End its name in .html.")


def write_page(out: Location, template: str, contents: dict[str, Any], uris: Collection[str], side: int = 96) -> None:
    """The template finds the images' thumbnails in `pictures`."""
    if missing := len(uris) - len(pictures := thumbnails(uris, side)):
        log.warning("%d of %d images can no longer be read, and are shown by name.", missing, len(uris))
    loader = jinja2.PackageLoader("embedstore.analysis")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    with storage_for(file := absolute(out)).writing(file) as page:
        page.write(environment.get_template(template).render(contents, pictures=pictures).lstrip().encode())


def write_hits(out: Location, titles: Sequence[str], hits: pa.Table) -> None:
    """Past MOST_THUMBNAILS, hits are shown by name."""
    uris = set(hits["uri"].unique()[:MOST_THUMBNAILS].to_pylist())
    write_page(out, "hits.html", {"titles": titles, "hits": hits.to_pylist()}, uris, side=160)
