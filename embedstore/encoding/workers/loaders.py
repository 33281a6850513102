"""A worker's loader processes, started as they are needed, and what happens when one dies."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from embedstore.encoding.messages import Cut, Read, ShardRange, slots_for
from embedstore.encoding.workers.children import Child, ChildDied
from embedstore.encoding.workers.loader import ImageInfo, Loader, Outcome
from embedstore.encoding.workers.slots import Slot, Span
from embedstore.formats.store.fragments import Kind
from embedstore.images.plain_jpegs import PlainJpeg
from embedstore.images.preprocess import Preprocess
from embedstore.resources import usable_cores, usable_memory
from embedstore.sources.items import Failure, Item
from embedstore.sources.source import Source
from embedstore.storage.http import PROCESSES

TIMEOUT = 120  # seconds to decode a batch, or to read FILES_PER_TIMEOUT files
FILES_PER_TIMEOUT = 8
LOADER_ENVIRONMENT = {
    # glibc would hand each picture's memory back to the kernel, and take a page fault for every 4 kB of the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "OPENBLAS_NUM_THREADS": "1",
}
# To decode on one more core takes two loaders of about 100 MB each, a large photo's pixels, and a batch of files.
BYTES_PER_CORE = 400 << 20
TORCH_BYTES = 1 << 30  # torch, the coordinator and a batch's activations


def affordable_cores(cores: int, model_bytes: int) -> int:
    """Returns how many of a worker's cores can have loaders, in its share of the machine's or container's memory."""
    memory_share = usable_memory() * min(1, cores / usable_cores())
    bytes_for_loaders = int(memory_share - model_bytes - TORCH_BYTES)
    return max(1, min(cores, bytes_for_loaders // BYTES_PER_CORE))


@dataclass
class FilesToCut:
    """The files of one slot that have yet to be cut to their end, each with its span and its hash."""

    waiting: deque[tuple[Cut, Span, str]]
    loader: Child | None = None  # which has begun the first of them


class Loaders:
    """A thread-safe pool of loader processes, and the slots that they share with the worker."""

    def __init__(
        self, preprocess: Preprocess, *, exact: bool, cores: int, model_bytes: int, kinds: frozenset[Kind] = frozenset()
    ) -> None:
        """`kinds` are as for `Loader`."""
        self._kinds = kinds
        self.slots = [Slot.create(preprocess) for _ in range(slots_for(cores))]
        self._preprocess = preprocess
        self._exact = exact
        self._cores = affordable_cores(cores, model_bytes)
        self._read_permits = threading.Semaphore(self._cores)
        self._decode_permits = threading.Semaphore(self._cores)
        self._batches_decoding = 0  # including those that wait for a permit
        self._lock = threading.Lock()
        self._all: set[Child] = set()
        self._idle: list[Child] = []
        self._in_containers: dict[Source, Child] = {}  # each waits where its last range ended
        self._closed = False

    @property
    def are_all_decoding(self) -> bool:
        """Whether a further batch would have to wait for a core."""
        return self._batches_decoding >= self._cores

    def read_files(self, slot: Slot, items: Sequence[Item]) -> tuple[Read, list[Span]]:
        """Reads loose files into a slot. A file that crashes or hangs its loader becomes a failure."""
        with self._read_permits:
            with suppress(ChildDied):
                return self._read_files(slot, slot.files_start, items)
            return self._read_one_by_one(slot, items)

    def read_shard_range(self, slot: Slot, shard_range: ShardRange, tries: int = 2) -> tuple[Read, list[Span]]:
        """Reads a range of a container into a slot. If a loader dies on every try, the container is a failure."""
        source = shard_range.source
        with self._lock:
            loader = self._in_containers.pop(source, None) or self._take_loader()
        try:
            read, spans = loader.call("read_shard_range", slot, shard_range)
        except ChildDied as death:
            if tries > 1:
                return self.read_shard_range(slot, shard_range, tries - 1)
            file_name = source.root.rpartition("/")[2]
            failure = Failure(source.root, file_name, str(death), hides_images=True)
            return Read(failures=[failure], has_ended=True), []

        with self._lock:
            if read.has_ended or source in self._in_containers:
                self._idle.append(loader)
            else:
                self._in_containers[source] = loader
            if len(self._in_containers) > self._cores + 1:  # other workers have finished the oldest
                oldest = next(iter(self._in_containers))
                self._idle.append(self._in_containers.pop(oldest))
        return read, spans

    def decode(self, slot: Slot, spans: Sequence[Span]) -> tuple[list[Outcome], float]:
        """Decodes files into the slot's rows. Returns the outcome of each, and the seconds that it took."""
        with self._counted_as_decoding(), self._decode_permits:
            started = time.perf_counter()
            try:
                outcomes = self._call("decode", slot, 0, spans, timeout=TIMEOUT)
            except ChildDied:
                outcomes = self._decode_one_by_one(slot, spans)
            return outcomes, time.perf_counter() - started

    def cut(self, slot: Slot, files: FilesToCut, count: int) -> tuple[Read, list[ImageInfo]]:
        """Cuts up to `count` further fragments into the slot's rows. A file that crashes its loader is a failure."""
        read = Read()
        infos: list[ImageInfo] = []
        with self._counted_as_decoding(), self._decode_permits:
            started = time.perf_counter()
            while files.waiting and len(infos) < count:
                file_read, file_infos = self._cut_first(slot, files, len(infos), count - len(infos))
                read.extend(file_read)
                infos += file_infos
                if not file_read.has_ended:
                    break
                files.waiting.popleft()
            return replace(read, has_ended=not files.waiting, seconds=time.perf_counter() - started), infos

    def inspect(self, slot: Slot, spans: Sequence[Span]) -> list[PlainJpeg | None]:
        """Returns the header of each file that a GPU could decode, and None for the others.

        A loader does it, because reading the headers would hold this process's GIL for longer than the model takes.
        """
        try:
            return list(self._call("inspect", slot, spans, timeout=TIMEOUT))
        except ChildDied:
            return [None] * len(spans)

    def close(self) -> None:
        """Kills every loader, and refuses to start more."""
        with self._lock:
            self._closed = True
            for loader in self._all:
                loader.kill()

    def __del__(self) -> None:
        """Frees the slots. `close` cannot, since a thread that has yet to hear of it may still use one."""
        for slot in getattr(self, "slots", ()):
            os.close(slot.descriptor)

    def _read_files(self, slot: Slot, offset: int, items: Sequence[Item]) -> tuple[Read, list[Span]]:
        timeout = TIMEOUT * math.ceil(len(items) / FILES_PER_TIMEOUT)
        read, spans = self._call("read_files", slot, offset, items, timeout=timeout)
        return read, spans

    def _read_one_by_one(self, slot: Slot, items: Sequence[Item]) -> tuple[Read, list[Span]]:
        """Reads files singly, to find the one that killed a loader. There is none if it was killed from outside."""
        read = Read()
        spans: list[Span] = []
        offset = slot.files_start
        for item in items:
            try:
                file_read, file_spans = self._read_files(slot, offset, [item])
            except ChildDied as death:
                read.failures.append(Failure(item.uri, item.path, str(death)))
                continue
            read.extend(file_read)
            spans += file_spans
            offset += sum(size for _, size in file_spans)
        return read, spans

    def _decode_one_by_one(self, slot: Slot, spans: Sequence[Span]) -> list[Outcome]:
        """Decodes files singly, to find the one that killed a loader."""
        outcomes: list[Outcome] = []
        row = 0
        for span in spans:
            try:
                [outcome] = self._call("decode", slot, row, [span], timeout=TIMEOUT)
            except ChildDied as death:
                outcome = str(death)
            outcomes.append(outcome)
            if not isinstance(outcome, str):
                row += 1
        return outcomes

    def _cut_first(self, slot: Slot, files: FilesToCut, row: int, count: int) -> tuple[Read, list[ImageInfo]]:
        """Goes on with the first of the files. Its loader serves nothing else until that has ended."""
        cut, span, file_hash = files.waiting[0]
        try:
            if files.loader is None:
                with self._lock:
                    files.loader = self._take_loader()
                files.loader.call("start_cutting", slot, cut, span, file_hash, timeout=TIMEOUT)
            read, infos = files.loader.call("cut", slot, row, count, timeout=TIMEOUT)
        except ChildDied as death:
            files.loader = None
            failure = Failure(cut.file.uri, cut.file.path, str(death), hides_images=True)
            return Read(failures=[failure], has_ended=True), []
        if read.has_ended:
            with self._lock:
                self._idle.append(files.loader)
            files.loader = None
        return read, infos

    def _call(self, method: str, *arguments: object, timeout: float) -> Any:
        """Calls a method of any free loader. One that dies does not go back to the pool."""
        with self._lock:
            loader = self._take_loader()
        answer = loader.call(method, *arguments, timeout=timeout)
        with self._lock:
            self._idle.append(loader)
        return answer

    def _take_loader(self) -> Child:
        """Returns an idle loader, or else starts one. The caller holds the lock."""
        if self._closed:
            raise RuntimeError("The run has ended.")
        if self._idle:
            return self._idle.pop()
        environment = LOADER_ENVIRONMENT | {PROCESSES: str(self._cores)}
        descriptors = [slot.descriptor for slot in self.slots]
        loader = Child(
            Loader, self._preprocess, self._exact, self._kinds, descriptors=descriptors, environment=environment
        )
        self._all.add(loader)
        return loader

    @contextmanager
    def _counted_as_decoding(self) -> Iterator[None]:
        with self._lock:
            self._batches_decoding += 1
        try:
            yield
        finally:
            with self._lock:
                self._batches_decoding -= 1
