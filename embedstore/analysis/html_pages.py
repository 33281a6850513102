"""Self-contained HTML pages, with small pictures of images wherever they are."""

import base64
import logging
from collections.abc import Collection, Sequence
from typing import Any

import jinja2
import pyarrow as pa

from embedstore.formats.outputs import Output
from embedstore.images.decode import thumbnail
from embedstore.sources.fetch import fetch

log = logging.getLogger(__name__)

MOST_THUMBNAILS, MOST_IN_A_ROW = 3000, 8


def pictures_each(strips: int) -> int:
    return max(1, min(MOST_IN_A_ROW, MOST_THUMBNAILS // strips))


def data_uri(data: bytes, format: str = "jpeg") -> str:
    return f"data:image/{format};base64,{base64.b64encode(data).decode()}"


def write_page(
    out: Output, template: str, contents: dict[str, Any], uris: Collection[str], side: int = 96, *, square: bool = True
) -> None:
    """The template finds the images' thumbnails in `pictures`."""
    pictures = {uri: data_uri(jpeg) for uri, data in fetch(uris) if (jpeg := thumbnail(data, side, square=square))}
    if missing := len(uris) - len(pictures):
        log.warning("%d of %d images can no longer be read, and are shown by name.", missing, len(uris))
    loader = jinja2.PackageLoader("embedstore.analysis")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    out.write_page(environment.get_template(template).render(contents, pictures=pictures).lstrip())


def write_groups(out: Output, titles: Sequence[str], groups: Sequence[pa.Table]) -> None:
    numbered = (rows.append_column("query", pa.repeat(n, len(rows))) for n, rows in enumerate(groups))
    write_hits(out, titles, pa.concat_tables(numbered))


def write_hits(out: Output, titles: Sequence[str], hits: pa.Table) -> None:
    """Past MOST_THUMBNAILS, hits are shown by name."""
    uris = set(hits["uri"].unique()[:MOST_THUMBNAILS].to_pylist())
    write_page(
        out,
        "hits.html",
        {"titles": titles, "hits": hits.to_pylist()},
        uris,
        side=160,
        square="box" not in hits.column_names,
    )
