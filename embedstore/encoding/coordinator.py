"""The main loop of a run: a thread lists and plans, workers encode, and this loop alone publishes."""

import queue
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from itertools import chain

from embedstore.encoding.backlog import Backlog
from embedstore.encoding.dispatch import Dispatcher, JobResult
from embedstore.encoding.messages import Worker
from embedstore.encoding.pending_writes import PendingWrites
from embedstore.encoding.plan import Plan, Planner
from embedstore.formats.store.failures import FailureLog
from embedstore.sources.items import Failure, Item
from embedstore.sources.source import Source

CHECKPOINT_SECONDS = 10.0  # between writes to the store, unless a part fills sooner
POLL_SECONDS = 0.2  # how long a thread waits on the queue before it checks whether the run is over
MAX_QUEUED_MESSAGES = 64  # senders wait beyond this, which is what bounds the memory of a run

Progress = Callable[[int, int | None], None]  # takes the images done, and their total once it is known
Workers = Callable[[Backlog], Iterable[Worker]]  # yields workers as they come. Not called until there is work.
Message = Plan | JobResult | Exception | None  # None: the listing is over


class Coordinator:
    """Turns plans into work for the workers, and their results into writes. Its public attributes tally the run."""

    def __init__(self, planner: Planner, pending: PendingWrites, failures: FailureLog, workers: Workers) -> None:
        self.listed: Counter[Source] = Counter()
        self.incomplete: set[Source] = set()  # the sources that could not be listed completely
        self.failed: dict[str, Failure] = {}  # by uri
        self.skipped: Counter[str] = Counter()  # by `Skipped.error`
        self.system_folders: set[str] = set()  # the uris of the folders and members that were skipped unasked
        self.seconds: dict[str, float] = defaultdict(float)  # by stage
        self.box_counts: Counter[str] = Counter()  # as in `Read.counts`
        self.backlog = Backlog()

        self._planner = planner
        self._pending = pending
        self._failures = failures
        self._workers = workers
        self._messages: queue.Queue[Message] = queue.Queue(MAX_QUEUED_MESSAGES)
        # A lambda, so that `contents` is read from the store only if there is work.
        self._dispatcher = Dispatcher(
            self.backlog, lambda hashes: pending.contents.claim(hashes), planner.cuts.choose, self._deliver
        )
        self._interrupted = threading.Event()
        self._is_listing = True
        self._has_started_workers = False
        self._images_planned = 0
        self._images_done = 0

    def run(self, sources: Sequence[Source], progress: Progress | None) -> None:
        """Lists the sources, and encodes and publishes whatever is new.

        The loop has a thread of its own, so that Ctrl-C lands here and never in the middle of a checkpoint.
        """
        self._in_background(lambda: self._list(sources))
        with ThreadPoolExecutor(1, "coordinate") as thread:
            loop = thread.submit(self._coordinate, progress)
            while not loop.done():
                try:
                    wait([loop])
                except KeyboardInterrupt:  # the store's lock must outlast the last write, so keep waiting
                    self._interrupted.set()
        loop.result()
        if self._interrupted.is_set():
            raise KeyboardInterrupt

    def record_failures(self, failures: list[Failure]) -> None:
        """Adds failures to the run's tally and to the store's failure log."""
        for failure in failures:
            self.failed[failure.uri] = failure
            self._failures.add(failure.uri, failure.path, failure.error)

    def _coordinate(self, progress: Progress | None) -> None:
        """Handles messages until the work is done or interrupted, and then publishes all that has arrived."""
        try:
            next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS
            while not self._interrupted.is_set() and self._has_work():
                with suppress(queue.Empty):
                    self._receive(self._messages.get(timeout=POLL_SECONDS))
                    self._report_progress(progress)
                if self._pending.is_full or time.monotonic() > next_checkpoint:
                    self._checkpoint()
                    next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS

            self.backlog.close()
            while not self._messages.empty():
                self._receive(self._messages.get())
            self._checkpoint()
        finally:
            self._dispatcher.close()

    def _has_work(self) -> bool:
        """Returns whether the run must go on. Before it ends, copies that found no original are queued again."""
        if self._is_listing or not self.backlog.is_finished:
            return True
        self._checkpoint()
        jobs = self._pending.take_unmatched()
        self.backlog.retry(jobs)
        self._images_planned += sum(len(job.items or ()) for job in jobs)
        return not self.backlog.is_finished

    def _report_progress(self, progress: Progress | None) -> None:
        if not progress or not self._images_planned:
            return
        is_total_known = not self._is_listing and not self.backlog.has_containers
        progress(self._images_done, self._images_planned if is_total_known else None)

    def _receive(self, message: Message) -> None:
        if isinstance(message, Exception):
            self._checkpoint()  # whatever stops the run, it does not cost what was encoded
            raise message
        if isinstance(message, Plan):
            self._record_plan(message)
            self._queue_work(message)
        elif isinstance(message, JobResult) and message.is_cut:
            self._record_fragments(message)
        elif isinstance(message, JobResult):
            self._record_result(message)
            self.backlog.note_done()
        else:
            self._is_listing = False

    def _record_plan(self, plan: Plan) -> None:
        """Takes over a plan's counts, edits and failures."""
        self.listed[plan.source] += plan.listed
        self._images_planned += len(plan.to_encode)
        self._pending.counts.update(unchanged=plan.unchanged, relabelled=plan.relabelled, overruled=plan.overruled)
        for part, uri, columns in plan.edits:
            self._pending.edit(part, uri, columns)
        self.record_failures(plan.failures)
        for skipped in plan.skipped:
            self.skipped[skipped.error] += skipped.count
            if skipped.error.endswith("/"):
                self.system_folders.add(skipped.uri)
        if any(failure.hides_images for failure in plan.failures):
            self.incomplete.add(plan.source)

    def _queue_work(self, plan: Plan) -> None:
        """Adds a plan's work to the backlog, and starts the workers when there first is any."""
        self.backlog.add(plan.to_encode, plan.source, plan.unopened_bytes)
        if not self._has_started_workers and not self.backlog.is_finished:
            self._has_started_workers = True
            _ = self._pending.contents  # read now, before the run changes any part
            self._in_background(self._start_workers)

    def _record_result(self, result: JobResult) -> None:
        """Takes over a finished job."""
        job = result.job
        planned = job.items or []
        if job.shard_range and not job.items:
            # Only now that this range of a container has been read is it known what it holds.
            plan = self._planner.compare(job.shard_range.source, [*result.read.items, *result.read.failures])
            self._record_plan(plan)
            planned = plan.to_encode
        wholes = [item for item in planned if item.uri not in result.cut_uris] if result.cut_uris else planned
        self._images_planned -= len(planned) - len(wholes)  # a file's fragments are counted in its place
        self._images_done += len(wholes)
        self._record_outcomes(result, wholes)

    def _record_fragments(self, result: JobResult) -> None:
        """Takes over one batch of the fragments that a job's files are cut into."""
        read = result.read
        planned = []
        if result.job.fragments:  # they have been planned before
            uris = {item.uri for item in read.items}
            planned = [item for item in result.job.fragments if item.uri in uris]
        else:
            for plan in self._planner.compare_fragments(read.items):
                self._record_plan(plan)
                planned += plan.to_encode
            self.box_counts += read.counts
        self._images_done += len(planned)
        self.record_failures(read.failures)
        self._planner.keep_fragments([failure.uri for failure in read.failures if failure.hides_images])
        self._planner.note_cut([failure.uri for failure in read.failures if not failure.hides_images])
        self._record_outcomes(result, planned)

    def _record_outcomes(self, result: JobResult, planned: list[Item]) -> None:
        """Takes over the rows and failures of the planned images, and the timings."""
        items, unreadable, undecodable = result.outcomes(planned)
        self._planner.keep_fragments([failure.uri for failure in unreadable])
        self.record_failures(unreadable + undecodable)
        for failure in undecodable:
            self._pending.remove(failure.uri)  # its bytes are at fault, so a row made from earlier ones is wrong
        if self._failures.uris:
            recovered = self._failures.uris & {item.uri for item in items.values()}
            for uri in recovered:
                self._failures.remove(uri)

        self._pending.add(items, result.read.content_hashes, result.batches, result.job)
        for stage, seconds in result.seconds.items():
            self.seconds[stage] += seconds

    def _checkpoint(self) -> None:
        with self._timed("write"):
            self._pending.checkpoint()
            self._failures.publish()

    def _start_workers(self) -> None:
        for worker in self._workers(self.backlog):
            self._dispatcher.add(worker)

    def _list(self, sources: Sequence[Source]) -> None:
        """Sends the loop each plan as the backlog has room for it, and None after the last."""
        plans = chain.from_iterable(self._planner.plan(source) for source in sources)
        while self.backlog.wait_for_room():
            with self._timed("list"):
                plan = next(plans, None)
            self._deliver(plan)
            if plan is None:
                return

    def _in_background(self, work: Callable[[], object]) -> None:
        """Runs `work` on a daemon thread, and sends the loop any error.

        The work may wait for a download, or for a cluster that does not answer, and Ctrl-C must not wait for those.
        """

        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self._deliver(error)

        threading.Thread(target=guarded, daemon=True).start()

    def _deliver(self, message: Message) -> None:
        """Sends the loop a message, waiting while the queue is full. Once the run is over, drops it."""
        while not self.backlog.closed:
            with suppress(queue.Full):
                self._messages.put(message, timeout=POLL_SECONDS)
                return

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - started
