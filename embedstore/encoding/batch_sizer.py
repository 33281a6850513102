"""Chooses how large a worker's batches are, and how many it has at once, from the timings of its last batch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from embedstore.encoding.backlog import MAX_BATCH_BYTES
from embedstore.encoding.messages import MAX_BATCH, Read, slots_for

MIN_BATCH = 2  # images, however slow the model is
EFFICIENT_BATCH = 8  # a CPU's matrix multiplication slows down with fewer images
MAX_STAGE_SECONDS = 4.0  # for which one batch may be decoded, or be in the model
READ_GROWTH = 4  # after a batch of nothing but copies, this many times as many images are read


@dataclass(frozen=True)
class BatchSizer:
    """The current batch sizes of one worker."""

    read_size: int = EFFICIENT_BATCH  # images to read at a time: more than are encoded, where many are copies
    encode_size: int = EFFICIENT_BATCH  # images to encode at a time
    at_once: int = 2  # batches in flight

    def after(self, read: Read, encoded: int, seconds: Mapping[str, float], cores: int) -> "BatchSizer":
        """Returns the sizes to use after a batch in which `encoded` of the images read needed encoding.

        A batch should take about a second, so that little is ever unsaved. Enough should be in flight that the model
        never waits.
        """
        if not read.items:
            return self
        model_seconds = max(seconds.get("model", 0), 1e-6)
        decode_seconds = seconds.get("decode", 0)

        if encoded:
            encode_size = _encode_size(encoded, model_seconds, decode_seconds)
            read_size = encode_size * len(read.items) // encoded
        else:
            encode_size = self.encode_size
            read_size = READ_GROWTH * self.read_size

        bytes_read = max(1, sum(item.size for item in read.items))
        fits_in_memory = MAX_BATCH_BYTES * len(read.items) // bytes_read
        read_size = max(1, min(read_size, fits_in_memory, MAX_BATCH))

        batches_loading = math.ceil((read.seconds + decode_seconds) / model_seconds)
        at_once = min(batches_loading + 2, slots_for(cores))
        return BatchSizer(read_size, encode_size, at_once)


def _encode_size(images: int, model_seconds: float, decode_seconds: float) -> int:
    """Returns the power of two that is nearest to a second's work for the model, within the limits."""
    wanted = max(images / model_seconds, EFFICIENT_BATCH)
    allowed = images * MAX_STAGE_SECONDS / max(model_seconds, decode_seconds)
    power_of_two: int = 2 ** round(math.log2(min(wanted, allowed)))
    return min(max(power_of_two, MIN_BATCH), MAX_BATCH)
