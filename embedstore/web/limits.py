"""Bounds the memory and the threads that requests' bodies take, however many arrive together."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from flask import Flask, abort, g, request

from embedstore.images.memory import DECODING_BYTES, footprint
from embedstore.threads import Budget

MAX_BODY_BYTES = 64 << 20
MAX_TEXT_BODY_BYTES = 4 << 20  # Of JSON or a plain form, which may take thirty times as much once it is parsed.
SMALL_BODY_BYTES = 1 << 16  # A body of up to this size is parsed without waiting.
MAX_IMAGES = 64  # The uploads in one request.
MAX_IMAGES_IN_FLIGHT = 256  # In all requests. Each is held at the model's size until its batch has run.
MAX_PIXELS = 64_000_000  # In one upload.
MAX_SIDE = 65_535  # Resizing takes memory for each row and column too.
MAX_UPLOADS = 32  # The requests with images or a large body that run or wait at once. Each holds a thread.


class BodyLimits:
    """Makes each request wait until there is memory for its body, and holds that until it is answered."""

    def __init__(self, app: Flask) -> None:
        self._slots = threading.Semaphore(MAX_UPLOADS)
        self._multipart_bytes = Budget(MAX_BODY_BYTES)
        self._text_bytes = Budget(MAX_TEXT_BODY_BYTES)
        self._images = Budget(MAX_IMAGES_IN_FLIGHT)
        app.before_request(self._reserve)
        app.teardown_request(self._release)

    def _reserve(self) -> None:
        """Takes what the request needs. All take it in this order, so no two wait for each other."""
        held = g.reserved = ExitStack()
        length = request.content_length or 0
        is_multipart = request.mimetype == "multipart/form-data"
        if not is_multipart and length > MAX_TEXT_BODY_BYTES:
            abort(413, f"A body that is not multipart can have at most {MAX_TEXT_BODY_BYTES >> 20} MB.")

        is_large = length > SMALL_BODY_BYTES
        if is_multipart and (is_large or "image" in request.files):
            held.enter_context(slot(self._slots))
        if is_large:
            budget = self._multipart_bytes if is_multipart else self._text_bytes
            held.enter_context(budget.holding(length))

        image_count = len(request.files.getlist("image"))
        if image_count > MAX_IMAGES:
            abort(413, f"A request can have at most {MAX_IMAGES} images.")
        if image_count:
            held.enter_context(self._images.holding(image_count))

    def _release(self, _: BaseException | None) -> None:
        if held := g.pop("reserved", None):
            held.close()


@contextmanager
def slot(slots: threading.Semaphore) -> Iterator[None]:
    """Holds one of the slots, or answers 503 if none is free."""
    if not slots.acquire(blocking=False):
        abort(503, "The server is busy. Try again in a moment.", retry_after=1)
    try:
        yield
    finally:
        slots.release()


def check_upload(data: bytes) -> None:
    """Answers 413 for an image that would take too much memory to decode."""
    image = footprint(data)
    if image.pixels > MAX_PIXELS or max(image.width, image.height) > MAX_SIDE:
        abort(413, f"An image can have at most {MAX_PIXELS // 10**6} megapixels, and {MAX_SIDE:,} along a side.")
    room = DECODING_BYTES - len(data)
    if image.memory > room:
        megapixels = room / image.bytes_per_pixel / 10**6
        abort(413, f"An image of this format and depth can have about {megapixels:.3g} megapixels. Send a JPEG.")
