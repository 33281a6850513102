"""Writes labels to the store's history at once, and folds them into its parts whenever its lock is free."""

import logging
import threading

from embedstore.formats.store.change import About
from embedstore.formats.store.folding import fold_if_unlocked
from embedstore.formats.store.labelling import Offers, set_labels
from embedstore.formats.store.labels import Rule
from embedstore.formats.store.reader import Store

log = logging.getLogger(__name__)

# Parts are rewritten after this long without a new label. Any sooner would slow down the refine that follows a batch.
QUIET_SECONDS = 3


class LabelSaver:
    """Commits labels, and runs a background thread that folds them in once the user pauses."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._closing = threading.Event()
        self._recently_saved = threading.Event()
        self._thread = threading.Thread(target=self._fold_when_quiet, name="saver", daemon=True)

    def save(self, offers: Offers) -> None:
        """Commits the labels to the history. The first call starts the thread."""
        set_labels(self._store.now(), offers, Rule.ALWAYS, About("page"))
        self._recently_saved.set()
        if not self._has_started():
            self._thread.start()

    def close(self) -> None:
        """Stops the thread, and tries once more to fold the labels in."""
        if not self._has_started():  # Nothing was saved, and the store may be read-only.
            return
        self._closing.set()
        self._thread.join()
        if not fold_if_unlocked(self._store.root):
            log.info("The labels are saved. They join the store's Parquet files when the next run writes to it.")

    def _has_started(self) -> bool:
        return self._thread.ident is not None

    def _fold_when_quiet(self) -> None:
        while not self._closing.wait(QUIET_SECONDS):
            if self._recently_saved.is_set():
                self._recently_saved.clear()
            else:
                fold_if_unlocked(self._store.root)
