"""Tracks which bytes have a vector already, or are about to get one. Workers on every machine go by this one answer."""

import threading
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.encoding.catalog import Catalog
from embedstore.formats.store.hash_index import ABSENT, NOTHING, HashIndex, digest_keys
from embedstore.formats.store.rows import CONTENT_COLUMNS, Row, to_rows
from embedstore.formats.store.writer import Writer
from embedstore.vectors import Indices

# Originals are kept in memory, so that a picture that keeps recurring is read from the store once.
MAX_CACHED_ORIGINALS = 4096


class KnownContents:
    """An index of the content hashes that are stored, being encoded, or written by this run.

    It goes by the catalog's row numbers, so it must be made before the run first changes which rows a part holds.
    """

    def __init__(self, catalog: Catalog, writer: Writer) -> None:
        self._catalog = catalog
        self._writer = writer
        store = writer.store
        hashes_by_part = (store.read(part, ["content_hash"])["content_hash"].to_pylist() for part in store.parts)
        keys = np.concatenate([NOTHING, *map(digest_keys, hashes_by_part)])
        outdated_last = np.argsort(catalog.rows["outdated"], kind="stable")
        self._stored = HashIndex(keys[outdated_last], outdated_last)  # the rows that had a content when the run began
        self._claimed = HashIndex()  # a set: its values mean nothing
        self._written = HashIndex()  # the part in which this run put a content's vector
        self._cached_originals: dict[str, Row] = {}
        self._lock = threading.Lock()

    def claim(self, content_hashes: Sequence[str]) -> list[int]:
        """Returns the positions of the contents that the caller must encode. No later caller is given them."""
        keys, first_positions = np.unique(digest_keys(content_hashes), return_index=True)
        is_new = self._stored_parts(keys) == ABSENT
        with self._lock:
            is_new &= self._claimed.first(keys) == ABSENT
            self._claimed.add(keys[is_new], np.zeros(is_new.sum(), np.int8))
        return sorted(first_positions[is_new].tolist())

    def note_written(self, content_hashes: Sequence[str], parts: Indices) -> None:
        """Records the part that each content's new vector went into."""
        self._written.add(digest_keys(content_hashes), parts)

    def originals(self, content_hashes: Collection[str]) -> dict[str, Row]:
        """Returns the columns that a copy takes from its original in the store, by content hash.

        A content is left out if it has no row, as when the row has been overwritten meanwhile.
        """
        originals = {}
        uncached = []
        for content_hash in content_hashes:
            if content_hash in self._cached_originals:
                originals[content_hash] = self._cached_originals[content_hash]
            else:
                uncached.append(content_hash)

        keys = digest_keys(uncached)
        written_parts = self._written.first(keys)
        parts = np.where(written_parts != ABSENT, written_parts, self._stored_parts(keys))
        for part in np.unique(parts[parts != ABSENT]).tolist():
            wanted = pa.array(uncached).filter(parts == part)
            table = self._writer.read(part)
            table = table.filter(pc.is_in(table["content_hash"], wanted))
            table = table.filter(~self._catalog.requirements.outdated(table))
            for row in to_rows(table):
                originals[row["content_hash"]] = {column: row[column] for column in CONTENT_COLUMNS}

        self._cached_originals = originals if len(originals) <= MAX_CACHED_ORIGINALS else {}
        return originals

    def stored_rows(self, content_hashes: Sequence[str]) -> tuple[Indices, Indices]:
        """Finds every catalog row that has one of these contents. Returns the contents' positions, and the rows."""
        return self._stored.find(digest_keys(content_hashes))

    def _stored_parts(self, keys: Indices) -> Indices:
        """Returns the part that had a usable vector for each content when the run began, or ABSENT."""
        rows = self._stored.first(keys)
        is_stored = rows != ABSENT
        stored = self._catalog.rows[rows[is_stored]]
        parts = np.full(len(keys), ABSENT)
        parts[is_stored] = np.where(stored["outdated"], ABSENT, stored["part"])
        return parts
