"""Starts a worker for each device of this machine."""

import math
import shutil
from collections.abc import Sequence
from typing import Any

from embedstore.encoding.messages import Cut, Encoded, Read, Settings, ShardRange, Worker
from embedstore.encoding.workers.children import Child, ChildDied
from embedstore.encoding.workers.local import LocalWorker
from embedstore.errors import EmbedstoreError
from embedstore.resources import usable_cores
from embedstore.sources.items import Item


def local_workers(settings: Settings, devices: str) -> list[Worker]:
    """Starts a worker for each device in a list such as `cuda:0,cuda:1`, or `all`. They share the cores equally."""
    names = [name.strip() for name in devices.split(",")]
    if names == ["all"]:
        import torch

        names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        if not names:
            names = ["auto"]

    # In the coordinator's process, a GPU would stand idle whenever the coordinator held the GIL.
    needs_process = len(names) > 1 or _may_be_cuda(names[0])
    worker_class = ProcessWorker if needs_process else LocalWorker
    cores = math.ceil(usable_cores() / len(names))
    return [worker_class(settings, name, cores) for name in names]


def _may_be_cuda(device: str) -> bool:
    """Returns whether a device may turn out to be a GPU. torch would know, but it is too slow to import for this."""
    return device.startswith("cuda") or (device == "auto" and shutil.which("nvidia-smi") is not None)


class ProcessWorker:
    """A `LocalWorker` in a child process, with a GIL and a CUDA context of its own."""

    kind = LocalWorker  # the class of the worker in the child

    def __init__(self, settings: Settings, device: str, cores: int) -> None:
        self.cores = cores
        self._device = device
        self._child = Child(self.kind, settings, device, cores)

    def is_ready(self) -> bool:
        return bool(self._call("is_ready"))

    def read(self, slot: int, images: Sequence[Item] | ShardRange) -> Read:
        read: Read = self._call("read", slot, images)
        return read

    def cut(self, slot: int, cuts: Sequence[Cut], count: int) -> Read:
        read: Read = self._call("cut", slot, cuts, count)
        return read

    def encode(self, slot: int, positions: Sequence[int], images_left: int) -> Encoded:
        encoded: Encoded = self._call("encode", slot, positions, images_left)
        return encoded

    def close(self) -> None:
        self._child.kill()

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            return self._child.call(method, *arguments)
        except ChildDied as death:
            raise EmbedstoreError(f"The worker of {self._device} {death}. Run the same command again.") from None
