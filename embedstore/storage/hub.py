"""Hugging Face's repositories. The hub allows 500 API calls in five minutes, so each folder is listed only once."""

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

WAITS, LONGEST_WAIT = 3, 300


class Hub(Remote):
    def __init__(self, scheme: str) -> None:
        super().__init__(scheme)
        self._one_at_a_time, self._is_stale = threading.RLock(), False
        self._folders: set[str] = set()

    def absolute(self, location: str) -> str:
        self._is_stale = True  # a job starts by asking this, and must see the repository as it is now
        return super().absolute(location)

    def is_folder(self, uri: str) -> bool:
        return self._listed(super().is_folder, uri)

    def stat(self, uri: str) -> Entry:
        return self._listed(super().stat, uri)

    def glob(self, pattern: str) -> list[str]:
        return self._patiently(super().glob, pattern)

    def open(self, uri: str) -> BinaryIO:
        return self._listed(super().open, uri)

    def read(self, uri: str, limit: int | None = None) -> bytes:
        self.stat(uri)
        return super().read(uri, limit)

    def _list(self, folder: str, *, deep: bool) -> Iterator[Entry]:
        return self._patiently(super()._list, folder, deep=deep)

    def _listed(self, request: Callable[[str], B], uri: str) -> B:
        """The client answers from the listing of a file's folder if it has one, and otherwise asks about each file."""
        with self._one_at_a_time:
            self._forget()
            folder, _, _ = uri.rpartition("/")
            if folder.count("/") > 2 + uri.startswith(("hf://datasets/", "hf://spaces/")):  # within a repository
                with suppress(OSError):  # which the request meets again
                    self._patiently(self._list_once, folder)
        return self._patiently(request, uri)

    def _list_once(self, folder: str) -> None:
        if folder not in self._folders:
            self.filesystem.ls(folder)
            self._folders.add(folder)

    def _patiently(self, request: Callable[..., B], *arguments: Any, **options: Any) -> B:
        for _ in range(WAITS):
            try:
                return request(*arguments, **options)
            except OSError as error:
                response = getattr(error, "response", getattr(error.__cause__, "response", None))
                if response is None or response.status_code != 429:
                    raise
                limit = parse_ratelimit_headers(response.headers)
                seconds = min(LONGEST_WAIT, limit.reset_in_seconds + 1 if limit else 60)
                log.warning("Hugging Face's rate limit is reached. Waiting %d s.", seconds)
                time.sleep(seconds)
        return request(*arguments, **options)

    def _forget(self) -> None:
        with self._one_at_a_time:
            if self._is_stale:
                self._is_stale, self._folders = False, set()
                super()._forget()
