"""Memory that a worker shares with its loaders. A slot holds one batch: its pixels, and after them its files.

Each is a file without a name, so it is not limited by /dev/shm, and the kernel frees it however the run ends.
"""

import mmap
import os
import tempfile
from dataclasses import dataclass

import numpy as np

from embedstore.encoding.messages import LARGEST_BATCH
from embedstore.images.preprocess import Pixels, Preprocess

Span = tuple[int, int]  # where a file lies in a slot: offset and size


@dataclass(frozen=True)
class Slot:
    descriptor: int  # which has the same number in every loader
    stride: int  # bytes from one picture to the next

    @classmethod
    def create(cls, preprocess: Preprocess) -> "Slot":
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("embedstore-batch")
        else:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        slot = cls(descriptor, 3 * preprocess.width * preprocess.height)
        os.ftruncate(descriptor, slot.files_start)  # no page takes memory until it is written to
        return slot

    @property
    def files_start(self) -> int:
        return LARGEST_BATCH * self.stride

    def write(self, data: bytes | memoryview, offset: int) -> None:
        view = memoryview(data).cast("B")
        while view:
            written = os.pwrite(self.descriptor, view, offset)
            view, offset = view[written:], offset + written

    def read(self, span: Span) -> bytes:
        return os.pread(self.descriptor, span[1], span[0])

    def map_pixels(self) -> Pixels:
        """[LARGEST_BATCH, stride], which the model reads without a copy."""
        return np.frombuffer(mmap.mmap(self.descriptor, self.files_start), np.uint8).reshape(LARGEST_BATCH, -1)
