"""Stored images as JPEGs for the pages. A file's own bytes are never served, whatever its format."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import pyarrow as pa

from embedstore.cores import usable_cores
from embedstore.images.decode import thumbnail
from embedstore.sources.fetch import container_of, fetch, recall_credentials

MOST_KNOWN = 100_000


class Pictures:
    def __init__(self) -> None:
        self.known: set[str] = set()  # uris that were rows of the store a moment ago
        self._reader, self._decoding = ThreadPoolExecutor(1, "pictures"), threading.Semaphore(usable_cores())
        self._expected: dict[str, Future[dict[str, bytes]]] = {}
        self._recall = cache(lambda source: recall_credentials([source]))

    def expect(self, rows: pa.Table) -> None:
        """A screenful is read together, so that an archive is gone through once and not once for each image."""
        uris = rows["uri"].to_pylist()
        self.known = {*uris, *(self.known if len(self.known) < MOST_KNOWN else ())}
        for uri, source in zip(uris, rows["source"].to_pylist(), strict=True):
            if uri.startswith("http"):
                self._recall(source)
        if len(members := list(filter(container_of, uris))) > 1:
            self._expected = dict.fromkeys(members, self._reader.submit(dict, fetch(members)))

    def jpeg(self, uri: str, side: int) -> bytes | None:
        """The whole image, in about side x side pixels. None if it can no longer be read."""
        found = batch.result() if (batch := self._expected.get(uri)) else dict(fetch([uri]))
        with self._decoding:
            return thumbnail(found.get(uri, b""), side)
