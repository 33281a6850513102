"""Labels go to the store's history at once, and from there into its parts whenever its lock is free."""

import logging
import threading

from embedstore.formats.store.change import About
from embedstore.formats.store.folding import fold_if_free
from embedstore.formats.store.labelling import Offers, set_labels
from embedstore.formats.store.labels import Rule
from embedstore.formats.store.reader import Store

log = logging.getLogger(__name__)

PAUSE = 3  # seconds without a new label. Rewriting parts any sooner would slow down the refine that follows a batch.


class Saver:
    def __init__(self, store: Store) -> None:
        self._store, self._closing, self._posted = store, threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="saver", daemon=True)

    def save(self, offers: Offers) -> None:
        set_labels(self._store.now(), offers, Rule.ALWAYS, About("page"))
        self._posted.set()
        if not self._thread.ident:
            self._thread.start()

    def close(self) -> None:
        if not self._thread.ident:  # nothing was saved, and perhaps nothing may be
            return
        self._closing.set()
        self._thread.join()
        if not fold_if_free(self._store.root):
            log.info("The labels are saved. They join the store's Parquet files when the next run writes to it.")

    def _run(self) -> None:
        while not self._closing.wait(PAUSE):
            if self._posted.is_set():
                self._posted.clear()
            else:
                fold_if_free(self._store.root)
