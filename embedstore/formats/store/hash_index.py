"""A multimap of 64-bit hashes at 16 bytes an entry, where a Python dict would take over 100."""

from collections.abc import Iterable, Sequence

import numpy as np

from embedstore.vectors import Indices

NOTHING = np.empty(0, np.int64)
ABSENT = -1  # the value of a key that is not in the index


def hashes(texts: Iterable[str]) -> Indices:
    """Hashes each text with Python's own SipHash, which is the fastest at hand but valid only within this process."""
    return np.fromiter(map(hash, texts), np.int64)


def uri_keys(uris: Sequence[str]) -> tuple[Indices, Indices]:
    """Returns for each uri a key to search by, and an independent check.

    64 bits alone would confuse two of a billion uris one time in 40.
    """
    return hashes(uris), hashes([uri + "/" for uri in uris])


def digest_keys(content_hashes: Iterable[str]) -> Indices:
    """Returns the first 64 bits of each SHA-256, which are the same in every process."""
    words = np.frombuffer(bytes.fromhex("".join(content_hashes)), "<i8")  # four for each hash
    return words[::4].copy()


class HashIndex:
    """A multimap held as sorted runs of doubling size, which merge like the digits of a binary counter."""

    def __init__(self, keys: Indices = NOTHING, values: Indices = NOTHING) -> None:
        self._runs: list[tuple[Indices, Indices]] = []  # keys and values, the oldest and largest run first
        self.add(keys, values)

    def add(self, keys: Indices, values: Indices) -> None:
        """Adds a value for each key. A key may have several."""
        while self._runs and len(self._runs[-1][0]) <= 2 * len(keys):
            old_keys, old_values = self._runs.pop()
            keys = np.concatenate([old_keys, keys])
            values = np.concatenate([old_values, values])
        if len(keys):
            order = np.argsort(keys, kind="stable")  # which merges sorted runs in one pass
            self._runs.append((keys[order], values[order]))

    def first(self, keys: Indices) -> Indices:
        """Returns for each key the value that was added first, or ABSENT."""
        values = np.full(len(keys), ABSENT)
        order = np.argsort(keys)  # searching in order is kinder to the cache
        sorted_keys = keys[order]
        for run_keys, run_values in reversed(self._runs):  # the oldest run comes last, and overwrites the others
            slots = run_keys.searchsorted(sorted_keys).clip(max=len(run_keys) - 1)
            is_match = run_keys[slots] == sorted_keys
            values[order[is_match]] = run_values[slots[is_match]]
        return values

    def find(self, keys: Indices) -> tuple[Indices, Indices]:
        """Returns every match, as its position in `keys` and its value."""
        order = np.argsort(keys)
        sorted_keys = keys[order]
        positions = [NOTHING]
        values = [NOTHING]
        for run_keys, run_values in self._runs:
            starts = run_keys.searchsorted(sorted_keys)
            hits = np.flatnonzero(run_keys[starts.clip(max=len(run_keys) - 1)] == sorted_keys)
            counts = run_keys.searchsorted(sorted_keys[hits], "right") - starts[hits]
            positions.append(np.repeat(order[hits], counts))
            values.append(run_values[_concatenated_ranges(starts[hits], counts)])
        return np.concatenate(positions), np.concatenate(values)


def _concatenated_ranges(starts: Indices, counts: Indices) -> Indices:
    """Joins the ranges that have these starts and lengths: [10, 20] and [2, 3] give [10, 11, 20, 21, 22]."""
    output_starts = counts.cumsum() - counts
    return np.asarray(np.repeat(starts - output_starts, counts) + np.arange(counts.sum()))
