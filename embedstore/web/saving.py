"""Labels go to the store's inbox at once, and from there into its parts whenever its lock is free."""

import logging
import threading
from collections.abc import Sequence

from embedstore.errors import EmbedstoreError, Locked, first_line
from embedstore.formats.store.changes import writing
from embedstore.formats.store.inbox import Correction, Inbox, post
from embedstore.formats.store.reader import Store

log = logging.getLogger(__name__)

PAUSE = 3  # seconds without a new label. Rewriting parts any sooner would slow down the refine that follows a batch.


class Saver:
    def __init__(self, store: Store) -> None:
        self._store, self._closing, self._posted = store, threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="saver", daemon=True)

    def save(self, corrections: Sequence[Correction]) -> None:
        post(self._store.root, corrections)
        self._posted.set()
        if not self._thread.ident:
            self._thread.start()

    def close(self) -> None:
        if not self._thread.ident:  # nothing was saved, and perhaps nothing may be
            return
        self._closing.set()
        self._thread.join()
        if not self._merge():
            log.info("The labels are saved. They join the store's Parquet files when the next run writes to it.")

    def _run(self) -> None:
        while not self._closing.wait(PAUSE):
            if self._posted.is_set():
                self._posted.clear()
            else:
                self._merge()

    def _merge(self) -> bool:
        root = self._store.root
        try:
            if Inbox(root):
                with writing(root, Store.open(root).space):
                    pass
        except Locked:
            return False
        except (EmbedstoreError, OSError) as error:
            log.warning("The labels stay in %s/inbox for now: %s", root, first_line(error))
            return False
        return True
