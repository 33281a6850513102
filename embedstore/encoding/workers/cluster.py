"""Runs workers as actors on a Ray cluster: one for each GPU or, without GPUs, one for each node."""

import logging
import math
import os
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from logging.handlers import QueueHandler
from typing import Any

from embedstore.encoding.backlog import Backlog
from embedstore.encoding.messages import Cut, Encoded, Read, Settings, ShardRange, WorkerLost, slots_for
from embedstore.encoding.workers.local import LocalWorker
from embedstore.errors import EmbedstoreError, first_line
from embedstore.sources.items import Item

log = logging.getLogger(__name__)

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")  # or a call that outlives the run would start a cluster
try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise EmbedstoreError("--ray needs Ray. Install embedstore with the extra [ray].") from None

POLL_SECONDS = 2.0  # between looks for new nodes
MAX_WAIT_SECONDS = 900  # while no worker is running
IMAGES_PER_RESOURCE = {"GPU": 250_000, "CPU": 2_000}  # the autoscaler is asked for one for each so many images left
MAX_RESOURCES = {"GPU": 64, "CPU": 1024}  # the most that it is asked for. Its own max_workers has the last word.

Placement = tuple[str, int | None]  # a node's id, and which of its GPUs


def placements(nodes: Sequence[dict[str, Any]], device: str) -> dict[Placement, int]:
    """Returns each place where a worker belongs now, with its cores. `nodes` are as `ray.nodes` gives them."""
    on_gpus: dict[Placement, int] = {}
    on_cpus: dict[Placement, int] = {}
    for node in nodes:
        if not node["Alive"]:
            continue
        cpus = int(node["Resources"].get("CPU", 0))
        gpus = int(node["Resources"].get("GPU", 0))
        for gpu in range(gpus):
            on_gpus[node["NodeID"], gpu] = cpus // gpus
        if cpus:
            on_cpus[node["NodeID"], None] = cpus
    if device == "cuda" or (on_gpus and device != "cpu"):
        return on_gpus
    return on_cpus


def demand(device: str, images: int, *, has_gpus: bool) -> dict[str, int]:
    """Returns how many GPUs and CPUs are worth having for so many images."""
    if device == "cpu":
        kinds = ["CPU"]
    elif device == "cuda" or has_gpus:
        kinds = ["GPU"]
    else:
        kinds = ["GPU", "CPU"]  # GPUs in case a group of them is scaled to zero, and CPUs until one comes

    counts = {}
    for kind in kinds:
        count = math.ceil(images / IMAGES_PER_RESOURCE[kind])
        counts[kind] = min(max(1, count), MAX_RESOURCES[kind])
    return counts


class PlaceholderTasks:
    """Tasks that do nothing, and wait for the resources that the run would like to have.

    The autoscaler adds as many nodes for waiting tasks as its limits allow. It would drop a `request_resources` whole
    if it could not meet all of it, and such a request would outlive a killed run.
    """

    def __init__(self) -> None:
        self._task = ray.remote(max_retries=0)(lambda: None)
        self._waiting: dict[str, list[Any]] = {"CPU": [], "GPU": []}

    def ask_for(self, missing: dict[str, int]) -> None:
        """Starts or cancels tasks, until one waits for each missing CPU and GPU."""
        for kind, tasks in self._waiting.items():
            if tasks:
                _finished, unfinished = ray.wait(tasks, num_returns=len(tasks), timeout=0, fetch_local=False)
                tasks[:] = unfinished
            wanted = max(0, missing.get(kind, 0))
            while len(tasks) > wanted:
                ray.cancel(tasks.pop())
            task = self._task.options(num_cpus=int(kind == "CPU"), num_gpus=int(kind == "GPU"))
            while len(tasks) < wanted:
                tasks.append(task.remote())


