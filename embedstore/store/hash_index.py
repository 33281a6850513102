"""A multimap of 64-bit hashes at 16 bytes an entry, where a Python dict would take over 100."""

from collections.abc import Iterable, Sequence

import numpy as np

from embedstore.vectors import Indices

NOTHING = np.empty(0, np.int64)


def hashes(texts: Iterable[str]) -> Indices:
    """Python's own SipHash: the fastest at hand, and good only within this process."""
    return np.fromiter(map(hash, texts), np.int64)


def uri_keys(uris: Sequence[str]) -> tuple[Indices, Indices]:
    """A key to search by and an independent check. 64 bits alone would confuse two of a billion uris one time in 40."""
    return hashes(uris), hashes([uri + "/" for uri in uris])


def digest_keys(content_hashes: Sequence[str]) -> Indices:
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
        order = np.argsort(keys)
        self._runs.append((keys[order], values[order]))

    def find(self, keys: Indices) -> tuple[Indices, Indices]:
        """Every match, as the position in `keys` and the value."""
        order = np.argsort(keys)  # searching in order keeps the upper levels of the search in cache
        keys, positions, found = keys[order], [NOTHING], [NOTHING]
        for run, values in self._runs:
            asking, at = np.arange(len(keys)), run.searchsorted(keys)
            while len(asking):  # once more for each further entry under one key
                asking, at = asking[at < len(run)], at[at < len(run)]
                same = run[at] == keys[asking]
                asking, at = asking[same], at[same]
                positions.append(order[asking])
                found.append(values[at])
                at = at + 1
        return np.concatenate(positions), np.concatenate(found)
