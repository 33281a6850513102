"""How large a worker's batches should be, and how many it needs at once, going by how its last one went."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from embedstore.encoding.backlog import BATCH_BYTES
from embedstore.encoding.messages import LARGEST_BATCH, Read, slots_for

SMALLEST_BATCH = 2
EFFICIENT_BATCH = 8  # a CPU's matrix multiplication slows down with fewer
LONGEST_STAGE = 4.0  # seconds for which one batch may be decoded, or in the model


@dataclass(frozen=True)
class BatchSizer:
    read: int = EFFICIENT_BATCH  # images to read at a time: more than are encoded, where many are copies
    encode: int = EFFICIENT_BATCH
    at_once: int = 2

    def after(self, read: Read, encoded: int, seconds: Mapping[str, float], cores: int) -> "BatchSizer":
        """Batches of about a second, so that little is ever unsaved, and enough at once that the model never waits."""
        if not read.items:
            return self
        batch, model, decoding = self.encode, max(seconds.get("model", 0), 1e-6), seconds.get("decode", 0)
        if encoded:
            wanted, allowed = max(encoded / model, EFFICIENT_BATCH), encoded * LONGEST_STAGE / max(model, decoding)
            batch = min(max(2 ** round(math.log2(min(wanted, allowed))), SMALLEST_BATCH), LARGEST_BATCH)
        in_memory = BATCH_BYTES * len(read.items) // max(1, sum(item.size for item in read.items))
        to_read = batch * len(read.items) // encoded if encoded else 4 * self.read
        at_once = min(math.ceil((read.seconds + decoding) / model) + 2, slots_for(cores))
        return BatchSizer(max(1, min(to_read, in_memory, LARGEST_BATCH)), batch, at_once)