class Actor:
    """Holds a `LocalWorker` on a node. It builds it on the first call, where a failure can reach the caller."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments
        self._build_lock = threading.Lock()
        self._worker: LocalWorker | None = None
        self._warnings: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        logging.getLogger("embedstore").addHandler(QueueHandler(self._warnings))

    def call(self, method: str, *arguments: object) -> tuple[object, list[str]]:
        """Calls a method of the worker. Returns its result, and the warnings that were logged since the last call.

        A user's mistake is returned as the result, because a raised one would come back wrapped in a traceback.
        """
        try:
            with self._build_lock:
                if self._worker is None:
                    self._worker = LocalWorker(*self._arguments)
            answer = getattr(self._worker, method)(*arguments)
        except EmbedstoreError as error:
            answer = EmbedstoreError(f"On the node {ray.util.get_node_ip_address()}: {error}")

        warnings = []
        with suppress(queue.Empty):
            while True:
                warnings.append(self._warnings.get_nowait().getMessage())
        return answer, warnings


class RemoteWorker:
    """A `Worker` that passes each call to an `Actor` on one node."""

    def __init__(self, settings: Settings, placement: Placement, cores: int) -> None:
        node, gpu = placement
        self.cores = max(cores, 1)
        self.has_started = False
        self.is_closed = False
        actor_class = ray.remote(
            num_cpus=cores,
            num_gpus=int(gpu is not None),
            max_concurrency=slots_for(self.cores) + 1,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        )(Actor)
        device = "cpu" if gpu is None else "cuda"
        self._actor = actor_class.remote(settings, device, self.cores)
        self._started = self._actor.call.remote("is_ready")  # answered once the actor has been placed

    def is_ready(self) -> bool:
        if not self.has_started:
            answered, _ = ray.wait([self._started], timeout=1)
            if answered:
                self.has_started = self._get(self._started)
        return self.has_started

    def read(self, slot: int, images: Sequence[Item] | ShardRange) -> Read:
        read: Read = self._get(self._actor.call.remote("read", slot, images))
        return read

    def cut(self, slot: int, cuts: Sequence[Cut], count: int) -> Read:
        read: Read = self._get(self._actor.call.remote("cut", slot, cuts, count))
        return read

    def encode(self, slot: int, positions: Sequence[int], images_left: int) -> Encoded:
        encoded: Encoded = self._get(self._actor.call.remote("encode", slot, positions, images_left))
        return encoded

    def close(self) -> None:
        self.is_closed = True
        ray.kill(self._actor)

    def _get(self, reference: Any) -> Any:
        """Waits for a call's result, and logs its warnings. Raises `WorkerLost` if the actor or its node has died."""
        errors = ray.exceptions
        try:
            answer, warnings = ray.get(reference)
        except (
            errors.RayActorError,
            errors.ActorUnschedulableError,
            errors.ObjectLostError,
            errors.OutOfMemoryError,
        ) as error:
            hint = "" if self.has_started else " Is embedstore installed on every node?"
            raise WorkerLost(f"{first_line(error)}{hint}") from error
        for warning in warnings:
            log.warning("%s", warning)
        if isinstance(answer, EmbedstoreError):
            raise answer
        return answer


class Cluster:
    """A connection to a running Ray cluster, which keeps a worker wherever there is room for one."""

    def __init__(self, address: str, settings: Settings, device: str) -> None:
        if device not in ("auto", "all", "cuda", "cpu"):
            raise EmbedstoreError(f"With --ray the device is {device!r}. Ray assigns devices: use auto, cuda or cpu.")
        if address in ("", "local"):  # a new head node asks the cloud's metadata service where it is running
            raise EmbedstoreError("--ray joins a cluster and starts none. Use `ray start`, then --ray auto.")
        self._address = address
        self._settings = settings
        self._device = device
        self._connected_here = False
        self._placeholders = PlaceholderTasks()
        self._poll_lock = threading.Lock()  # so that `close` does not disconnect in the middle of a poll
        self._closed = threading.Event()

    def workers(self, backlog: Backlog) -> Iterator[RemoteWorker]:
        """Yields the workers that there is room for now, and more as nodes join or workers die, until `close`."""
        self._connect()
        if not placements(ray.nodes(), self._device):
            kinds = " or a ".join(demand(self._device, 1, has_gpus=False))
            log.warning("No Ray node has a %s yet. Waiting up to %d s for one to join.", kinds, MAX_WAIT_SECONDS)

        running: dict[Placement, RemoteWorker] = {}
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        while True:
            with self._poll_lock:
                if self._closed.is_set():
                    return
                wanted = placements(ray.nodes(), self._device)
                new_workers = self._update_workers(running, wanted)
                self._ask_for_nodes(wanted, backlog.images_left)
            yield from new_workers

            if any(worker.has_started for worker in running.values()):
                deadline = time.monotonic() + MAX_WAIT_SECONDS
            elif time.monotonic() > deadline:
                raise EmbedstoreError(
                    f"Ray had no room for a worker for {MAX_WAIT_SECONDS} s. Add a node, or see `ray status`."
                )
            self._closed.wait(POLL_SECONDS)

    def close(self) -> None:
        """Withdraws the requests for nodes, and disconnects unless the caller was connected already."""
        with self._poll_lock:
            self._closed.set()
            self._placeholders.ask_for({})
            if self._connected_here:
                ray.shutdown()

    def _update_workers(
        self, running: dict[Placement, RemoteWorker], wanted: dict[Placement, int]
    ) -> list[RemoteWorker]:
        """Closes and starts workers until `running` has one in each wanted place, and returns the new ones."""
        for placement, worker in list(running.items()):
            # A place is no longer wanted if its node has gone, or if it is a CPU's and GPUs have come.
            if worker.is_closed or placement not in wanted:
                del running[placement]
                worker.close()

        new_workers = []
        for placement, cores in wanted.items():
            if placement not in running:
                running[placement] = RemoteWorker(self._settings, placement, cores)
                new_workers.append(running[placement])
        return new_workers

    def _ask_for_nodes(self, in_use: dict[Placement, int], images_left: int) -> None:
        """Asks the autoscaler for whatever the remaining work is worth beyond the places in use."""
        available = {"GPU": sum(gpu is not None for _, gpu in in_use), "CPU": sum(in_use.values())}
        wanted = demand(self._device, images_left, has_gpus=available["GPU"] > 0)
        missing = {kind: count - available[kind] for kind, count in wanted.items()}
        self._placeholders.ask_for(missing)

    def _connect(self) -> None:
        if not ray.is_initialized():
            try:
                ray.init(self._address, log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as error:
                raise EmbedstoreError(f"Cannot reach Ray at {self._address}: {first_line(error)}") from error
            self._connected_here = True
