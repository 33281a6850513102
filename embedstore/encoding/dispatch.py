"""Keeps each worker busy: a few threads for each take a job, see it through, and deliver the result."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from embedstore.encoding.backlog import Backlog, Job
from embedstore.encoding.batch_sizer import EFFICIENT_BATCH, BatchSizer
from embedstore.encoding.messages import Cut, Encoded, Read, Worker, WorkerLost
from embedstore.errors import EmbedstoreError
from embedstore.sources.items import Failure, Item

# The run stops when more workers than this die with no job finished in between, for each worker that it had at once.
MAX_LOSSES_IN_A_ROW = 5

Claim = Callable[[list[str]], list[int]]  # from content hashes to the positions of those that need encoding
Choose = Callable[[Read, Job], tuple[list[Cut], set[int]]]  # see `CutPlanner.choose`


@dataclass(frozen=True)
class JobResult:
    """What a worker read and encoded for one job."""

    job: Job
    read: Read
    batches: list[Encoded]  # the images that are in none of these are copies
    seconds: dict[str, float]  # by stage
    cut_uris: frozenset[str] = frozenset()  # the files whose fragments have been delivered in their place
    is_cut: bool = False  # `read` holds some fragments of the job's files, and the job goes on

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

    def __init__(
        self, backlog: Backlog, claim: Claim, choose: Choose, deliver: Callable[[JobResult | Exception], None]
    ) -> None:
        self._backlog = backlog
        self._claim = claim
        self._choose = choose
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
        cuts, not_whole = self._choose(read, job)
        wholes = [position for position in range(len(read.items)) if position not in not_whole]
        seconds = defaultdict(float, read=read.seconds)
        batches = self._encode(worker, slot, read, wholes, seconds, force=job.force)
        encoded = _count_of(batches)
        all_seconds = defaultdict(float, seconds)

        for result in self._cut(worker, slot, job, cuts):
            self._deliver(result)
            encoded += _count_of(result.batches)
            _add_seconds(all_seconds, result.seconds)
        self._set_sizer(worker, self._sizer_of(worker).after(read, encoded, all_seconds, worker.cores))
        return JobResult(job, read, batches, seconds, frozenset(cut.file.uri for cut in cuts))

    def _cut(self, worker: Worker, slot: int, job: Job, cuts: list[Cut]) -> Iterator[JobResult]:
        """Has the worker cut files and encode the fragments that are new. Yields a batch at a time."""
        cut_job = replace(job, items=[cut.file for cut in cuts])
        wanted = {item.uri for item in job.fragments or ()}
        has_ended = not cuts
        while not has_ended and not self._backlog.closed:
            read = worker.cut(slot, cuts, max(self._sizer_of(worker).encode_size, EFFICIENT_BATCH))
            cuts = []
            has_ended = read.has_ended
            positions = [position for position, item in enumerate(read.items) if not wanted or item.uri in wanted]
            seconds: dict[str, float] = defaultdict(float)
            batches = self._encode(worker, slot, read, positions, seconds, force=job.force)
            seconds["decode"] = read.seconds
            yield JobResult(cut_job, read, batches, seconds, is_cut=True)

    def _encode(
        self, worker: Worker, slot: int, read: Read, positions: list[int], seconds: dict[str, float], *, force: bool
    ) -> list[Encoded]:
        """Encodes the images at these positions whose bytes are new, or with `force` all. Adds to `seconds`."""
        remaining = positions
        if positions and not force:
            claimed = self._claim([read.content_hashes[position] for position in positions])
            remaining = [positions[number] for number in claimed]
        batches = []
        while remaining:
            batch_size = self._sizer_of(worker).encode_size
            share_of_backlog = self._backlog.images_left // max(1, len(self._sizers))
            batch = worker.encode(slot, remaining[:batch_size], len(remaining) + share_of_backlog)
            batches.append(batch)
            remaining = remaining[batch_size:]
            _add_seconds(seconds, batch.seconds)
        return batches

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


def _count_of(batches: list[Encoded]) -> int:
    return sum(len(batch.positions) + len(batch.errors) for batch in batches)


def _add_seconds(totals: dict[str, float], seconds: dict[str, float]) -> None:
    for stage, spent in seconds.items():
        totals[stage] += spent
