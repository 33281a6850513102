"""Which bytes have a vector already, or are about to get one. Workers on every machine go by this one answer."""

import threading
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.encoding.catalog import Catalog
from embedstore.formats.store.hash_index import ABSENT, NOTHING, HashIndex, digest_keys
from embedstore.formats.store.rows import FROM_THE_BYTES, Row, to_rows
from embedstore.formats.store.writer import Writer
from embedstore.vectors import Indices

REMEMBERED = 4096  # originals kept in memory, so that a picture that keeps recurring is read from the store once


class KnownContents:
    """Made before the run first changes which rows a part holds, since it goes by the catalog's row numbers."""

    def __init__(self, catalog: Catalog, writer: Writer) -> None:
        self._catalog, self._writer = catalog, writer
        store = writer.store
        keys = np.concatenate(
            [NOTHING, *(digest_keys(store.read(part, ["content_hash"])[0].to_pylist()) for part in store.parts)]
        )
        good_first = np.argsort(catalog.rows["outdated"], kind="stable")
        self._stored = HashIndex(keys[good_first], good_first)  # content -> the rows that had it when the run began
        self._claimed = HashIndex()
        self._written = HashIndex()  # content -> the part that this run put its vector in
        self._remembered: dict[str, Row] = {}
        self._lock = threading.Lock()

    def claim(self, content_hashes: Sequence[str]) -> list[int]:
        """The positions of those that need encoding. From now on none of them does."""
        keys, firsts = np.unique(digest_keys(content_hashes), return_index=True)
        new = self._stored_part(keys) == ABSENT
        with self._lock:
            new &= self._claimed.first(keys) == ABSENT
            self._claimed.add(keys[new], np.zeros(new.sum(), np.int8))
        return sorted(firsts[new].tolist())

    def note_written(self, content_hashes: Sequence[str], parts: Indices) -> None:
        self._written.add(digest_keys(content_hashes), parts)

    def originals(self, content_hashes: Collection[str]) -> dict[str, Row]:
        """By content, the columns that a copy takes from the store. A row may have been overwritten meanwhile."""
        found = {each: self._remembered[each] for each in content_hashes if each in self._remembered}
        wanted = [each for each in content_hashes if each not in found]
        keys = digest_keys(wanted)
        parts = np.where((written := self._written.first(keys)) != ABSENT, written, self._stored_part(keys))
        for part in np.unique(parts[parts != ABSENT]).tolist():
            table = self._writer.read(part)
            table = table.filter(pc.is_in(table["content_hash"], pa.array(wanted).filter(parts == part)))
            for row in to_rows(table.filter(~self._catalog.standard.outdated(table))):
                found[row["content_hash"]] = {column: row[column] for column in FROM_THE_BYTES}
        self._remembered = found if len(found) <= REMEMBERED else {}
        return found

    def stored_rows(self, content_hashes: Sequence[str]) -> tuple[Indices, Indices]:
        """Every row of the catalog that has one of these contents: the content's position, and the row."""
        return self._stored.find(digest_keys(content_hashes))

    def _stored_part(self, keys: Indices) -> Indices:
        parts, rows = np.full(len(keys), ABSENT), self._stored.first(keys)
        stored = self._catalog.rows[rows[rows != ABSENT]]
        parts[rows != ABSENT] = np.where(stored["outdated"], ABSENT, stored["part"])
        return parts
