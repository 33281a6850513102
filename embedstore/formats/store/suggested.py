"""`STORE/suggested/`: the images that were picked for labelling, and so are no random sample for `calibrate`.

Each pick is a small file of its own, so it needs no lock. For a store that cannot be written, it goes into the cache.
"""

import json
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.reader import Store
from embedstore.storage.cache import cache_path
from embedstore.storage.locations import storage_for


def note_suggested(store: Store, content_hashes: Iterable[str]) -> bool:
    """False if the store itself could not keep the note."""
    own, cached = _folders(store)
    new = set(content_hashes) - _noted(own)
    try:
        if new:
            _write(own, new)
    except EmbedstoreError:
        with suppress(EmbedstoreError):
            _write(cached, new)
        return False
    return True


def suggested(store: Store) -> set[str]:
    """The content hashes of the images that have been picked."""
    own, cached = _folders(store)
    return _noted(own) | _noted(cached)


def _folders(store: Store) -> tuple[str, str]:
    return f"{store.root}/suggested", str(cache_path("suggested", store.root))


def _write(folder: str, content_hashes: set[str]) -> None:
    with storage_for(folder).writing(f"{folder}/{time.time_ns():020}-{uuid.uuid4().hex}.json") as file:
        file.write(json.dumps(sorted(content_hashes)).encode())


def _noted(folder: str) -> set[str]:
    storage = storage_for(folder)
    files = (file for file, _, _ in storage.files_in(folder) if file.endswith(".json"))
    return {content_hash for file in files for content_hash in json.loads(storage.read(file))}
