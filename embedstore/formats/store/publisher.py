"""Serialising and syncing a file take as long as gathering the next, and need no GIL, so they get a thread."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import pyarrow as pa

from embedstore.storage.interface import Lock
from embedstore.tables.parquet import serialise

IN_FLIGHT = 3


class Publisher:
    """Files appear in the order given, and none after one that failed: a crash leaves what it would without this."""

    def __init__(self, lock: Lock) -> None:
        self._lock = lock
        self._thread = ThreadPoolExecutor(1, "publish")
        self._writes: deque[tuple[str, Future[None]]] = deque()
        self._failure: BaseException | None = None

    def publish(self, uri: str, table: pa.Table) -> None:
        self.wait(leaving=IN_FLIGHT - 1)
        self._writes.append((uri, self._thread.submit(self._write, uri, table)))

    def wait(self, leaving: int = 0) -> None:
        while len(self._writes) > leaving:
            _, oldest = self._writes[0]
            oldest.result()
            self._writes.popleft()
        if self._failure:
            raise self._failure

    def wait_for(self, uri: str) -> None:
        """Waits only if that file is about to change."""
        if any(uri == waiting for waiting, _ in self._writes):
            self.wait()

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()

    def _write(self, uri: str, table: pa.Table) -> None:
        if not self._failure:
            try:
                self._lock.publish(uri, serialise(table))
            except BaseException as error:
                self._failure = error
