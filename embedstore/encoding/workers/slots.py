"""Memory that a worker shares with its loaders. A slot holds one batch: its pixels, and after them its files.

Each is a file without a name, so it is not limited by /dev/shm, and the kernel frees it however the run ends.
"""

import mmap
import os
import tempfile
from dataclasses import dataclass

import numpy as np

from embedstore.encoding.messages import MAX_BATCH
from embedstore.images.preprocess import Pixels, Preprocess

Span = tuple[int, int]  # where a file lies in a slot: offset and size


@dataclass(frozen=True)
class Slot:
    """The shared memory for one batch, which can be sent to a loader."""

    descriptor: int  # which has the same number in every loader
    stride: int  # bytes from one picture to the next

    @classmethod
    def create(cls, preprocess: Preprocess) -> "Slot":
        """Creates a slot with room for `MAX_BATCH` pictures of the model's size."""
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("embedstore-batch")
        else:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        slot = cls(descriptor, stride=3 * preprocess.width * preprocess.height)
        os.ftruncate(descriptor, slot.files_start)  # no page takes memory until it is written to
        return slot

    @property
    def files_start(self) -> int:
        """The offset at which the pixels end and the files begin."""
        return MAX_BATCH * self.stride

    def write(self, data: bytes | memoryview, offset: int) -> None:
        """Writes all of `data` at an offset. The slot grows if it must."""
        view = memoryview(data).cast("B")
        while view:
            written = os.pwrite(self.descriptor, view, offset)
            view = view[written:]
            offset += written

    def read(self, span: Span) -> bytes:
        offset, size = span
        return os.pread(self.descriptor, size, offset)

    def map_pixels(self) -> Pixels:
        """Maps the pixels as uint8 [MAX_BATCH, stride], which the model reads without a copy."""
        memory = mmap.mmap(self.descriptor, self.files_start)
        return np.frombuffer(memory, np.uint8).reshape(MAX_BATCH, -1)
