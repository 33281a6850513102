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

LOSSES_IN_A_ROW = 5  # for each worker that is left
Claim = Callable[[list[str]], list[int]]  # content hashes -> the positions of those that need encoding


@dataclass(frozen=True)
class Done:
    job: Job
    read: Read
    encoded: list[Encoded]  # the images that are in none of these are copies
    seconds: dict[str, float]

    def outcomes(self, planned: list[Item]) -> tuple[dict[int, Item], list[Failure], list[Failure]]:
        """The sound images by their position in `read`, those that could not be read, and those that do not decode."""
        wanted, reasons = {item.uri: item for item in planned}, {each.uri: each.error for each in self.read.failures}
        items = {
            n: item if item[3:5] == found[3:5] else item._replace(size=found.size, version=found.version)
            for n, found in enumerate(self.read.items)
            if (item := wanted.pop(found.uri, None))
        }
        unread = [
            Failure(u, i.path, reasons.get(u, "cannot read: its container has changed")) for u, i in wanted.items()
        ]
        errors = [(items.pop(n), error) for each in self.encoded for n, error in each.errors.items() if n in items]
        return items, unread, [Failure(item.uri, item.path, error) for item, error in errors]


class Dispatcher:
    def __init__(self, backlog: Backlog, claim: Claim, deliver: Callable[[Done | Exception], None]) -> None:
        self._backlog, self._claim, self._deliver = backlog, claim, deliver
        self._lock = threading.Lock()
        self._paces: dict[Worker, BatchSizer] = {}
        self._threads: dict[Worker, int] = defaultdict(int)
        self._losses = self._most_workers = 0

    def add(self, worker: Worker) -> None:
        with self._lock:
            self._paces[worker] = BatchSizer()
            self._most_workers = max(self._most_workers, len(self._paces))
        if self._backlog.closed:
            worker.close()
        self._set_pace(worker, BatchSizer())

    def close(self) -> None:
        self._backlog.close()
        for worker in list(self._paces):
            worker.close()

    def _set_pace(self, worker: Worker, pace: BatchSizer) -> None:
        with self._lock:
            if worker in self._paces:
                self._paces[worker] = pace
                for slot in range(self._threads[worker], pace.at_once):
                    self._threads[worker] += 1
                    threading.Thread(target=self._feed, args=[worker, slot], name="dispatch", daemon=True).start()

    def _feed(self, worker: Worker, slot: int) -> None:
        job = None
        try:
            while (pace := self._paces.get(worker)) and not self._backlog.closed:
                if worker.is_ready() and (job := self._backlog.take(worker, pace.read)):
                    self._deliver(self._work(worker, slot, job))
                    job, self._losses = None, 0
        except WorkerLost as loss:
            self._lose(worker, job, loss)
        except Exception as error:
            self._deliver(error)

    def _work(self, worker: Worker, slot: int, job: Job) -> Done:
        read = worker.read(slot, job.stretch or job.items or [])
        if job.stretch and job.items is None:
            self._backlog.note_read(worker, job.stretch, has_ended=read.has_ended)
        wanted = list(range(len(read.items))) if job.force else self._claim(read.content_hashes)
        done, count = Done(job, read, [], defaultdict(float, read=read.seconds)), len(wanted)
        while wanted:
            size = self._paces.get(worker, BatchSizer()).encode
            left = len(wanted) + self._backlog.images_left // max(1, len(self._paces))
            done.encoded.append(encoded := worker.encode(slot, wanted[:size], left))
            wanted = wanted[size:]
            for stage, spent in encoded.seconds.items():
                done.seconds[stage] += spent
        self._set_pace(worker, self._paces.get(worker, BatchSizer()).after(read, count, done.seconds, worker.cores))
        return done

    def _lose(self, worker: Worker, job: Job | None, loss: WorkerLost) -> None:
        with self._lock:
            self._losses += self._paces.pop(worker, None) is not None
        self._backlog.forget(worker)
        worker.close()
        if self._losses > LOSSES_IN_A_ROW * self._most_workers:
            self._deliver(EmbedstoreError(f"Workers keep dying before they finish a batch: {loss}"))
        elif job:
            self._backlog.add_again([replace(job, force=True)])  # its contents may have been claimed
            self._backlog.note_done()
