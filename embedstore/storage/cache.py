"""Results that are slow to make and safe to lose, in one SQLite file for each purpose."""

import hashlib
import logging
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("EMBEDSTORE_CACHE") or shared / "embedstore")


def cache_path(purpose: str, key: str) -> Path:
    """A place of its own in the cache for any text, such as a uri."""
    return cache_folder() / purpose / hashlib.sha256(key.encode()).hexdigest()[:32]


class Cache:
    """Text keys to bytes. A cache that cannot be opened or written acts as an empty one."""

    def __init__(self, name: str) -> None:
        self._path = cache_folder() / f"{name}.sqlite"

    def get(self, keys: Iterable[str]) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        with self._forgiving(), closing(self._connect()) as db:
            for key in keys:
                found.update(db.execute("SELECT key, value FROM cache WHERE key = ?", [key]))
        return found

    def put(self, values: Mapping[str, bytes]) -> None:
        with self._forgiving(), closing(self._connect()) as db, db:
            db.executemany("INSERT OR REPLACE INTO cache VALUES (?, ?)", values.items())

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        db = sqlite3.connect(self._path, timeout=30)
        db.execute("CREATE TABLE IF NOT EXISTS cache (key TEXT PRIMARY KEY, value BLOB)")
        return db

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            log.warning("Going on without the cache %s: %s", self._path, error)
