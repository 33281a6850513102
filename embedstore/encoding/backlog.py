"""The work that waits for a worker: loose files, and containers that are read one range of entries at a time."""

import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from embedstore.encoding.messages import ShardRange, Worker
from embedstore.sources.items import Item
from embedstore.sources.source import Source

# The listing pauses while this many files wait. It is large so that the time left is known early in most runs.
MAX_QUEUED_FILES = 500_000
MAX_BATCH_BYTES = 256 << 20  # a batch takes no more files once it holds this many bytes
TYPICAL_IMAGE_BYTES = 100_000  # to guess how many images a container holds
MIN_CONTAINER_IMAGES = 64  # the lowest such guess, while any container is unfinished
# A worker joins others in a container only before this entry, since it must first read past what they have done.
MAX_JOIN_POSITION = 50_000
CORES_PER_CONTAINER = 3  # a worker may have one container open, and one more for each so many cores


@dataclass(frozen=True)
class Job:
    """One batch of work for a worker."""

    items: list[Item] | None = None  # None for a shard range whose members have yet to be planned
    shard_range: ShardRange | None = None
    force: bool = False  # encode the images even if their bytes seem known
    fragments: list[Item] | None = None  # only these are wanted of the `items`, which must be cut again for them


@dataclass(eq=False)
class Container:
    """A container that has yet to be read to its end, and the workers that are reading it."""

    source: Source
    size: int
    next_entry: int = 0  # the first that has not been handed out
    opened_by: set[Worker] = field(default_factory=set)
    read_now_by: set[Worker] = field(default_factory=set)  # a worker reads its ranges one by one, and in order


class Backlog:
    """A thread-safe queue of work, which is cut into jobs of the size that each worker asks for."""

    def __init__(self) -> None:
        self.closed = False
        self.containers: set[Source] = set()  # all that were added, finished or not
        self._files: deque[Item] = deque()
        self._retries: deque[Job] = deque()
        self._unopened: deque[Container] = deque()
        self._open: dict[Source, Container] = {}
        self._container_bytes = 0  # of the unfinished containers
        self._jobs_in_progress = 0
        self._changed = threading.Condition()

    @property
    def is_finished(self) -> bool:
        """Whether nothing is waiting and no job is in progress."""
        with self._changed:
            return not (self._files or self._retries or self._unopened or self._open or self._jobs_in_progress)

    @property
    def has_containers(self) -> bool:
        return bool(self._container_bytes)

    @property
    def images_left(self) -> int:
        """The number of images that wait, which for containers is a guess."""
        if not self.has_containers:
            return len(self._files)
        in_containers = max(self._container_bytes // TYPICAL_IMAGE_BYTES, MIN_CONTAINER_IMAGES)
        return len(self._files) + in_containers

    def add(self, items: Iterable[Item], source: Source, unopened_bytes: int) -> None:
        """Adds loose files. If `unopened_bytes` is not zero, also adds `source` as a container to read."""
        with self._changed:
            self._files += items
            if unopened_bytes:
                self.containers.add(source)
                self._unopened.append(Container(source, unopened_bytes))
                self._container_bytes += unopened_bytes
            self._changed.notify_all()

    def retry(self, jobs: Iterable[Job]) -> None:
        """Adds jobs that must be done again. They go before all other work."""
        with self._changed:
            self._retries += jobs
            self._changed.notify_all()

    def wait_for_room(self) -> bool:
        """Waits until more files may be added. Returns False if the run is over."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._files) < MAX_QUEUED_FILES or self.closed)
        return not self.closed

    def take(self, worker: Worker, count: int) -> Job | None:
        """Waits for a job of at most `count` images. Returns None if the run is over."""
        with self._changed:
            while not self.closed:
                if job := self._next_job(worker, count):
                    self._jobs_in_progress += 1
                    return job
                self._changed.wait()
        return None

    def note_read(self, worker: Worker, shard_range: ShardRange, *, has_ended: bool) -> None:
        """Records that a worker has read a range, so that it may be given the container's next one."""
        with self._changed:
            if container := self._open.get(shard_range.source):
                container.read_now_by.discard(worker)
                if has_ended:
                    del self._open[shard_range.source]
                    self._container_bytes -= container.size
            self._changed.notify_all()

    def note_done(self) -> None:
        """Records that a job from `take` is no longer in progress."""
        with self._changed:
            self._jobs_in_progress -= 1

    def forget(self, worker: Worker) -> None:
        """Leaves the containers of a lost worker to the others."""
        with self._changed:
            for container in self._open.values():
                container.opened_by.discard(worker)
                container.read_now_by.discard(worker)
            self._changed.notify_all()

    def close(self) -> None:
        """Ends the run for every thread that waits here."""
        with self._changed:
            self.closed = True
            self._changed.notify_all()

    def _next_job(self, worker: Worker, count: int) -> Job | None:
        if self._retries:
            return self._retries.popleft()
        return self._take_files(count) or self._take_shard_range(worker, count)

    def _take_files(self, count: int) -> Job | None:
        was_full = len(self._files) >= MAX_QUEUED_FILES
        items: list[Item] = []
        total_bytes = 0
        while self._files and len(items) < count and total_bytes < MAX_BATCH_BYTES:
            item = self._files.popleft()
            items.append(item)
            total_bytes += item.size
        if was_full:
            self._changed.notify_all()
        return Job(items) if items else None

    def _take_shard_range(self, worker: Worker, count: int) -> Job | None:
        container = self._choose_container(worker)
        if container is None:
            return None
        container.opened_by.add(worker)
        container.read_now_by.add(worker)
        shard_range = ShardRange(container.source, container.next_entry, count)
        container.next_entry += count
        return Job(shard_range=shard_range)

    def _choose_container(self, worker: Worker) -> Container | None:
        """Returns a container that the worker has open, or else opens a new one, or else shares another worker's."""
        already_open = [container for container in self._open.values() if worker in container.opened_by]
        for container in already_open:
            if worker not in container.read_now_by:
                return container

        if self._unopened and len(already_open) <= worker.cores // CORES_PER_CONTAINER:
            container = self._unopened.popleft()
            self._open[container.source] = container
            return container

        if already_open:
            return None
        joinable = [
            container
            for container in self._open.values()
            if container.next_entry < MAX_JOIN_POSITION or not container.opened_by
        ]
        return min(joinable, key=lambda container: (len(container.opened_by), container.next_entry), default=None)
