"""The work that waits for a worker: loose files, and containers that are read a stretch at a time."""

import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from embedstore.encoding.messages import ShardRange, Worker
from embedstore.sources.items import Item
from embedstore.sources.source import Source

MOST_FILES = 500_000  # so that the time left is known early in most runs
BATCH_BYTES = 256 << 20
USUAL_BYTES = 100_000  # of an image, to guess how many a container holds
JOIN_BEFORE = 50_000  # a worker that joins others in a container must first read past what they have done


@dataclass(frozen=True)
class Job:
    items: list[Item] | None = None  # None for a stretch whose members have yet to be planned
    stretch: ShardRange | None = None
    force: bool = False  # encode it even if its bytes seem known


@dataclass(eq=False)
class Container:
    source: Source
    size: int
    next: int = 0
    opened_by: set[Worker] = field(default_factory=set)
    read_now_by: set[Worker] = field(default_factory=set)  # a worker reads its stretches one by one, and in order


class Backlog:
    def __init__(self) -> None:
        self.closed = False
        self.opened: set[Source] = set()  # the containers that are, or were, to be read
        self._files: deque[Item] = deque()
        self._again: deque[Job] = deque()
        self._unopened: deque[Container] = deque()
        self._open: dict[Source, Container] = {}
        self._container_bytes = 0
        self._taken = 0
        self._changed = threading.Condition()

    @property
    def is_finished(self) -> bool:
        with self._changed:
            return not (self._files or self._again or self._unopened or self._open or self._taken)

    @property
    def has_containers(self) -> bool:
        return bool(self._container_bytes)

    @property
    def images_left(self) -> int:
        return len(self._files) + max(self._container_bytes // USUAL_BYTES, 64 * self.has_containers)

    def add(self, items: Iterable[Item], container: Source, size: int) -> None:
        """The container only if it has a size."""
        with self._changed:
            self._files += items
            if size:
                self.opened.add(container)
                self._unopened.append(Container(container, size))
                self._container_bytes += size
            self._changed.notify_all()

    def add_again(self, jobs: Iterable[Job]) -> None:
        with self._changed:
            self._again += jobs
            self._changed.notify_all()

    def wait_for_room(self) -> bool:
        """False means that the run is over."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._files) < MOST_FILES or self.closed)
        return not self.closed

    def take(self, worker: Worker, count: int) -> Job | None:
        """Waits for a job of at most so many images. None means that the run is over."""
        with self._changed:
            while not self.closed:
                again = self._again.popleft() if self._again else None
                if job := again or self._some_files(count) or self._stretch(worker, count):
                    self._taken += 1
                    return job
                self._changed.wait()
        return None

    def note_read(self, worker: Worker, stretch: ShardRange, *, has_ended: bool) -> None:
        with self._changed:
            if container := self._open.get(stretch.source):
                container.read_now_by.discard(worker)
                if has_ended:
                    self._container_bytes -= self._open.pop(stretch.source).size
            self._changed.notify_all()

    def note_done(self) -> None:
        with self._changed:
            self._taken -= 1

    def forget(self, worker: Worker) -> None:
        with self._changed:
            for container in self._open.values():
                container.opened_by.discard(worker)
                container.read_now_by.discard(worker)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify_all()

    def _some_files(self, count: int) -> Job | None:
        items, size, was_full = list[Item](), 0, len(self._files) >= MOST_FILES
        while self._files and len(items) < count and size < BATCH_BYTES:
            items.append(item := self._files.popleft())
            size += item.size
        if was_full:
            self._changed.notify_all()
        return Job(items) if items else None

    def _stretch(self, worker: Worker, count: int) -> Job | None:
        """Of a container that the worker has open; else of a new one; else of another worker's, to share it."""
        own = [each for each in self._open.values() if worker in each.opened_by]
        if not (container := next((each for each in own if worker not in each.read_now_by), None)):
            if self._unopened and len(own) <= worker.cores // 3:
                container = self._unopened.popleft()
                self._open[container.source] = container
            elif not own:
                others = (each for each in self._open.values() if each.next < JOIN_BEFORE or not each.opened_by)
                container = min(others, key=lambda each: (len(each.opened_by), each.next), default=None)
        if not container:
            return None
        container.opened_by.add(worker)
        container.read_now_by.add(worker)
        container.next += count
        return Job(stretch=ShardRange(container.source, container.next - count, count))
