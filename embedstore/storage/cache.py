"""Keeps results that are slow to make and safe to lose, in one SQLite file for each purpose."""

import hashlib
import logging
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    """Returns $EMBEDSTORE_CACHE, or else the folder `embedstore` in the user's cache."""
    if folder := os.environ.get("EMBEDSTORE_CACHE"):
        return Path(folder)
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(user_cache, "embedstore")


def cache_path(purpose: str, key: str) -> Path:
    """Returns the path in the cache that belongs to `key`, which can be any text, such as a uri."""
    digest = hashlib.sha256(key.encode()).hexdigest()
    return cache_folder() / purpose / digest[:32]


class Cache:
    """Maps text keys to bytes, on disk. A cache that cannot be opened or written acts as an empty one."""

    def __init__(self, name: str) -> None:
        self._path = cache_folder() / f"{name}.sqlite"

    def get(self, keys: Iterable[str]) -> dict[str, bytes]:
        """Returns the value of each key that is in the cache. Other keys are left out."""
        values: dict[str, bytes] = {}
        with self._warn_on_failure(), closing(self._connect()) as db:
            for key in keys:
                values.update(db.execute("SELECT key, value FROM cache WHERE key = ?", [key]))
        return values

    def put(self, values: Mapping[str, bytes]) -> None:
        """Stores the values in one transaction."""
        with self._warn_on_failure(), closing(self._connect()) as db:
            db.executemany("INSERT OR REPLACE INTO cache VALUES (?, ?)", values.items())
            db.commit()

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        db = sqlite3.connect(self._path, timeout=30)
        db.execute("CREATE TABLE IF NOT EXISTS cache (key TEXT PRIMARY KEY, value BLOB)")
        return db

    @contextmanager
    def _warn_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            log.warning("Going on without the cache %s: %s", self._path, error)
