"""Stored images as JPEGs for the pages. A file's own bytes are never served, whatever its format."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import pyarrow as pa

from embedstore.formats.store.reader import Store
from embedstore.images.decode import thumbnail
from embedstore.resources import usable_cores
from embedstore.sources.fetch import container_of, fetch, recall_credentials

MOST_KNOWN = 100_000


class Pictures:
    def __init__(self, store: Store) -> None:
        self._store, self._files, self._known = store, store.files, set[str]()
        self._reader, self._decoding = ThreadPoolExecutor(1, "pictures"), threading.Semaphore(usable_cores())
        self._expected: dict[str, Future[dict[str, bytes]]] = {}
        self._recall = cache(lambda source: recall_credentials([source]))

    def expect(self, rows: pa.Table) -> None:
        """A screenful is read together, so that an archive is gone through once and not once for each image."""
        uris = rows["uri"].to_pylist()
        is_good = self._files == (files := self._store.now().files) and len(self._known) < MOST_KNOWN
        self._known, self._files = {*uris, *(self._known if is_good else ())}, files
        for uri, source in zip(uris, rows["source"].to_pylist(), strict=True):
            if uri.startswith("http"):
                self._recall(source)
        if len(members := list(filter(container_of, uris))) > 1:
            self._expected = dict.fromkeys(members, self._reader.submit(dict, fetch(members)))

    def knows(self, uri: str) -> bool:
        """Whether it was a row when it was expected, and no part has changed since."""
        return uri in self._known and self._files == self._store.now().files

    def jpeg(self, uri: str, side: int) -> bytes | None:
        """The whole image, in about side x side pixels. None if it can no longer be read."""
        found = batch.result() if (batch := self._expected.get(uri)) else dict(fetch([uri]))
        with self._decoding:
            return thumbnail(found.get(uri, b""), side)
