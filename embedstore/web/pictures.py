"""Renders stored images as JPEGs for the pages. A file's own bytes are never served, whatever its format."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import pyarrow as pa

from embedstore.formats.store.reader import Snapshot
from embedstore.images.decode import thumbnail
from embedstore.images.memory import DecodingBudget
from embedstore.sources.fetch import container_of, fetch, recall_credentials

MAX_KNOWN_URIS = 100_000  # Beyond this many, they are forgotten and looked up in the store again.


class Pictures:
    """Makes thumbnails, and remembers which uris are rows of the store, since only those may be read."""

    def __init__(self, store: Snapshot) -> None:
        self._store = store
        self._known_uris: set[str] = set()
        self._known_for_parts = store.files  # The versions of the parts when those uris were rows.
        self._archive_reader = ThreadPoolExecutor(1, "pictures")
        self._prefetched: dict[str, Future[dict[str, bytes]]] = {}  # by uri: the batch that has its bytes
        self._decoding = DecodingBudget()  # apart from the model's, so that no picture waits for an upload
        self._recall_credentials = cache(lambda source: recall_credentials([source]))

    def prefetch(self, rows: pa.Table) -> None:
        """Notes that these rows are about to be shown, and starts to read those that lie in archives.

        A screenful is read together, so that an archive is gone through once and not once for each image.
        """
        uris = rows["uri"].to_pylist()
        parts = self._store.now().files
        known_uris = set(uris)
        if parts == self._known_for_parts and len(self._known_uris) < MAX_KNOWN_URIS:
            known_uris |= self._known_uris
        self._known_uris = known_uris
        self._known_for_parts = parts

        for uri, source in zip(uris, rows["source"].to_pylist(), strict=True):
            if uri.startswith("http"):
                self._recall_credentials(source)
        members = [uri for uri in uris if container_of(uri)]
        if len(members) > 1:
            batch = self._archive_reader.submit(dict, fetch(members))
            self._prefetched = dict.fromkeys(members, batch)

    def is_known(self, uri: str) -> bool:
        """Says whether the uri was among the prefetched rows, and no part has changed since."""
        return uri in self._known_uris and self._known_for_parts == self._store.now().files

    def jpeg(self, uri: str, side: int) -> bytes | None:
        """Returns the whole image in about side x side pixels, or None if it can no longer be read."""
        batch = self._prefetched.get(uri)
        bytes_by_uri = batch.result() if batch else dict(fetch([uri]))
        data = bytes_by_uri.get(uri, b"")
        with self._decoding.room_for(data):
            return thumbnail(data, side)
