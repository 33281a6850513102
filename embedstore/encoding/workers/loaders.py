"""A worker's loader processes, started as they are needed, and what happens when one dies."""

import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from embedstore.encoding.messages import Read, ShardRange, slots_for
from embedstore.encoding.workers.children import Child, ChildDied
from embedstore.encoding.workers.loader import Facts, Loader
from embedstore.encoding.workers.slots import Slot, Span
from embedstore.images.plain_jpegs import PlainJpeg
from embedstore.images.preprocess import Preprocess
from embedstore.resources import usable_cores, usable_memory
from embedstore.sources.items import Failure, Item
from embedstore.sources.source import Source
from embedstore.storage.http import PROCESSES

TIMEOUT = 120  # seconds to decode a batch, or to read eight files
# glibc would hand each picture's memory back to the kernel, and take a page fault for every 4 kB of the next.
ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "OPENBLAS_NUM_THREADS": "1",
}
# To decode on one more core takes two loaders of about 100 MB each, a large photo's pixels, and a batch of files.
BYTES_A_CORE = 400 << 20
TORCH_BYTES = 1 << 30  # torch, the coordinator and a batch's activations


def affordable_cores(cores: int, model_bytes: int) -> int:
    """How many of a worker's cores can have loaders, within its share of the machine's or the container's memory."""
    share = usable_memory() * min(1, cores / usable_cores())
    return max(1, min(cores, int(share - model_bytes - TORCH_BYTES) // BYTES_A_CORE))


class Loaders:
    def __init__(self, preprocess: Preprocess, *, exact: bool, cores: int, model_bytes: int) -> None:
        self.slots = [Slot.create(preprocess) for _ in range(slots_for(cores))]
        self._decoding = 0  # batches that are being decoded, or are waiting to be
        self._arguments = preprocess, exact
        self._cores = affordable_cores(cores, model_bytes)
        self._readers = threading.Semaphore(self._cores)
        self._decoders = threading.Semaphore(self._cores)
        self._lock = threading.Lock()
        self._all: set[Child] = set()
        self._idle: list[Child] = []
        self._in_containers: dict[Source, Child] = {}  # each waits where its last stretch ended
        self._closed = False

    @property
    def are_all_decoding(self) -> bool:
        return self._decoding >= self._cores

    def read_files(self, slot: Slot, items: Sequence[Item]) -> tuple[Read, list[Span]]:
        with self._readers:
            try:
                return self._read_files(slot, slot.files_start, items)
            except ChildDied:
                pass
            # One at a time now, to find the file at fault. There is none if the loader was killed from outside.
            read, spans = Read(), list[Span]()
            for item in items:
                try:
                    one, span = self._read_files(slot, sum(spans[-1]) if spans else slot.files_start, [item])
                except ChildDied as death:
                    one, span = Read(failures=[Failure(item.uri, item.path, str(death))]), []
                read = Read(
                    read.items + one.items, read.content_hashes + one.content_hashes, read.failures + one.failures
                )
                spans += span
            return read, spans

    def read_stretch(self, slot: Slot, stretch: ShardRange, tries: int = 2) -> tuple[Read, list[Span]]:
        source = stretch.source
        with self._lock:
            loader = self._in_containers.pop(source, None) or self._take()
        try:
            read, spans = loader.call("read_stretch", slot, stretch)
        except ChildDied as death:
            if tries > 1:
                return self.read_stretch(slot, stretch, tries - 1)
            failure = Failure(source.root, source.root.rpartition("/")[2], str(death), hides_images=True)
            return Read(failures=[failure], has_ended=True), []
        with self._lock:
            if read.has_ended or self._in_containers.setdefault(source, loader) is not loader:
                self._idle.append(loader)
            if len(self._in_containers) > self._cores + 1:  # other workers have finished the oldest
                self._idle.append(self._in_containers.pop(next(iter(self._in_containers))))
        return read, spans

    def decode(self, slot: Slot, spans: Sequence[Span]) -> tuple[list[Facts | str], float]:
        """As `Loader.decode`, and the seconds that it took."""
        with self._counted(), self._decoders:
            started, outcomes = time.perf_counter(), []
            try:
                outcomes = self._call("decode", slot, 0, spans, timeout=TIMEOUT)
            except ChildDied:
                for span in spans:  # one at a time now, to find the image at fault
                    try:
                        row = sum(not isinstance(each, str) for each in outcomes)
                        outcomes += self._call("decode", slot, row, [span], timeout=TIMEOUT)
                    except ChildDied as death:
                        outcomes.append(str(death))
            return outcomes, time.perf_counter() - started

    def inspect(self, slot: Slot, spans: Sequence[Span]) -> list[PlainJpeg | None]:
        """In a loader, because reading the headers would hold this process's GIL for longer than the model takes."""
        try:
            return list(self._call("inspect", slot, spans, timeout=TIMEOUT))
        except ChildDied:
            return [None] * len(spans)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for loader in self._all:
                loader.kill()

    def __del__(self) -> None:
        """Not before, since a thread that has yet to hear of `close` may still use a slot."""
        for slot in getattr(self, "slots", ()):
            os.close(slot.descriptor)

    def _read_files(self, slot: Slot, offset: int, items: Sequence[Item]) -> tuple[Read, list[Span]]:
        read, spans = self._call("read_files", slot, offset, items, timeout=TIMEOUT * math.ceil(len(items) / 8))
        return read, spans

    def _call(self, method: str, *arguments: object, timeout: float) -> Any:
        with self._lock:
            loader = self._take()
        answer = loader.call(method, *arguments, timeout=timeout)
        with self._lock:
            self._idle.append(loader)
        return answer

    def _take(self) -> Child:
        if self._closed:
            raise RuntimeError("The run has ended.")
        if self._idle:
            return self._idle.pop()
        environment = ENVIRONMENT | {PROCESSES: str(self._cores)}
        descriptors = [slot.descriptor for slot in self.slots]
        self._all.add(loader := Child(Loader, *self._arguments, descriptors=descriptors, environment=environment))
        return loader

    @contextmanager
    def _counted(self) -> Iterator[None]:
        with self._lock:
            self._decoding += 1
        try:
            yield
        finally:
            with self._lock:
                self._decoding -= 1
