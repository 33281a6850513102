"""The same workers, as actors on a Ray cluster. Ray decides where they run and restarts them."""

import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from embedstore.errors import EmbedstoreError, first_line
from embedstore.vectors import Indices
from embedstore.workers.local import KnownBytes, LocalWorker
from embedstore.workers.messages import Results, Settings, Task, WorkerLost

log = logging.getLogger(__name__)

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")  # or a call that outlives the run would start a cluster
try:
    import ray
except ImportError:
    raise EmbedstoreError("--ray needs Ray. Install embedstore with the extra [ray].") from None

LOOK_EVERY = 2.0  # seconds between looks for new nodes


class Actor:
    """Builds its worker on the first call, where a failure can be heard, and large arguments do not hinder restarts."""

    def __init__(self, settings: Settings, device: str, cores: int) -> None:
        self._build = partial(LocalWorker, settings, device, cores=cores)
        self._building = threading.Lock()
        self._worker: LocalWorker | None = None

    def ping(self) -> bool:
        return True

    def encode(self, tasks: Sequence[Task], known: Indices) -> Results | EmbedstoreError:
        """A user's mistake is returned, because a raised one would come back wrapped in a traceback."""
        try:
            with self._building:
                worker = self._worker = self._worker or self._build(KnownBytes(known))
            return worker.encode(tasks)
        except EmbedstoreError as error:
            return EmbedstoreError(f"On the node {ray.util.get_node_ip_address()}: {error}")


class RemoteWorker:
    def __init__(self, actor: Any, known: Any) -> None:
        self._actor = actor
        self._known = known  # a reference: each node fetches the array once, and maps it
        self._ping = actor.ping.remote()  # answered once the actor has been placed and started

    def wait_until_ready(self) -> bool:
        try:
            return bool(ray.get(self._ping, timeout=1))
        except ray.exceptions.GetTimeoutError:
            return False
        except ray.exceptions.ActorUnavailableError:
            time.sleep(1)
            self._ping = self._actor.ping.remote()
            return False
        except ray.exceptions.ActorDiedError as error:
            raise EmbedstoreError(f"A worker cannot start. Is embedstore on every node? {error}") from error

    def encode(self, tasks: Sequence[Task]) -> Results:
        # Ray could retry the call itself, but only on this actor, whose node may be gone for good.
        try:
            answer: Results | EmbedstoreError = ray.get(self._actor.encode.remote(tasks, self._known))
        except (
            ray.exceptions.RayActorError,
            ray.exceptions.ObjectLostError,
            ray.exceptions.OutOfMemoryError,
        ) as error:
            self._ping = self._actor.ping.remote()
            raise WorkerLost(first_line(error)) from error
        if isinstance(answer, EmbedstoreError):
            raise answer
        return answer

    def close(self) -> None:
        ray.kill(self._actor)


class Cluster:
    """Keeps as many actors as there is room for: one a GPU or, without GPUs, one a node."""

    def __init__(self, address: str, settings: Settings, device: str) -> None:
        if device not in ("auto", "all", "cuda", "cpu"):
            raise EmbedstoreError(f"With --ray the device is {device!r}. Ray assigns devices: use auto, cuda or cpu.")
        if address in ("", "local"):  # a new head node asks the cloud's metadata service where it is running
            raise EmbedstoreError("--ray joins a cluster and starts none. Use `ray start`, then --ray auto.")
        self._address = address
        self._settings = settings
        self._device = device
        self._connected_here = False
        self._closed = threading.Event()

    def workers(self, known: Indices) -> Iterator[RemoteWorker]:
        """Those that there is room for now, and then more as nodes join, until `close`."""
        if not ray.is_initialized():
            try:
                ray.init(self._address, log_to_driver=False, logging_level=logging.ERROR)
            except (ConnectionError, ValueError) as error:
                raise EmbedstoreError(f"Cannot reach Ray at {self._address}: {first_line(error)}") from error
            self._connected_here = True
        shared, started = ray.put(known), 0
        gpus = self._device == "cuda" or (self._device != "cpu" and "GPU" in ray.cluster_resources())
        log.info("Encoding on Ray, with a worker for each %s that is there or joins.", "GPU" if gpus else "node")
        while not self._closed.is_set():
            for actor in self._start_actors(gpus, beyond=started):
                started += 1
                yield RemoteWorker(actor, shared)
            self._closed.wait(LOOK_EVERY)

    def close(self) -> None:
        self._closed.set()
        if self._connected_here:
            ray.shutdown()

    def _start_actors(self, gpus: bool, beyond: int) -> list[Any]:
        resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        # cores, places. Every actor asks for the smallest share, so that it can be restarted on any node.
        nodes = [(int(each.get("CPU", 0)), int(each.get("GPU", 0)) if gpus else 1) for each in resources]
        if not (nodes := [(cores, places) for cores, places in nodes if cores and places]):
            return []
        share = min(cores // places for cores, places in nodes)
        room = sum(places if gpus else cores // share for cores, places in nodes)
        actor = ray.remote(num_cpus=share, num_gpus=int(gpus), max_restarts=-1, max_concurrency=share + 4)(Actor)
        return [actor.remote(self._settings, "cuda" if gpus else "cpu", max(share, 1)) for _ in range(room - beyond)]
