"""A multimap of 64-bit hashes at 16 bytes an entry, where a Python dict would take over 100."""

from collections.abc import Iterable, Sequence

import numpy as np

from embedstore.vectors import Indices

NOTHING = np.empty(0, np.int64)
ABSENT = -1


def hashes(texts: Iterable[str]) -> Indices:
    """Python's own SipHash: the fastest at hand, and good only within this process."""
    return np.fromiter(map(hash, texts), np.int64)


def uri_keys(uris: Sequence[str]) -> tuple[Indices, Indices]:
    """A key to search by and an independent check. 64 bits alone would confuse two of a billion uris one time in 40."""
    return hashes(uris), hashes([uri + "/" for uri in uris])


def digest_keys(content_hashes: Iterable[str]) -> Indices:
    """The first 64 bits of each SHA-256, the same in every process."""
    return np.frombuffer(bytes.fromhex("".join(content_hashes)), "<i8")[::4].copy()


class HashIndex:
    """Sorted runs of doubling size, merged like the digits of a binary counter."""

    def __init__(self, keys: Indices = NOTHING, values: Indices = NOTHING) -> None:
        self._runs: list[tuple[Indices, Indices]] = []
        self.add(keys, values)

    def add(self, keys: Indices, values: Indices) -> None:
        while self._runs and len(self._runs[-1][0]) <= 2 * len(keys):
            old_keys, old_values = self._runs.pop()
            keys, values = np.concatenate([old_keys, keys]), np.concatenate([old_values, values])
        if len(keys):
            order = np.argsort(keys, kind="stable")  # which merges sorted runs in one pass
            self._runs.append((keys[order], values[order]))

    def first(self, keys: Indices) -> Indices:
        """For each key the value that was added first, or ABSENT."""
        found, order = np.full(len(keys), ABSENT), np.argsort(keys)  # searching in order is kinder to the cache
        keys = keys[order]
        for run, values in reversed(self._runs):
            at = run.searchsorted(keys).clip(max=len(run) - 1)
            same = run[at] == keys
            found[order[same]] = values[at[same]]
        return found

    def find(self, keys: Indices) -> tuple[Indices, Indices]:
        """Every match, as the position in `keys` and the value."""
        order = np.argsort(keys)
        keys, positions, found = keys[order], [NOTHING], [NOTHING]
        for run, values in self._runs:
            starts = run.searchsorted(keys)
            hits = np.flatnonzero(run[starts.clip(max=len(run) - 1)] == keys)
            counts = run.searchsorted(keys[hits], "right") - starts[hits]
            positions.append(np.repeat(order[hits], counts))
            found.append(values[np.repeat(starts[hits] - counts.cumsum() + counts, counts) + np.arange(counts.sum())])
        return np.concatenate(positions), np.concatenate(found)
