"""Reads Hugging Face repositories. The hub allows 500 API calls in five minutes, so each folder is listed only once."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from embedstore.storage.interface import B, Entry
from embedstore.storage.remote import Remote

log = logging.getLogger(__name__)

# How many times one request waits for the rate limit to end, before it fails.
MAX_WAITS = 3

# The longest of those waits: the five minutes over which the hub counts calls.
MAX_WAIT_SECONDS = 300

# The wait when the hub does not say when its limit ends.
DEFAULT_WAIT_SECONDS = 60


class Hub(Remote):
    """Implements `Storage` for hf:// addresses. Listings are cached for one job, and rate limits are waited for."""

    def __init__(self, scheme: str) -> None:
        super().__init__(scheme)
        self._listing_lock = threading.RLock()
        self._listed_folders: set[str] = set()
        self._is_stale = False

    def absolute(self, location: str) -> str:
        # A job starts with this call, and must see the repository as it is now.
        self._is_stale = True
        return super().absolute(location)

    def is_folder(self, uri: str) -> bool:
        self._list_parent(uri)
        return _retry_rate_limited(super().is_folder, uri)

    def stat(self, uri: str) -> Entry:
        self._list_parent(uri)
        return _retry_rate_limited(super().stat, uri)

    def glob(self, pattern: str) -> list[str]:
        return _retry_rate_limited(super().glob, pattern)

    def open(self, uri: str) -> BinaryIO:
        self._list_parent(uri)
        return _retry_rate_limited(super().open, uri)

    def read(self, uri: str, limit: int | None = None) -> bytes:
        self.stat(uri)  # which lists the file's folder
        return super().read(uri, limit)

    def _list(self, folder: str, *, recursive: bool) -> Iterator[Entry]:
        return _retry_rate_limited(super()._list, folder, recursive=recursive)

    def _list_parent(self, uri: str) -> None:
        """Lists the folder that holds `uri`, unless that has been done.

        The client answers from the listing of a file's folder if it has one. Otherwise it asks about each file.
        """
        folder, _, _ = uri.rpartition("/")
        # hf://owner/name has three slashes, and hf://datasets/owner/name has four.
        repository_slashes = 4 if uri.startswith(("hf://datasets/", "hf://spaces/")) else 3
        is_in_repository = folder.count("/") >= repository_slashes
        with self._listing_lock:
            self._invalidate_listings()
            if is_in_repository and folder not in self._listed_folders:
                with suppress(OSError):  # the caller's request meets the same fault, and reports it
                    _retry_rate_limited(self.filesystem.ls, folder)
                    self._listed_folders.add(folder)

    def _invalidate_listings(self) -> None:
        """Forgets the cached listings, but only if a new job has started."""
        with self._listing_lock:
            if self._is_stale:
                self._is_stale = False
                self._listed_folders = set()
                super()._invalidate_listings()


def _retry_rate_limited(request: Callable[..., B], *arguments: Any, **options: Any) -> B:
    """Calls `request`. If the hub answers with HTTP 429, waits until its rate limit ends and calls again."""
    for _ in range(MAX_WAITS):
        try:
            return request(*arguments, **options)
        except OSError as error:
            # The hub's error is either this one, or the one that `as_os_errors` wrapped.
            hub_error = error if hasattr(error, "response") else error.__cause__
            response = getattr(hub_error, "response", None)
            if response is None or response.status_code != 429:
                raise
            limit = parse_ratelimit_headers(response.headers)
            seconds = limit.reset_in_seconds + 1 if limit else DEFAULT_WAIT_SECONDS
            seconds = min(seconds, MAX_WAIT_SECONDS)
            log.warning("Hugging Face's rate limit is reached. Waiting %d s.", seconds)
            time.sleep(seconds)
    return request(*arguments, **options)
