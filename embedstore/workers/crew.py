"""Hands waiting tasks to whichever worker has room for more."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from embedstore.errors import EmbedstoreError
from embedstore.workers.messages import Appetite, Results, Task, Worker, WorkerLost

BACKLOG_BYTES = 256 << 20  # room for half a million files, so that the time left is known early in most runs
TASK_BYTES = 500
BATCH_BYTES = 256 << 20  # of files, which a decoder holds all at once
LOSSES_IN_A_ROW = 5


class Backlog:
    def __init__(self) -> None:
        self._tasks: deque[Task] = deque()
        self._bytes = 0
        self._changed = threading.Condition()
        self.closed = False

    def put(self, tasks: Sequence[Task]) -> None:
        with self._changed:
            self._tasks += tasks
            self._bytes += _weight(tasks)
            self._changed.notify_all()

    def wait_for_room(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._bytes < BACKLOG_BYTES or self.closed)

    def take(self, limit: int) -> list[Task]:
        """Waits for at least one. An empty list means that the run is over."""
        with self._changed:
            self._changed.wait_for(lambda: self._tasks or self.closed)
            tasks, size = list[Task](), 0
            while self._tasks and len(tasks) < limit and size < BATCH_BYTES and not self.closed:
                tasks.append(self._tasks.popleft())
                size += tasks[-1].item.size
            self._bytes -= _weight(tasks)
            self._changed.notify_all()
            return tasks

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()


def _weight(tasks: Iterable[Task]) -> int:
    return sum(TASK_BYTES + len(task.item.data or b"") for task in tasks)


@dataclass(frozen=True)
class Done:
    tasks: list[Task]
    results: Results


class Crew:
    """Each worker has a few lanes: threads that take a batch, wait for its results and deliver them."""

    def __init__(self, backlog: Backlog, deliver: Callable[[Done | Exception], None]) -> None:
        self._backlog = backlog
        self._deliver = deliver
        self._lock = threading.Lock()
        self._lanes: dict[Worker, int] = {}
        self._appetites: dict[Worker, Appetite] = {}
        self._losses: dict[Worker, int] = {}

    def hire(self, worker: Worker) -> None:
        self._feed(worker, Appetite())

    def close(self) -> None:
        self._backlog.close()
        for worker in list(self._lanes):
            worker.close()

    def _feed(self, worker: Worker, appetite: Appetite) -> None:
        with self._lock:
            self._appetites[worker], self._losses[worker] = appetite, 0
            while self._lanes.setdefault(worker, 0) < appetite.at_once:
                self._lanes[worker] += 1
                threading.Thread(target=self._lane, args=[worker], name="lane", daemon=True).start()

    def _lane(self, worker: Worker) -> None:
        try:
            while not self._backlog.closed:
                if worker.wait_until_ready() and (tasks := self._backlog.take(self._appetites[worker].batch)):
                    self._work(worker, tasks)
        except Exception as error:
            self._deliver(error)

    def _work(self, worker: Worker, tasks: list[Task]) -> None:
        try:
            results = worker.encode(tasks)
        except WorkerLost as loss:
            self._losses[worker] += 1
            if self._losses[worker] > LOSSES_IN_A_ROW * self._lanes[worker]:
                raise EmbedstoreError(f"A worker keeps dying before it finishes a batch: {loss}") from loss
            self._backlog.put(tasks)
        else:
            self._feed(worker, results.appetite)
            self._deliver(Done(tasks, results))
