"""Locks a folder in a bucket, by means of S3's conditional writes.

The holder keeps rewriting the object `.lock`, each time on condition that nobody else has written it since. A
contender compares no clocks. It watches the object, gives up if it changes, and takes it over if it stays the same for
a whole term.

A holder that was only paused finds out at its next renewal, and it renews before a write if its last renewal is old.
That leaves the one write that it may have had in flight. So files are also read and written on condition that they
have the version that the holder knows. Of two coordinators, the one that reaches a file second stops there.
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

# How long the lock must stay unchanged before a contender takes its holder for dead.
TERM_SECONDS = 20.0

# How often in a term the holder rewrites the lock.
RENEWALS_PER_TERM = 8

# How often in a term a contender looks at the lock.
CHECKS_PER_TERM = 20

# The holder renews before it writes a file, if its last renewal is older than this share of a term.
MAX_RENEWAL_AGE = 0.25

# The time between two writes of the lock. R2 and Google Cloud Storage allow one write a second to each key.
MIN_WRITE_INTERVAL_SECONDS = 1.1

# The text of the lock starts with one of these.
HELD = b"held "
RELEASED = b"released "


class ConditionalStorage(Protocol):
    """Defines what a lease needs from a bucket."""

    def stat(self, uri: str) -> Entry: ...
    def files_in(self, folder: str) -> list[Entry]: ...

    def put_if(self, uri: str, data: bytes, version: str | None) -> str | None:
        """Writes an object only if it is still at `version`, where None means that it must not exist.

        Returns its new version, or None if the condition failed.
        """

    def read_versioned(self, uri: str) -> tuple[str | None, bytes]:
        """Returns an object's version and the bytes of that version, or `(None, b"")` if it does not exist."""


class Lease:
    """Implements `Lock` on a bucket. It is held, and renewed by a thread, for the length of a `with` block."""

    def __init__(self, bucket: ConditionalStorage, root: str, folders: Sequence[str]) -> None:
        self._bucket = bucket
        self._root = root
        self._folders = folders
        self._lock_uri = f"{root}/.lock"
        self._holder_id = uuid.uuid4().hex.encode()
        self._lock_version: str | None = None
        self._file_versions: dict[str, str] = {}  # by uri
        # These two are read from the wall clock, which goes on while a laptop sleeps.
        self._renewal_started_at = 0.0
        self._renewal_ended_at = 0.0
        self._renewal_mutex = threading.Lock()
        self._stop_renewing = threading.Event()

    def __enter__(self) -> Self:
        self._lock_version = self._wait_until_free()
        self._renew()
        for folder in self._folders:
            for uri, _, version in self._bucket.files_in(folder):
                self._file_versions[uri] = version
        self._heartbeat = threading.Thread(target=self._keep_renewing, daemon=True)
        self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_renewing.set()
        self._heartbeat.join()
        with suppress(OSError, EmbedstoreError):  # a lease that cannot be released expires instead
            self._renew(RELEASED)

    def read(self, uri: str) -> bytes:
        """Returns a file's bytes. Raises `Locked` if another run has written the file."""
        version, data = self._bucket.read_versioned(uri)
        if version != self._file_versions.get(uri):
            raise Locked(self._root)
        return data

    def publish(self, uri: str, data: bytes | memoryview) -> None:
        """Replaces or creates a file. Raises `Locked` if another run has taken the lock or written the file."""
        age = time.time() - self._renewal_started_at  # negative if the clock was set back
        if age < 0 or age >= MAX_RENEWAL_AGE * TERM_SECONDS:
            self._renew()
        version = self._bucket.put_if(uri, bytes(data), self._file_versions.get(uri))
        if not version:
            raise Locked(self._root)
        self._file_versions[uri] = version

    def _wait_until_free(self) -> str | None:
        """Returns the version of a lock that is missing, released or expired. Raises `Locked` if it is in use."""
        version, text = self._bucket.read_versioned(self._lock_uri)
        if not version or text.startswith(RELEASED):
            return version

        log.info("%s is locked. Watching for up to %.0f s whether its writer is alive.", self._root, TERM_SECONDS)
        for _ in range(CHECKS_PER_TERM):
            time.sleep(TERM_SECONDS / CHECKS_PER_TERM)
            _, _, current_version = self._bucket.stat(self._lock_uri)
            if current_version != version:
                raise Locked(self._root)
        return version

    def _renew(self, state: bytes = HELD) -> None:
        """Rewrites the lock, as soon as the bucket allows another write to it."""
        with self._renewal_mutex:
            remaining = self._renewal_ended_at + MIN_WRITE_INTERVAL_SECONDS - time.time()
            time.sleep(min(max(remaining, 0), MIN_WRITE_INTERVAL_SECONDS))

            # An ETag is a digest of the object, so each renewal needs new bytes to get a new version.
            nonce = uuid.uuid4().hex.encode()
            started_at = time.time()
            self._lock_version = self._write_lock(state + self._holder_id + b" " + nonce)
            self._renewal_started_at = started_at
            self._renewal_ended_at = time.time()

    def _write_lock(self, text: bytes) -> str:
        """Writes the lock and returns its new version. Raises `Locked` if another run has taken it."""
        if version := self._bucket.put_if(self._lock_uri, text, self._lock_version):
            return version

        # An earlier renewal may have been stored although its response was lost. Then the lock is still ours.
        current_version, current_text = self._bucket.read_versioned(self._lock_uri)
        if self._holder_id not in current_text:
            raise Locked(self._root)
        version = self._bucket.put_if(self._lock_uri, text, current_version)
        if not version:
            raise Locked(self._root)
        return version

    def _keep_renewing(self) -> None:
        while not self._stop_renewing.wait(TERM_SECONDS / RENEWALS_PER_TERM):
            with suppress(OSError, EmbedstoreError):  # the next `publish` meets the same fault, and reports it
                self._renew()
