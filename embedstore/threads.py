"""Provides a thread pool that still works after a fork, as under `gunicorn --preload`, and a budget for threads."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")


class ForkSafePool:
    """Keeps a separate thread pool in each process, because a forked child has none of its parent's threads.

    Whatever uses OpenMP (torch and FAISS) runs in such a pool. OpenMP keeps a team of workers for each thread that
    calls it, and a child's main thread would wait for ever for the team that it had in the parent.
    """

    def __init__(self, threads: int, name: str) -> None:
        self._threads = threads
        self._name = name
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by process id

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        return self._pool().submit(function, *arguments)

    def map(self, function: Callable[..., Result], *arguments: Iterable[Any]) -> Iterator[Result]:
        return self._pool().map(function, *arguments)

    def _pool(self) -> ThreadPoolExecutor:
        """Returns this process's pool, and creates it on first use."""
        process_id = os.getpid()
        if process_id not in self._pools:
            # If two threads get here at once, `setdefault` makes both of them use the first pool.
            self._pools.setdefault(process_id, ThreadPoolExecutor(self._threads, self._name))
        return self._pools[process_id]


class Budget:
    """A semaphore of which a thread takes any amount. Threads are served in order, so a large amount gets its turn."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._free = capacity
        self._queue: deque[object] = deque()
        self._changed = threading.Condition()

    @contextmanager
    def holding(self, amount: int) -> Iterator[None]:
        """Waits until the amount is free, and holds it. An amount above the capacity takes all of it."""
        amount = min(amount, self._capacity)
        ticket = object()
        with self._changed:
            self._queue.append(ticket)
            try:
                self._changed.wait_for(lambda: self._queue[0] is ticket and self._free >= amount)
            finally:  # also on Ctrl-C, or the others would wait for ever
                self._queue.remove(ticket)
                self._changed.notify_all()
            self._free -= amount
        try:
            yield
        finally:
            with self._changed:
                self._free += amount
                self._changed.notify_all()
