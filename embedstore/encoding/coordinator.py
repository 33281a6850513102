"""One run: a thread lists and plans, workers encode, and this loop alone publishes."""

import queue
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress

from embedstore.encoding.backlog import Backlog
from embedstore.encoding.dispatch import Dispatcher, Done
from embedstore.encoding.messages import Worker
from embedstore.encoding.pending_writes import PendingWrites
from embedstore.encoding.plan import Plan, Planner
from embedstore.formats.store.failures import FailureLog
from embedstore.sources.items import Failure
from embedstore.sources.source import Source

CHECKPOINT_SECONDS = 10.0

Progress = Callable[[int, int | None], None]  # images done, and their total once it is known
Workers = Callable[[Backlog], Iterable[Worker]]  # as they become available. Not called until there is work.
Message = Plan | Done | Exception | None  # None: the listing is over


class Coordinator:
    def __init__(self, planner: Planner, ledger: PendingWrites, failures: FailureLog, workers: Workers) -> None:
        self.listed: Counter[Source] = Counter()
        self.incomplete: set[Source] = set()
        self.failed: dict[str, Failure] = {}
        self.skipped: Counter[str] = Counter()  # by `Skipped.error`
        self.system_places: set[str] = set()  # the uris of the folders and members that were skipped unasked
        self.seconds: dict[str, float] = defaultdict(float)
        self.backlog = Backlog()
        self._planner, self._ledger, self._failures, self._workers = planner, ledger, failures, workers
        self._messages: queue.Queue[Message] = queue.Queue(64)
        self._dispatcher = Dispatcher(self.backlog, lambda hashes: ledger.contents.claim(hashes), self._deliver)
        self._interrupted = threading.Event()
        self._listing, self._has_recruited, self._planned, self._done = True, False, 0, 0

    def run(self, sources: Sequence[Source], progress: Progress | None) -> None:
        """The loop has a thread of its own, so that Ctrl-C lands here and never in the middle of a checkpoint."""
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

    def _coordinate(self, progress: Progress | None) -> None:
        try:
            due = time.monotonic() + CHECKPOINT_SECONDS
            while not self._interrupted.is_set() and self._has_work():
                with suppress(queue.Empty):
                    self._receive(self._messages.get(timeout=0.2))
                    if progress and self._planned:
                        progress(self._done, None if self._listing or self.backlog.has_containers else self._planned)
                if self._ledger.is_full or time.monotonic() > due:
                    self._checkpoint()
                    due = time.monotonic() + CHECKPOINT_SECONDS
            self.backlog.close()
            while not self._messages.empty():
                self._receive(self._messages.get())
            self._checkpoint()
        finally:
            self._dispatcher.close()

    def _has_work(self) -> bool:
        if not self._listing and self.backlog.is_finished:
            self._checkpoint()
            self.backlog.add_again(jobs := self._ledger.take_unmatched())
            self._planned += sum(len(job.items or ()) for job in jobs)
        return self._listing or not self.backlog.is_finished

    def _receive(self, message: Message) -> None:
        if isinstance(message, Exception):
            self._checkpoint()  # whatever stops the run, it does not cost what was encoded
            raise message
        if isinstance(message, Plan):
            self._note(message)
            self._assign(message)
        elif isinstance(message, Done):
            self._record(message)
            self.backlog.note_done()
        else:
            self._listing = False

    def _note(self, plan: Plan) -> None:
        self.listed[plan.source] += plan.listed
        self._planned += len(plan.to_encode)
        self._ledger.counts.update(unchanged=plan.unchanged, relabelled=plan.relabelled, overruled=plan.overruled)
        for edit in plan.edits:
            self._ledger.edit(*edit)
        self.fail(plan.failures)
        for each in plan.skipped:
            self.skipped[each.error] += each.count
        self.system_places.update(each.uri for each in plan.skipped if each.error.endswith("/"))
        if any(failure.hides_images for failure in plan.failures):
            self.incomplete.add(plan.source)

    def _assign(self, plan: Plan) -> None:
        self.backlog.add(plan.to_encode, plan.source, plan.unopened_bytes)
        if not self._has_recruited and not self.backlog.is_finished:
            self._has_recruited = True
            _ = self._ledger.contents  # read now, before the run changes any part
            self._in_background(self._recruit)

    def _record(self, done: Done) -> None:
        if plan := self._planner.of_job(done.job, done.read):
            self._note(plan)
        items, unread, undecodable = done.outcomes(planned := plan.to_encode if plan else done.job.items or [])
        self._done += len(planned)
        self.fail(unread + undecodable)
        for failure in undecodable:
            self._ledger.remove(failure.uri)  # its bytes are at fault, so a row made from earlier ones is wrong
        for uri in self._failures.uris & {item.uri for item in items.values()} if self._failures.uris else ():
            self._failures.remove(uri)
        self._ledger.add(items, done.read.content_hashes, done.encoded, done.job)
        for stage, seconds in done.seconds.items():
            self.seconds[stage] += seconds

    def fail(self, failures: list[Failure]) -> None:
        for failure in failures:
            self.failed[failure.uri] = failure
            self._failures.add(failure.uri, failure.path, failure.error)

    def _checkpoint(self) -> None:
        with self._timed("write"):
            self._ledger.checkpoint()
            self._failures.publish()

    def _recruit(self) -> None:
        for worker in self._workers(self.backlog):
            self._dispatcher.add(worker)

    def _list(self, sources: Sequence[Source]) -> None:
        plans = (plan for source in sources for plan in self._planner.plan(source))
        while self.backlog.wait_for_room():
            with self._timed("list"):
                plan = next(plans, None)
            self._deliver(plan)
            if plan is None:
                return

    def _in_background(self, work: Callable[[], object]) -> None:
        """It may take a download, or a cluster that does not answer, and Ctrl-C must not wait for those."""

        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self._deliver(error)

        threading.Thread(target=guarded, daemon=True).start()

    def _deliver(self, message: Message) -> None:
        """Waits while the loop is behind, which is what bounds the memory of a run."""
        while not self.backlog.closed:
            with suppress(queue.Full):
                return self._messages.put(message, timeout=0.2)
        return None

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - started
