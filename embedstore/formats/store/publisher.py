"""Writes a store's files on a thread.

Serialising and syncing a file take as long as gathering the next one, and do not need the GIL.
"""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import pyarrow as pa

from embedstore.storage.interface import Lock
from embedstore.tables.parquet import parse_parquet, serialise

MAX_IN_FLIGHT = 3  # tables that may wait in memory to be written


class Publisher:
    """A queue of files to write.

    Files appear in the order given, and none after one that failed. So a crash leaves what it would without a thread.
    """

    def __init__(self, lock: Lock) -> None:
        self._lock = lock
        self._thread = ThreadPoolExecutor(1, "publish")
        self._writes: deque[tuple[str, Future[None]]] = deque()
        self._failure: BaseException | None = None

    def publish(self, uri: str, table: pa.Table) -> None:
        """Queues a file, once there is room in the queue."""
        self.wait(leaving=MAX_IN_FLIGHT - 1)
        self._writes.append((uri, self._thread.submit(self._write, uri, table)))

    def read(self, uri: str, *, fix: str) -> pa.Table:
        """Reads a file through the lock, after any queued write to it. `fix` is the advice if it is damaged."""
        self.wait_for(uri)
        return parse_parquet(self._lock.read(uri), uri, fix=fix)

    def wait(self, leaving: int = 0) -> None:
        """Waits until at most `leaving` writes are queued. Raises the error of a write that failed."""
        while len(self._writes) > leaving:
            _, oldest = self._writes[0]
            oldest.result()
            self._writes.popleft()
        if self._failure:
            raise self._failure

    def wait_for(self, uri: str) -> None:
        """Waits for the queue only if this file is in it."""
        if any(uri == queued for queued, _ in self._writes):
            self.wait()

    def close(self) -> None:
        """Finishes every write and stops the thread."""
        self._thread.shutdown()
        self.wait()

    def _write(self, uri: str, table: pa.Table) -> None:
        if self._failure:
            return
        try:
            self._lock.publish(uri, serialise(table))
        except BaseException as error:
            self._failure = error
