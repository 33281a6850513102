"""Stored images as JPEGs for the page. A file's own bytes are never served, whatever its format."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from embedstore.images.decode import thumbnail
from embedstore.sources.fetch import fetch


class Pictures:
    def __init__(self) -> None:
        self._reader = ThreadPoolExecutor(1, "pictures")
        self._expected: dict[str, Future[dict[str, bytes]]] = {}

    def expect(self, uris: Sequence[str]) -> None:
        """A screenful is read together, so that an archive is gone through once and not once for each image."""
        self._expected = dict.fromkeys(uris, self._reader.submit(dict, fetch(uris)))

    def jpeg(self, uri: str, side: int) -> bytes | None:
        """The whole image, in about side x side pixels. None if it can no longer be read."""
        found = batch.result() if (batch := self._expected.get(uri)) else dict(fetch([uri]))
        return thumbnail(found.get(uri, b""), side)
