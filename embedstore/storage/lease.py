"""A lock made of S3's conditional writes.

The holder keeps rewriting `.lock`, each time on condition that it is still its own. A contender compares no
clocks: it watches the object, gives up if it changes, and takes it over if it stands still for a whole term.

A holder that was only paused finds out at its next renewal, and it writes nothing on a renewal that is old. That
leaves the one write that it may have had in flight, so files are also read and written on condition of the version
that the holder knows. Of two coordinators, whichever comes second to a file stops there.
"""

import logging
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol, Self

from embedstore.errors import EmbedstoreError, Locked
from embedstore.storage.interface import Entry

log = logging.getLogger(__name__)

TERM = 20.0  # seconds
PAUSE = 1.1  # between two writes of the lock, since R2 and Google Cloud Storage allow a key one a second
RELEASED = b"released "


class ConditionalStorage(Protocol):
    def stat(self, uri: str) -> Entry: ...
    def files_in(self, folder: str) -> list[Entry]: ...

    def put_if(self, uri: str, data: bytes, version: str | None) -> str | None:
        """Write only if the object is still at `version` (None: absent). Returns its new version, or else None."""

    def read_versioned(self, uri: str) -> tuple[str | None, bytes]:
        """An object's bytes with the version that they belong to, or None and nothing."""


class Lease:
    def __init__(self, bucket: ConditionalStorage, root: str, folders: Sequence[str]) -> None:
        self._bucket = bucket
        self._holder = uuid.uuid4().hex.encode()
        self._asked_at = self._written_at = 0.0  # by the wall clock, which goes on while a laptop sleeps
        self._root = root
        self._folders = folders
        self._uri = f"{root}/.lock"
        self._renewing = threading.Lock()
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        self._version = self._wait_until_free()
        self._renew()
        self._files = {uri: version for folder in self._folders for uri, _, version in self._bucket.files_in(folder)}
        self._heartbeat = threading.Thread(target=self._keep_renewing, daemon=True)
        self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._heartbeat.join()
        with suppress(OSError, EmbedstoreError):  # then it runs out instead
            self._renew(RELEASED)

    def read(self, uri: str) -> bytes:
        version, data = self._bucket.read_versioned(uri)
        if version != self._files.get(uri):
            raise Locked(self._root)
        return data

    def publish(self, uri: str, data: bytes | memoryview) -> None:
        if not 0 <= time.time() - self._asked_at < TERM / 4:
            self._renew()
        if not (version := self._bucket.put_if(uri, bytes(data), self._files.get(uri))):
            raise Locked(self._root)
        self._files[uri] = version

    def _wait_until_free(self) -> str | None:
        version, text = self._bucket.read_versioned(self._uri)
        if version and not text.startswith(RELEASED):
            log.info("%s is locked. Watching for up to %.0f s whether its writer is alive.", self._root, TERM)
            for _ in range(20):
                time.sleep(TERM / 20)
                if self._bucket.stat(self._uri)[2] != version:
                    raise Locked(self._root)
        return version

    def _renew(self, state: bytes = b"held ") -> None:
        with self._renewing:
            time.sleep(min(PAUSE, max(0, self._written_at + PAUSE - time.time())))
            text = (
                state + self._holder + b" " + uuid.uuid4().hex.encode()
            )  # fresh bytes, since the ETag is their digest
            asked_at = time.time()
            if not (version := self._bucket.put_if(self._uri, text, self._version)):
                # An earlier renewal may have landed although its answer was lost. Then the lock is still ours.
                current, found = self._bucket.read_versioned(self._uri)
                if self._holder not in found or not (version := self._bucket.put_if(self._uri, text, current)):
                    raise Locked(self._root)
            self._version, self._asked_at, self._written_at = version, asked_at, time.time()

    def _keep_renewing(self) -> None:
        while not self._ended.wait(TERM / 8):
            with suppress(OSError, EmbedstoreError):  # the next `publish` meets the same fault, and reports it
                self._renew()
