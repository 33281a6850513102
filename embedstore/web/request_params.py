"""What a request asks for, within the limits. No string of a client's is taken as a path, an address or SQL."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
from flask import abort, request
from PIL import Image

from embedstore.errors import EmbedstoreError
from embedstore.images.decode import open_image
from embedstore.retrieval.queries import Example, Like, Text
from embedstore.vectors import from_column
from embedstore.web.filters import ColumnFilter, filters_of
from embedstore.web.site import Site

MOST_IMAGES, MOST_PIXELS, MOST_HITS, LONGEST_TEXT = 64, 64_000_000, 1000, 1000
MOST_AT_ONCE = 32  # requests that use the model. The server has more threads, which stay free for the others.

Number = TypeVar("Number", int, float)
_turns = threading.Semaphore(MOST_AT_ONCE)


@contextmanager
def turn() -> Iterator[None]:
    if not _turns.acquire(blocking=False):
        abort(503, "The server is busy. Try again in a moment.", retry_after=1)
    try:
        yield
    finally:
        _turns.release()


def value(name: str) -> Any:
    """From a JSON body, a form or the address."""
    body = request.get_json() if request.is_json and request.method == "POST" else {}
    return (body if isinstance(body, dict) else abort(400, "Expected a JSON object.")).get(
        name, request.values.get(name)
    )


def number(name: str, usual: Number, least: Number, most: Number) -> Number:
    with suppress(ValueError):
        if least <= (given := usual if value(name) is None else type(usual)(str(value(name)))) <= most:
            return given
    raise EmbedstoreError(f"{name} must be a {'whole ' * isinstance(usual, int)}number from {least:,} to {most:,}.")


def text(name: str, longest: int = LONGEST_TEXT) -> str:
    if not isinstance(given := value(name) or "", str) or len(given) > longest:
        raise EmbedstoreError(f"{name} must be a text of at most {longest:,} characters.")
    return given


def images() -> list[bytes]:
    if len(files := request.files.getlist("image")) > MOST_IMAGES:
        abort(413, f"A request can have at most {MOST_IMAGES} images.")
    found = [file.read() for file in files]
    if any(_pixels(data) > MOST_PIXELS for data in found):
        abort(413, f"An image can have at most {MOST_PIXELS // 10**6} megapixels.")
    return found


def filters(site: Site) -> list[ColumnFilter]:
    return filters_of(given, site.collection.filterable(site.store.now())) if (given := value("filters")) else []


def hits(site: Site, top_k: int) -> pa.Table | None:
    """For the text `q`, the uploads and the stored image `like` together. None if there is none of them."""
    examples: list[Example] = [*images(), *[Text(text("q"))] * bool(text("q").strip())]
    if like := text("like", 1 << 13):
        rows = site.collection.find("uri", [like]) or abort(404, "That image is not in the store.")
        examples.append(from_column(rows["embedding"])[0])
    if not examples:
        return None
    where = partial(site.collection.selection, tests) if (tests := filters(site)) else None
    return site.searcher.search(Like(examples), top_k, where)


def _pixels(data: bytes) -> float:
    try:
        return math.prod(open_image(data).size)
    except Image.DecompressionBombError:
        return math.inf
    except Exception:  # its row will say what is wrong with it
        return 0
