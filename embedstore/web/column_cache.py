"""Keeps the columns of a store's parts in memory, so that a filter or a count reads no file."""

import threading
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from embedstore.formats.store.hash_index import HashIndex, hashes
from embedstore.formats.store.reader import Part, Snapshot
from embedstore.vectors import Indices

MAX_CACHE_BYTES = 2 << 30  # About seven million rows with ten columns. Any more are read each time.
QUESTION_COLUMNS = ("label", "origin")  # These are read from the column of the snapshot's question.


class Lookup(NamedTuple):
    """The hashes of one column of a part."""

    part: Part
    keys: Indices  # a hash for each row
    rows: HashIndex  # from a hash to its rows


class ColumnCache:
    """Holds each column of each part apart, so that a new label leaves the other columns where they are.

    Its methods raise `PartChanged` if a part is no longer that version. Threads may share one.
    """

    def __init__(self) -> None:
        self._columns: dict[tuple[str, ...], tuple[Hashable, pa.ChunkedArray]] = {}  # with the version of each
        self._lookups: dict[tuple[str, str], Lookup] = {}  # by the part's uri and the column
        self._used_bytes = 0
        self._lock = threading.Lock()
        self.is_full = False

    def read(self, store: Snapshot, part: Part, names: Sequence[str]) -> dict[str, pa.ChunkedArray]:
        """Returns these columns of a part. Those that are not in memory are read together."""
        columns = {}
        stale_versions = {}
        for name in names:
            version = store.version(part, [name])
            cached_version, cells = self._columns.get(_slot(store, part, name), (None, None))
            if cached_version == version:
                columns[name] = cells
            else:
                stale_versions[name] = version
        if stale_versions:
            table = store.read_version(part, list(stale_versions))
            for name, version in stale_versions.items():
                columns[name] = table[name]
                self._keep(_slot(store, part, name), version, table[name])
        return {name: columns[name] for name in names}

    def lookup(self, store: Snapshot, part: Part, name: str) -> Lookup:
        """Returns the hashes of `uri` or `content_hash`. They are computed once for each version of a part."""
        lookup = self._lookups.get((part.uri, name))
        if lookup is None or lookup.part != part:
            keys = hashes(self.read(store, part, [name])[name].to_pylist())
            lookup = Lookup(part, keys, HashIndex(keys, np.arange(len(keys), dtype=np.int32)))
            self._lookups[part.uri, name] = lookup
        return lookup

    def _keep(self, slot: tuple[str, ...], version: Hashable, cells: pa.ChunkedArray) -> None:
        """Keeps a column if there is room. Only its newer version evicts one."""
        with self._lock:
            if replaced := self._columns.pop(slot, None):
                self._used_bytes -= replaced[1].get_total_buffer_size()
            size = cells.get_total_buffer_size()
            if self._used_bytes + size > MAX_CACHE_BYTES:
                self.is_full = True
                return
            self._columns[slot] = (version, cells)
            self._used_bytes += size


def _slot(store: Snapshot, part: Part, name: str) -> tuple[str, ...]:
    """Returns the key under which a column is kept."""
    if name in QUESTION_COLUMNS:
        return part.uri, name, store.question
    return part.uri, name
