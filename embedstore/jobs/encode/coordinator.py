"""One run: a thread lists and plans, the crew encodes, and this loop alone publishes."""

import queue
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from embedstore.jobs.encode.ledger import Ledger
from embedstore.jobs.encode.plan import Plan, Planner
from embedstore.sources.source import Source
from embedstore.vectors import Indices
from embedstore.workers.crew import Backlog, Crew, Done
from embedstore.workers.messages import Task, Worker

CHECKPOINT_SECONDS = 10.0

Progress = Callable[[int, int | None], None]  # images done, and their total once it is known
# The keys of the known contents -> workers, as they become available. Not called until there is work.
Recruit = Callable[[Indices], Iterable[Worker]]


class Coordinator:
    def __init__(self, planner: Planner, ledger: Ledger, recruit: Recruit, progress: Progress | None) -> None:
        self.listed: Counter[Source] = Counter()
        self.incomplete: set[Source] = set()
        self.seconds: dict[str, float] = defaultdict(float)
        self._planner = planner
        self._ledger = ledger
        self._recruit = recruit
        self._progress = progress
        self._inbox: queue.Queue[Plan | Done | Exception | None] = queue.Queue(64)  # None: the listing is over
        self._backlog = Backlog()
        self._crew = Crew(self._backlog, self._deliver)
        self._interrupted = threading.Event()
        self._listing = True
        self._planned = self._done = 0

    def run(self, sources: Sequence[Source]) -> None:
        """The loop has a thread of its own, so that Ctrl-C lands here and never in the middle of a checkpoint."""
        outcome: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

        def coordinate() -> None:
            try:
                self._coordinate()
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

    def _coordinate(self) -> None:
        try:
            due = time.monotonic() + CHECKPOINT_SECONDS
            while not self._interrupted.is_set() and self._has_work():
                with suppress(queue.Empty):
                    self._receive(self._inbox.get(timeout=0.2))
                if self._ledger.is_full or time.monotonic() > due:
                    self._checkpoint()
                    due = time.monotonic() + CHECKPOINT_SECONDS
            self._backlog.close()
            while not self._inbox.empty():
                self._receive(self._inbox.get())
            self._checkpoint()
        finally:
            self._crew.close()

    def _has_work(self) -> bool:
        if not self._listing and self._done == self._planned:
            self._checkpoint()
            self._assign(self._ledger.take_unmatched())
        return self._listing or self._done < self._planned

    def _receive(self, message: Plan | Done | Exception | None) -> None:
        if isinstance(message, Exception):
            self._checkpoint()  # whatever stops the run, it does not cost what was encoded
            raise message
        if isinstance(message, Plan):
            self._ledger.note_plan(message)
            self.listed[message.source] += message.listed
            if any(failure.hides_images for failure in message.failures):
                self.incomplete.add(message.source)
            self._assign(message.tasks)
        elif isinstance(message, Done):
            for task, outcome in zip(message.tasks, message.results.outcomes, strict=True):
                self._ledger.note_outcome(task, outcome)
            self._done += len(message.tasks)
            for stage, seconds in message.results.seconds.items():
                self.seconds[stage] += seconds
        else:
            self._listing = False
        if self._progress and self._planned:
            self._progress(self._done, None if self._listing else self._planned)

    def _assign(self, tasks: list[Task]) -> None:
        if tasks and not self._planned:
            threading.Thread(target=self._hire, args=[self._ledger.reusable_contents()], daemon=True).start()
        self._planned += len(tasks)
        self._backlog.put(tasks)

    def _checkpoint(self) -> None:
        with self._timed("write"):
            self._ledger.checkpoint()

    def _hire(self, known: Indices) -> None:
        """It may take a download, or a cluster that does not answer, and Ctrl-C must not wait for those."""
        try:
            for worker in self._recruit(known):
                self._crew.hire(worker)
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

    def _deliver(self, message: Plan | Done | Exception | None) -> None:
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
