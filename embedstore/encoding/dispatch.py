"""Keeps each worker busy: a few threads for each take a job, see it through, and deliver the result."""

import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from embedstore.encoding.backlog import Backlog, Job
from embedstore.encoding.batch_sizer import BatchSizer
from embedstore.encoding.messages import Encoded, Read, Worker, WorkerLost
from embedstore.errors import EmbedstoreError
from embedstore.sources.items import Failure, Item

# The run stops when more workers than this die with no job finished in between, for each worker that it had at once.
MAX_LOSSES_IN_A_ROW = 5

Claim = Callable[[list[str]], list[int]]  # from content hashes to the positions of those that need encoding


@dataclass(frozen=True)
class JobResult:
    """What a worker read and encoded for one job."""

    job: Job
    read: Read
    batches: list[Encoded]  # the images that are in none of these are copies
    seconds: dict[str, float]  # by stage

    def outcomes(self, planned: list[Item]) -> tuple[dict[int, Item], list[Failure], list[Failure]]:
        """Returns the planned images in three groups: good (by position in `read`), unreadable and undecodable."""
        unread = {item.uri: item for item in planned}
        items = {}
        for position, as_read in enumerate(self.read.items):
            item = unread.pop(as_read.uri, None)
            if item is None:
                continue
            if item.size != as_read.size or item.version != as_read.version:
                item = item._replace(size=as_read.size, version=as_read.version)
            items[position] = item

        read_errors = {failure.uri: failure.error for failure in self.read.failures}
        unreadable = []
        for uri, item in unread.items():
            error = read_errors.get(uri, "cannot read: its container has changed")
            unreadable.append(Failure(uri, item.path, error))

        undecodable = []
        for batch in self.batches:
            for position, error in batch.errors.items():
                if item := items.pop(position, None):
                    undecodable.append(Failure(item.uri, item.path, error))
        return items, unreadable, undecodable


class Dispatcher:
    """Feeds jobs from the backlog to the workers, with one thread for each slot that a worker has in use."""

    def __init__(self, backlog: Backlog, claim: Claim, deliver: Callable[[JobResult | Exception], None]) -> None:
        self._backlog = backlog
        self._claim = claim
        self._deliver = deliver
        self._lock = threading.Lock()
        self._sizers: dict[Worker, BatchSizer] = {}  # has only the workers that are alive
        self._thread_counts: dict[Worker, int] = defaultdict(int)
        self._losses_in_a_row = 0
        self._peak_workers = 0

    def add(self, worker: Worker) -> None:
        """Starts to feed a worker."""
        with self._lock:
            self._sizers[worker] = BatchSizer()
            self._peak_workers = max(self._peak_workers, len(self._sizers))
        if self._backlog.closed:
            worker.close()
        self._set_sizer(worker, BatchSizer())

    def close(self) -> None:
        """Closes the backlog and every worker."""
        self._backlog.close()
        for worker in list(self._sizers):
            worker.close()

    def _sizer_of(self, worker: Worker) -> BatchSizer:
        """Returns a worker's batch sizes, or the defaults if another thread has just found it dead."""
        return self._sizers.get(worker, BatchSizer())

    def _set_sizer(self, worker: Worker, sizer: BatchSizer) -> None:
        """Gives a living worker new batch sizes, and starts any further threads that they call for."""
        with self._lock:
            if worker not in self._sizers:
                return
            self._sizers[worker] = sizer
            for slot in range(self._thread_counts[worker], sizer.at_once):
                self._thread_counts[worker] += 1
                threading.Thread(target=self._feed, args=[worker, slot], name="dispatch", daemon=True).start()

    def _feed(self, worker: Worker, slot: int) -> None:
        """Runs one job after another in a slot, until the worker is lost or the run is over."""
        job = None
        try:
            while (sizer := self._sizers.get(worker)) and not self._backlog.closed:
                if not worker.is_ready():
                    continue
                job = self._backlog.take(worker, sizer.read_size)
                if job:
                    self._deliver(self._run_job(worker, slot, job))
                    job = None
                    self._losses_in_a_row = 0
        except WorkerLost as loss:
            self._handle_loss(worker, job, loss)
        except Exception as error:
            self._deliver(error)

    def _run_job(self, worker: Worker, slot: int, job: Job) -> JobResult:
        """Has the worker read a job's images, and encode those whose bytes are new."""
        read = worker.read(slot, job.shard_range or job.items or [])
        if job.shard_range and job.items is None:
            self._backlog.note_read(worker, job.shard_range, has_ended=read.has_ended)
        to_encode = list(range(len(read.items))) if job.force else self._claim(read.content_hashes)

        batches = []
        seconds = defaultdict(float, read=read.seconds)
        remaining = to_encode
        while remaining:
            batch_size = self._sizer_of(worker).encode_size
            share_of_backlog = self._backlog.images_left // max(1, len(self._sizers))
            batch = worker.encode(slot, remaining[:batch_size], len(remaining) + share_of_backlog)
            batches.append(batch)
            remaining = remaining[batch_size:]
            for stage, spent in batch.seconds.items():
                seconds[stage] += spent

        next_sizer = self._sizer_of(worker).after(read, len(to_encode), seconds, worker.cores)
        self._set_sizer(worker, next_sizer)
        return JobResult(job, read, batches, seconds)

    def _handle_loss(self, worker: Worker, job: Job | None, loss: WorkerLost) -> None:
        """Drops a dead worker and queues its job again, or stops the run if workers keep dying."""
        with self._lock:
            if worker in self._sizers:  # each of its threads comes here, but it counts once
                del self._sizers[worker]
                self._losses_in_a_row += 1
        self._backlog.forget(worker)
        worker.close()
        if self._losses_in_a_row > MAX_LOSSES_IN_A_ROW * self._peak_workers:
            self._deliver(EmbedstoreError(f"Workers keep dying before they finish a batch: {loss}"))
        elif job:
            self._backlog.retry([replace(job, force=True)])  # its contents may have been claimed
            self._backlog.note_done()
