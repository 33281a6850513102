"""`STORE/history/`: the changes, numbered from 1, and how far they have been folded into the parts.

A change is committed by creating the file with the next number, which only one writer can do. That needs no lock, so
the page can save a label while an encode is running. Whoever holds the store's lock folds the new changes in.
"""

import json
import re
import threading
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from embedstore.formats.legacy import store as legacy
from embedstore.formats.store.change import Change
from embedstore.storage.locations import storage_for

# A change is deleted once it is older than KEPT_FOR and is not among the latest KEPT_CHANGES.
KEPT_FOR = timedelta(days=90)
KEPT_CHANGES = 1000

MAX_CACHED_CHANGES = 4096  # changes whose footer stays in memory


@dataclass
class State:
    """`history/state.json`: what each holder of the store's lock hands on to the next."""

    is_migrated: bool = False  # nothing in the store is still in an earlier release's form
    folded: int = 0  # the parts and `metadata/` show every change up to this one
    dropped: list[str] = field(default_factory=list)  # columns that no source may bring back, in lower case
    manifests: dict[str, list[str | int]] = field(default_factory=dict)  # uri -> its stamp and rows when last joined
    links_checked: dict[str, str] = field(default_factory=dict)  # source -> when its web addresses were asked about
    video: bool = False  # what --video, --fps and --pages were last set to
    fps: float | None = None
    pages: bool = False
    fragment_kinds: list[str] = field(default_factory=list)  # the kinds of fragment that the store has been given
    last_run: str = "1970-01-01T00:00:00+00:00"  # when encode-images last ran to its end
    reunited: str = ""  # a digest of the store's listing when departed work was last matched with its rows

    @classmethod
    def read(cls, root: str) -> "State":
        """Reads a store's state. If it has none, the state starts from an earlier release's notes, if any."""
        try:
            return cls(**json.loads(storage_for(root).read(state_file(root))))
        except FileNotFoundError:
            return cls(dropped=legacy.dropped_columns(root), manifests=legacy.joined_manifests(root))

    @property
    def last_run_time(self) -> datetime:
        return datetime.fromisoformat(self.last_run)

    def serialised(self) -> bytes:
        return json.dumps(asdict(self)).encode()


class Log:
    """The changes as one snapshot of the store sees them."""

    def __init__(self, root: str, folded: int) -> None:
        self._root = root
        self.pending = changes_after(root, folded)  # committed, but the files may or may not show them yet
        self.number = folded + len(self.pending)  # of the latest change in the snapshot
        self._later: list[Change] = []
        self._lock = threading.Lock()

    def later(self) -> list[Change]:
        """Returns the changes since the snapshot. Call it after reading a file, which may show any of them."""
        with self._lock:
            self._later += changes_after(self._root, self.number + len(self._later))
            return list(self._later)

    def affecting(self, sheet: str, columns: Collection[str]) -> list[Change]:
        """Returns the pending changes that affect these columns of a sheet."""
        return [change for change in self.pending if change.affects(sheet, columns)]


def state_file(root: str) -> str:
    return f"{root}/history/state.json"


def change_file(root: str, number: int) -> str:
    return f"{root}/history/{number:08}.parquet"


def changes_after(root: str, number: int) -> list[Change]:
    """Returns the changes after this number. Trying each next number is quicker than listing the whole history."""
    changes: list[Change] = []
    while True:
        number += 1
        try:
            file, size, version = storage_for(root).stat(change_file(root, number))
            changes.append(_open_change(number, file, size, version))
        except (FileNotFoundError, NotADirectoryError):
            return changes


def kept_changes(root: str) -> list[Change]:
    """Returns every change that has not been deleted, oldest first."""
    changes = []
    for file, size, version in storage_for(root).files_in(f"{root}/history"):
        if match := re.search(r"/(\d{8,})\.parquet$", file):
            changes.append(_open_change(int(match[1]), file, size, version))
    return changes


def delete_old_changes(root: str, folded: int) -> None:
    """Deletes changes from the oldest on, up to the first that must be kept."""
    if folded <= KEPT_CHANGES:
        return
    storage = storage_for(root)
    last_deletable = change_file(root, folded - KEPT_CHANGES)
    for file, _, _ in storage.files_in(f"{root}/history"):
        if file > last_deletable:  # the names sort by number
            return
        committed = datetime.fromisoformat(Change(0, file).about.time)
        if committed > datetime.now(UTC) - KEPT_FOR:
            return
        storage.remove(file)


@lru_cache(MAX_CACHED_CHANGES)
def _open_change(number: int, file: str, _size: int, _version: str) -> Change:
    """Opens a change. The size and version are part of the cache's key, so a replaced file is read again."""
    return Change(number, file)
