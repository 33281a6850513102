"""Writes labels to the store's history at once, and folds them into its parts whenever its lock is free."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.change import About, Change
from embedstore.formats.store.folding import fold_if_unlocked
from embedstore.formats.store.history import changes_after
from embedstore.formats.store.labelling import Offers, set_labels
from embedstore.formats.store.labels import Rule
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.undo import commit_undo

log = logging.getLogger(__name__)

# Parts are rewritten after this long without a new label. Any sooner would slow down the refine that follows a batch.
QUIET_SECONDS = 3
COMMAND = "page"  # What the history calls the changes that are made here.


class LabelSaver:
    """Commits labels, and runs a background thread that folds them in once the user pauses.

    That thread then calls `warm_up` to read the rewritten parts, with an event that tells it to stop.
    """

    def __init__(self, store: Snapshot, warm_up: Callable[[threading.Event], None]) -> None:
        self._store = store
        self._warm_up = warm_up
        self._closing = threading.Event()
        self._recently_saved = threading.Event()
        self._thread = threading.Thread(target=self._fold_when_quiet, name="saver", daemon=True)

    def save(self, store: Snapshot, offers: Offers, detail: str = "") -> Change | None:
        """Commits labels for the snapshot's question. Returns the change, or None if the rows had those labels."""
        about = About(COMMAND, detail)
        set_labels(store, offers, Rule.ALWAYS, about)
        self._fold_later()
        changes = changes_after(store.root, store.log.number)
        return next((change for change in changes if change.about == about), None)

    def undo(self, change: Change) -> tuple[int, int]:
        """Takes a change back. Returns the number of images that this changed, and of labels that had changed again."""
        counts = commit_undo(self._store.now(), change)
        self._fold_later()
        return counts

    def close(self) -> None:
        """Stops the thread, and tries once more to fold the labels in."""
        if not self._has_started():  # Nothing was saved, and the store may be read-only.
            return
        self._closing.set()
        self._thread.join()
        if not fold_if_unlocked(self._store.root):
            log.info("The labels are saved. They join the store's Parquet files when the next run writes to it.")

    def _fold_later(self) -> None:
        """Tells the thread of a new change. The first call starts it."""
        self._recently_saved.set()
        if not self._has_started():
            self._thread.start()

    def _has_started(self) -> bool:
        return self._thread.ident is not None

    def _fold_when_quiet(self) -> None:
        has_unfolded_labels = False
        while not self._closing.wait(QUIET_SECONDS):
            if self._recently_saved.is_set():
                self._recently_saved.clear()
                has_unfolded_labels = True
            elif has_unfolded_labels and fold_if_unlocked(self._store.root):
                has_unfolded_labels = False
                with suppress(EmbedstoreError, OSError):  # A request that needs the part will report it.
                    self._warm_up(self._closing)
