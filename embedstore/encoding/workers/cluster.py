"""The same workers, as actors on a Ray cluster: one for each GPU or, without GPUs, one for each node."""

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
from embedstore.encoding.messages import Encoded, Read, Settings, ShardRange, WorkerLost, slots_for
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

LOOK_EVERY = 2.0  # seconds between looks for new nodes
PATIENCE = 900  # seconds to wait while no worker is running
IMAGES_PER = {"GPU": 250_000, "CPU": 2_000}  # the autoscaler is asked for one more for each so many images left...
AT_MOST = {"GPU": 64, "CPU": 1024}  # ...up to this. Its own max_workers has the last word.

Place = tuple[str, int | None]  # a node, and which of its GPUs


def places(nodes: Sequence[dict[str, Any]], device: str) -> dict[Place, int]:
    """Where a worker belongs now, and its cores. `nodes` are as `ray.nodes` gives them."""
    sizes = {
        node["NodeID"]: [int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU")]
        for node in nodes
        if node["Alive"]
    }
    on_gpus: dict[Place, int] = {(node, n): cpus // gpus for node, (cpus, gpus) in sizes.items() for n in range(gpus)}
    if device == "cuda" or (on_gpus and device != "cpu"):
        return on_gpus
    return {(node, None): cpus for node, (cpus, _) in sizes.items() if cpus}


def demand(device: str, images: int, *, has_gpus: bool) -> dict[str, int]:
    """With `auto` it is for GPUs, in case a group of them is scaled to zero, and until one comes for CPUs too."""
    kinds = ["CPU"] if device == "cpu" else ["GPU"] if device == "cuda" or has_gpus else ["GPU", "CPU"]
    return {kind: min(max(1, math.ceil(images / IMAGES_PER[kind])), AT_MOST[kind]) for kind in kinds}


class Placeholders:
    """Tasks that do nothing, and wait for the resources that the run would like to have.

    The autoscaler adds as many nodes for waiting tasks as its limits allow. It would drop a `request_resources` whole
    if it could not meet all of it, and such a request would outlive a killed run.
    """

    def __init__(self) -> None:
        self._task = ray.remote(max_retries=0)(lambda: None)
        self._waiting: dict[str, list[Any]] = {"CPU": [], "GPU": []}

    def ask_for(self, missing: dict[str, int]) -> None:
        for kind, tasks in self._waiting.items():
            tasks[:] = ray.wait(tasks, num_returns=len(tasks), timeout=0, fetch_local=False)[1] if tasks else []
            while len(tasks) > max(0, missing.get(kind, 0)):
                ray.cancel(tasks.pop())
            task = self._task.options(num_cpus=int(kind == "CPU"), num_gpus=int(kind == "GPU"))
            tasks += [task.remote() for _ in range(missing.get(kind, 0) - len(tasks))]


class Actor:
    """Builds its worker on the first call, where a failure can be heard."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments
        self._building = threading.Lock()
        self._worker: LocalWorker | None = None
        self._warnings: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        logging.getLogger("embedstore").addHandler(QueueHandler(self._warnings))

    def call(self, method: str, *arguments: object) -> tuple[object, list[str]]:
        """A user's mistake is returned, because a raised one would come back wrapped in a traceback."""
        warnings = []
        try:
            with self._building:
                worker = self._worker = self._worker or LocalWorker(*self._arguments)
            answer = getattr(worker, method)(*arguments)
        except EmbedstoreError as error:
            answer = EmbedstoreError(f"On the node {ray.util.get_node_ip_address()}: {error}")
        with suppress(queue.Empty):
            while True:
                warnings.append(self._warnings.get_nowait().getMessage())
        return answer, warnings


class RemoteWorker:
    def __init__(self, settings: Settings, place: Place, cores: int) -> None:
        node, gpu = place
        self.cores, self.has_started, self.is_closed = max(cores, 1), False, False
        self._actor = ray.remote(
            num_cpus=cores,
            num_gpus=int(gpu is not None),
            max_concurrency=slots_for(self.cores) + 1,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        )(Actor).remote(settings, "cpu" if gpu is None else "cuda", self.cores)
        self._started = self._actor.call.remote("is_ready")  # answered once the actor has been placed

    def is_ready(self) -> bool:
        if not self.has_started and ray.wait([self._started], timeout=1)[0]:
            self.has_started = self._get(self._started)
        return self.has_started

    def read(self, slot: int, what: Sequence[Item] | ShardRange) -> Read:
        read: Read = self._get(self._actor.call.remote("read", slot, what))
        return read

    def encode(self, slot: int, positions: Sequence[int], images_left: int) -> Encoded:
        encoded: Encoded = self._get(self._actor.call.remote("encode", slot, positions, images_left))
        return encoded

    def close(self) -> None:
        self.is_closed = True
        ray.kill(self._actor)

    def _get(self, reference: Any) -> Any:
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
    def __init__(self, address: str, settings: Settings, device: str) -> None:
        if device not in ("auto", "all", "cuda", "cpu"):
            raise EmbedstoreError(f"With --ray the device is {device!r}. Ray assigns devices: use auto, cuda or cpu.")
        if address in ("", "local"):  # a new head node asks the cloud's metadata service where it is running
            raise EmbedstoreError("--ray joins a cluster and starts none. Use `ray start`, then --ray auto.")
        self._address = address
        self._settings = settings
        self._device = device
        self._connected_here = False
        self._placeholders = Placeholders()
        self._looking, self._closed = threading.Lock(), threading.Event()

    def workers(self, backlog: Backlog) -> Iterator[RemoteWorker]:
        """Those that there is room for now, and then more as nodes join or workers die, until `close`."""
        self._connect()
        if not places(ray.nodes(), self._device):
            kinds = " or a ".join(demand(self._device, 1, has_gpus=False))
            log.warning("No Ray node has a %s yet. Waiting up to %d s for one to join.", kinds, PATIENCE)
        running: dict[Place, RemoteWorker] = {}
        deadline = time.monotonic() + PATIENCE
        while True:
            with self._looking:
                if self._closed.is_set():
                    return
                wanted = places(ray.nodes(), self._device)
                for place in [place for place, worker in running.items() if worker.is_closed or place not in wanted]:
                    running.pop(place).close()  # its node has gone, or it is a CPU's and GPUs have come
                new = {
                    place: RemoteWorker(self._settings, place, cores)
                    for place, cores in wanted.items()
                    if place not in running
                }
                have = {"GPU": sum(gpu is not None for _, gpu in wanted), "CPU": sum(wanted.values())}
                worth = demand(self._device, backlog.images_left, has_gpus=have["GPU"] > 0)
                self._placeholders.ask_for({kind: count - have[kind] for kind, count in worth.items()})
            running |= new
            yield from new.values()
            if any(worker.has_started for worker in running.values()):
                deadline = time.monotonic() + PATIENCE
            elif time.monotonic() > deadline:
                raise EmbedstoreError(
                    f"Ray had no room for a worker for {PATIENCE} s. Add a node, or see `ray status`."
                )
            self._closed.wait(LOOK_EVERY)

    def close(self) -> None:
        with self._looking:
            self._closed.set()
            self._placeholders.ask_for({})
            if self._connected_here:
                ray.shutdown()

    def _connect(self) -> None:
        if not ray.is_initialized():
            try:
                ray.init(self._address, log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as error:
                raise EmbedstoreError(f"Cannot reach Ray at {self._address}: {first_line(error)}") from error
            self._connected_here = True
