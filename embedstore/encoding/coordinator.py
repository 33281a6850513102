"""One run: a thread lists and plans, workers encode, and this loop alone publishes."""

import queue
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from embedstore.encoding.backlog import Backlog
from embedstore.encoding.dispatch import Dispatcher, Done
from embedstore.encoding.ledger import Ledger
from embedstore.encoding.messages import Worker
from embedstore.encoding.plan import Plan, Planner
from embedstore.errors import EmbedstoreError
from embedstore.formats.store.failures import FailureLog
from embedstore.sources.items import Failure
from embedstore.sources.source import Source

CHECKPOINT_SECONDS = 10.0

Progress = Callable[[int, int | None], None]  # images done, and their total once it is known
Workers = Callable[[Backlog], Iterable[Worker]]  # as they become available. Not called until there is work.
Message = Plan | Done | Exception | None  # None: the listing is over


class Coordinator:
    def __init__(self, planner: Planner, ledger: Ledger, failures: FailureLog, workers: Workers) -> None:
        self.listed: Counter[Source] = Counter()
        self.incomplete: set[Source] = set()
        self.opened: set[Source] = set()  # the containers that were read
        self.failed: dict[str, Failure] = {}
        self.seconds: dict[str, float] = defaultdict(float)
        self._planner = planner
        self._ledger = ledger
        self._failures = failures
        self._workers = workers
        self._inbox: queue.Queue[Message] = queue.Queue(64)
        self._backlog = Backlog()
        self._dispatcher: Dispatcher | None = None
        self._interrupted = threading.Event()
        self._listing = True
        self._planned = self._done = 0

    def run(self, sources: Sequence[Source], progress: Progress | None) -> None:
        """The loop has a thread of its own, so that Ctrl-C lands here and never in the middle of a checkpoint."""
        outcome: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

        def coordinate() -> None:
            try:
                self._coordinate(progress)
                outcome.put(None)
            except BaseException as error:
                outcome.put(error)

        threading.Thread(target=self._list, args=[sources], name="list", daemon=True).start()
        threading.Thread(target=coordinate, name="coordinate", daemon=True).start()
        interrupt = None
        while True:
            try:
                error = outcome.get() or interrupt
                break
            except KeyboardInterrupt as caught:  # the store's lock must outlast the last write, so keep waiting
                interrupt = caught
                self._interrupted.set()
        if error:
            raise error

    def _coordinate(self, progress: Progress | None) -> None:
        try:
            due = time.monotonic() + CHECKPOINT_SECONDS
            while not self._interrupted.is_set() and self._has_work():
                with suppress(queue.Empty):
                    self._receive(self._inbox.get(timeout=0.2))
                    if progress and self._planned:
                        progress(self._done, None if self._listing or self._backlog.has_containers else self._planned)
                if self._ledger.is_full or time.monotonic() > due:
                    self._checkpoint()
                    due = time.monotonic() + CHECKPOINT_SECONDS
            self._backlog.close()
            while not self._inbox.empty():
                self._receive(self._inbox.get())
            self._checkpoint()
        finally:
            (self._dispatcher or self._backlog).close()

    def _has_work(self) -> bool:
        if not self._listing and self._backlog.is_finished:
            self._checkpoint()
            self._backlog.add_again(jobs := self._ledger.take_unmatched())
            self._planned += sum(len(job.items or ()) for job in jobs)
        return self._listing or not self._backlog.is_finished

    def _receive(self, message: Message) -> None:
        if isinstance(message, Exception):
            self._checkpoint()  # whatever stops the run, it does not cost what was encoded
            raise message
        if isinstance(message, Plan):
            self._note(message)
            self._assign(message)
        elif isinstance(message, Done):
            self._record(message)
            self._backlog.note_done()
        else:
            self._listing = False

    def _note(self, plan: Plan) -> None:
        self.listed[plan.source] += plan.listed
        self._planned += len(plan.to_encode)
        self._ledger.counts.update(unchanged=plan.unchanged, relabelled=plan.relabelled, overruled=plan.overruled)
        for edit in plan.edits:
            self._ledger.edit(*edit)
        for failure in plan.failures:
            self._fail(failure)
            if failure.hides_images:
                self.incomplete.add(plan.source)

    def _assign(self, plan: Plan) -> None:
        if plan.container_bytes is not None:
            self.opened.add(plan.source)
            self._backlog.add_container(plan.source, plan.container_bytes)
        self._backlog.add_files(plan.to_encode)
        if not self._dispatcher and not self._backlog.is_finished:
            self._dispatcher = Dispatcher(self._backlog, self._ledger.contents, self._deliver)
            threading.Thread(target=self._recruit, args=[self._dispatcher], name="recruit", daemon=True).start()

    def _record(self, done: Done) -> None:
        job, read, planned = done.job, done.read, done.job.items
        if job.stretch and planned is None:  # only now is it known what the container holds
            try:
                self._note(plan := self._planner.compare(job.stretch.source, [*read.items, *read.failures]))
            except EmbedstoreError:  # an ambiguous label
                self._checkpoint()
                raise
            planned = plan.to_encode
        wanted = {item.uri: item for item in planned or ()}
        self._done += len(wanted)
        # By position in what was read: the image as it was planned, with the size that it turned out to have.
        items = {
            n: item if item.size == found.size else item._replace(size=found.size)
            for n, found in enumerate(read.items)
            if (item := wanted.pop(found.uri, None))
        }
        reasons = {failure.uri: failure.error for failure in read.failures}
        for item in wanted.values():
            self._fail(Failure(item.uri, item.path, reasons.get(item.uri, "cannot read: its container has changed")))
        for encoded in done.encoded:
            for n in encoded.errors.keys() & items.keys():
                item = items.pop(n)
                self._fail(Failure(item.uri, item.path, encoded.errors[n]))
                self._ledger.remove(item.uri)  # its bytes are at fault, so a row made from earlier ones is wrong
        for uri in self._failures.uris & {item.uri for item in items.values()} if self._failures.uris else ():
            self._failures.remove(uri)
        self._ledger.add(items, read.content_hashes, done.encoded, job)
        for stage, seconds in done.seconds.items():
            self.seconds[stage] += seconds

    def _fail(self, failure: Failure) -> None:
        self.failed[failure.uri] = failure
        self._failures.add(failure.uri, failure.path, failure.error)

    def _checkpoint(self) -> None:
        with self._timed("write"):
            self._ledger.checkpoint()
            self._failures.publish()

    def _recruit(self, dispatcher: Dispatcher) -> None:
        """It may take a download, or a cluster that does not answer, and Ctrl-C must not wait for those."""
        try:
            for worker in self._workers(self._backlog):
                dispatcher.add(worker)
        except Exception as error:
            self._deliver(error)

    def _list(self, sources: Sequence[Source]) -> None:
        try:
            plans = (plan for source in sources for plan in self._planner.plan(source))
            while not self._backlog.closed:
                with self._timed("list"):
                    plan = next(plans, None)
                self._deliver(plan)
                if plan is None:
                    return
                self._backlog.wait_for_room()
        except Exception as error:
            self._deliver(error)

    def _deliver(self, message: Message) -> None:
        """Waits while the loop is behind, which is what bounds the memory of a run."""
        while not self._backlog.closed:
            with suppress(queue.Full):
                return self._inbox.put(message, timeout=0.2)
        return None

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - started
