"""`STORE/suggested/`: the images that were picked for labelling, and so are no random sample for `calibrate`.

Each pick is a small file of its own, so it needs no lock. For a store that cannot be written, it goes into the cache.
"""

import json
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.reader import Snapshot
from embedstore.storage.cache import cache_path
from embedstore.storage.locations import storage_for


def note_suggested(store: Snapshot, content_hashes: Iterable[str]) -> bool:
    """Notes that these images were picked. Returns False if the store itself could not keep the note."""
    store_folder, cache_folder = _note_folders(store)
    new_hashes = set(content_hashes) - _read_notes(store_folder)
    if not new_hashes:
        return True
    try:
        _write_note(store_folder, new_hashes)
    except EmbedstoreError:
        with suppress(EmbedstoreError):
            _write_note(cache_folder, new_hashes)
        return False
    return True


def suggested(store: Snapshot) -> set[str]:
    """Returns the content hashes of the images that have been picked."""
    store_folder, cache_folder = _note_folders(store)
    return _read_notes(store_folder) | _read_notes(cache_folder)


def _note_folders(store: Snapshot) -> tuple[str, str]:
    """Returns the folder of notes in the store, and its stand-in in the cache."""
    return f"{store.root}/suggested", str(cache_path("suggested", store.root))


def _write_note(folder: str, content_hashes: set[str]) -> None:
    file = f"{folder}/{time.time_ns():020}-{uuid.uuid4().hex}.json"
    with storage_for(folder).writing(file) as stream:
        stream.write(json.dumps(sorted(content_hashes)).encode())


def _read_notes(folder: str) -> set[str]:
    storage = storage_for(folder)
    content_hashes: set[str] = set()
    for file, _, _ in storage.files_in(folder):
        if file.endswith(".json"):
            content_hashes.update(json.loads(storage.read(file)))
    return content_hashes
