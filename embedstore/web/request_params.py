"""Reads what a request asks for, within limits. No string of a client's is taken as a path, an address or SQL."""

import threading
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
from flask import abort, request

from embedstore.errors import EmbedstoreError
from embedstore.retrieval.queries import Example, Like, Text
from embedstore.vectors import from_column
from embedstore.web import limits, visitor
from embedstore.web.filters import ColumnFilter, parse_filters
from embedstore.web.site import Site

MAX_HITS = 1000  # The largest top_k.
MAX_TEXT_LENGTH = 1000  # The characters in a text to search for.
MAX_URI_LENGTH = 1 << 13  # The characters in the uri of a stored image.
MAX_PART_BYTES = 500_000  # In a parameter that is sent as a file. Flask allows a form's field as many.
MAX_MODEL_REQUESTS = limits.MAX_UPLOADS + 16  # That use the model at once. So uploads leave room for searches.

Number = TypeVar("Number", int, float)
_model_slots = threading.Semaphore(MAX_MODEL_REQUESTS)


def model_slot() -> AbstractContextManager[None]:
    """Holds one of the slots for requests that use the model, or answers 503 if none is free."""
    return limits.slot(_model_slots)


def value(name: str) -> Any:
    """Returns a parameter from the JSON body, the form or the address, or None if it is absent."""
    if request.is_json and request.method == "POST":
        body = request.get_json()
        if not isinstance(body, dict):
            abort(400, "Expected a JSON object.")
        if name in body:
            return body[name]
    if name in request.files:  # Generated clients send a JSON part with a file name.
        return _text_of_part(name)
    return request.values.get(name)


def number(name: str, *, default: Number, minimum: Number, maximum: Number) -> Number:
    """Returns a parameter as a number of the same type as `default`."""
    raw = value(name)
    if raw is None:
        return default
    with suppress(ValueError):
        parsed = type(default)(str(raw))
        if minimum <= parsed <= maximum:
            return parsed
    kind = "whole number" if isinstance(default, int) else "number"
    raise EmbedstoreError(f"{name} must be a {kind} from {minimum:,} to {maximum:,}.")


def text(name: str, max_length: int = MAX_TEXT_LENGTH) -> str:
    """Returns a parameter as a string, which is empty if it is absent."""
    raw = value(name) or ""
    if not isinstance(raw, str) or len(raw) > max_length:
        raise EmbedstoreError(f"{name} must be a text of at most {max_length:,} characters.")
    return raw


def strings(name: str) -> list[str]:
    """Returns the strings in a parameter that is a JSON list, and ignores anything else."""
    raw = value(name)
    if not isinstance(raw, list):
        return []
    return [item for item in raw if isinstance(item, str)]


def images() -> list[bytes]:
    """Returns the bytes of the uploaded images."""
    uploads = [file.read() for file in request.files.getlist("image")]
    for upload in uploads:
        limits.check_upload(upload)
    return uploads


def filters(site: Site) -> list[ColumnFilter]:
    """Returns the request's filters, checked against the columns that the visitor may see."""
    raw = value("filters")
    if not raw:
        return []
    columns = site.collection.filterable_columns(site.store.now())
    return parse_filters(raw, visitor.visible_columns(columns))


def stored_image(site: Site, uri: str) -> pa.Table:
    """Returns the store's row for a uri that the client named, or answers 404."""
    rows = site.collection.find("uri", [uri])
    if not len(rows):
        abort(404, "That image is not in the store.")
    return rows


def query(site: Site) -> Like | None:
    """Returns the text `q`, the uploads and the stored image `like` as one query. None if the request has none."""
    examples: list[Example] = [*images()]
    query_text = text("q")
    if query_text.strip():
        examples.append(Text(query_text))
    if like_uri := text("like", MAX_URI_LENGTH):
        row = stored_image(site, like_uri)
        examples.append(from_column(row["embedding"])[0])
    return Like(examples) if examples else None


def run_search(site: Site, top_k: int) -> pa.Table | None:
    """Searches for the request's query among the rows that pass its filters. None if it has no query."""
    like = query(site)
    if like is None:
        return None
    column_filters = filters(site)
    where = partial(site.collection.selection, column_filters) if column_filters else None
    return visitor.visible(site.searcher.search(like, top_k, where))


def _text_of_part(name: str) -> str:
    """Returns the text of a multipart file that stands for a parameter."""
    part = request.files[name]
    part.seek(0)
    data: bytes = part.read(MAX_PART_BYTES + 1)
    if len(data) > MAX_PART_BYTES:
        abort(413, f"{name} can have at most {MAX_PART_BYTES:,} bytes.")
    return data.decode("utf-8-sig")
