"""What the store held when the run began, as a few 64-bit numbers a row, and what has been listed since."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedstore.formats.store.hash_index import ABSENT, NOTHING, HashIndex, hashes, uri_keys
from embedstore.formats.store.reader import Store
from embedstore.formats.store.rows import VectorRequirements
from embedstore.sources.items import UNVERSIONED
from embedstore.vectors import Indices

FIELDS = {"check": "i8", "stamp": "i8", "label": "i8", "source": "i4", "part": "i4", "origin": "i1"}
ROW = np.dtype([*FIELDS.items(), ("outdated", "?"), ("needs_vector", "?")])
REPEATED = -2


def stamps(sizes: Sequence[int], versions: Sequence[str]) -> Indices:
    """One number that changes when a file does. A web address is listed without its size."""
    hashed = hashes(versions)
    return np.where(hashed == hash(UNVERSIONED), 0, hashed ^ np.asarray(sizes, np.int64))


class Catalog:
    def __init__(self, store: Store, standard: VectorRequirements) -> None:
        self.store = store
        self.standard = standard
        self.sources: list[str] = []
        self.parts_of: dict[str, list[int]] = defaultdict(list)
        self._codes: dict[str, int] = {}
        keys, rows = zip(*(self._read(part) for part in range(len(store.parts))), strict=True)
        self.rows: NDArray[np.void] = np.concatenate(rows)
        del rows
        self._index = HashIndex(np.concatenate(keys), np.arange(len(self.rows)))
        self.listed = np.zeros(len(self.rows), bool)
        self._listed_new = HashIndex()  # key -> check

    def claim(self, uris: Sequence[str]) -> Indices:
        """Note these as listed. Gives each one's row, or ABSENT, or REPEATED if it has been listed before."""
        keys, checks = uri_keys(uris)
        rows = self._find(keys, checks)
        repeated = self._was_listed(rows, keys, checks)
        if len(set(uris)) < len(uris):
            first = {uri: n for n, uri in reversed(list(enumerate(uris)))}
            repeated |= [first[uri] != n for n, uri in enumerate(uris)]
        rows[repeated] = REPEATED
        self.listed[rows[rows >= 0]] = True
        self._listed_new.add(keys[rows == ABSENT], checks[rows == ABSENT])
        return rows

    def find(self, uris: Sequence[str]) -> Indices:
        """Each one's row, or ABSENT."""
        return self._find(*uri_keys(uris))

    def was_listed(self, uris: Sequence[str]) -> NDArray[np.bool_]:
        keys, checks = uri_keys(uris)
        return self._was_listed(self._find(keys, checks), keys, checks)

    def parts_with_unlisted(self, sources: Collection[str]) -> list[int]:
        named = np.isin(self.rows["source"], [self._codes[source] for source in sources if source in self._codes])
        return list(np.unique(self.rows["part"][named & ~self.listed]).tolist())

    def rows_of(self, source: str, columns: Sequence[str]) -> pa.Table:
        """Read from the parts. `columns` include `source`."""
        rows = pa.concat_tables(self.store.read(self.store.parts[part], columns) for part in self.parts_of[source])
        return rows.filter(pc.field("source") == source)

    def code(self, source: str) -> int:
        return self._codes.get(source, ABSENT)

    def _find(self, keys: Indices, checks: Indices) -> Indices:
        rows = np.full(len(keys), ABSENT)
        asked, candidates = self._index.find(keys)
        confirmed = self.rows["check"][candidates] == checks[asked]
        rows[asked[confirmed]] = candidates[confirmed]
        return rows

    def _was_listed(self, rows: Indices, keys: Indices, checks: Indices) -> NDArray[np.bool_]:
        listed = np.zeros(len(rows), bool)
        listed[rows >= 0] = self.listed[rows[rows >= 0]]
        absent = np.flatnonzero(rows < 0)
        asked, found = self._listed_new.find(keys[absent])
        listed[absent[asked[found == checks[absent[asked]]]]] = True
        return listed

    def _read(self, part: int) -> tuple[Indices, NDArray[np.void]]:
        columns = ["uri", "source", "label", "origin", "size", "version", *self.standard.columns]
        table = self.store.read(self.store.parts[part], columns)
        rows = np.empty(len(table), ROW)
        if not len(table):
            return NOTHING, rows
        keys, rows["check"] = uri_keys(table["uri"].to_pylist())
        versions = pc.if_else(pc.starts_with(table["version"], UNVERSIONED), UNVERSIONED, table["version"])
        rows["stamp"] = stamps(table["size"].to_numpy(), versions.to_pylist())
        rows["part"] = part
        rows["origin"] = table["origin"].to_numpy()
        rows["outdated"], rows["needs_vector"] = self.standard.outdated(table), self.standard.needs_vector(table)
        labels, which = _distinct(table["label"].fill_null(""))
        rows["label"] = hashes(labels)[which]
        sources, which = _distinct(table["source"])
        for source in sources:
            if self._codes.setdefault(source, len(self.sources)) == len(self.sources):
                self.sources.append(source)
            self.parts_of[source].append(part)
        rows["source"] = np.array([self._codes[source] for source in sources])[which]
        return keys, rows


def _distinct(column: pa.ChunkedArray) -> tuple[list[str], Indices]:
    encoded = column.combine_chunks().dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
