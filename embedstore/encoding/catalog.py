"""What the store held when the run began, as a few 64-bit numbers a row, and what has been listed since."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedstore.encoding.stored_fragments import StoredFragments
from embedstore.formats.store.hash_index import ABSENT, NOTHING, HashIndex, hashes, uri_keys
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.rows import UNREAD, VectorRequirements
from embedstore.sources.items import UNVERSIONED
from embedstore.vectors import Indices

CATALOG_ROW = np.dtype(
    [
        ("check", "i8"),  # a second hash of the uri, which confirms a match of the first
        ("stamp", "i8"),  # see `stamps`
        ("label", "i8"),  # a hash of the label, or of "" if there is none
        ("source", "i4"),  # a position in `Catalog.sources`
        ("part", "i4"),
        ("origin", "i1"),  # of the label
        ("is_unread", "?"),  # it is of an imported file, whose bytes have yet to be read
        ("outdated", "?"),  # the row does not meet the run's requirements
        ("needs_vector", "?"),  # its vector does not, as opposed to only its extra vectors
    ]
)
REPEATED = -2  # in place of a row number: this run has listed the uri before


def stamps(sizes: Sequence[int], versions: Sequence[str]) -> Indices:
    """Returns a number for each file that changes when the file does.

    A web address is listed without its size, so its stamp is always 0.
    """
    version_hashes = hashes(versions)
    is_unversioned = version_hashes == hash(UNVERSIONED)
    return np.where(is_unversioned, 0, version_hashes ^ np.asarray(sizes, np.int64))


class Catalog:
    """An in-memory summary of the store's rows, searchable by uri. Rows are numbered across all parts, in order."""

    def __init__(self, store: Snapshot, requirements: VectorRequirements) -> None:
        self.store = store
        self.requirements = requirements
        self.sources: list[str] = []  # the roots of the stored sources
        self.parts_of: dict[str, list[int]] = defaultdict(list)  # by root
        self._source_codes: dict[str, int] = {}  # from a root to its position in `sources`
        self.fragments = StoredFragments()

        summaries = (self._read_part(part) for part in range(len(store.parts)))
        keys_by_part, rows_by_part = zip(*summaries, strict=True)
        self.rows: NDArray[np.void] = np.concatenate(rows_by_part)
        del rows_by_part  # to free its memory before the index is built
        self._index = HashIndex(np.concatenate(keys_by_part), np.arange(len(self.rows)))

        self.listed = np.zeros(len(self.rows), bool)  # whether this run has listed each row
        self._listed_new = HashIndex()  # from key to check, for the listed uris that have no row

    def mark_listed(self, uris: Sequence[str]) -> Indices:
        """Marks uris as listed. Returns the row of each, or ABSENT, or REPEATED if it has been listed before."""
        keys, checks = uri_keys(uris)
        rows = self._find(keys, checks)
        is_repeated = self._was_listed(rows, keys, checks)
        if len(set(uris)) < len(uris):
            is_repeated |= _repeats(uris)
        rows[is_repeated] = REPEATED

        self.listed[rows[rows >= 0]] = True
        is_new = rows == ABSENT
        self._listed_new.add(keys[is_new], checks[is_new])
        return rows

    def find(self, uris: Sequence[str]) -> Indices:
        """Returns the row of each uri, or ABSENT."""
        keys, checks = uri_keys(uris)
        return self._find(keys, checks)

    def was_listed(self, uris: Sequence[str]) -> NDArray[np.bool_]:
        """Returns whether this run has listed each uri, stored or not."""
        keys, checks = uri_keys(uris)
        rows = self._find(keys, checks)
        return self._was_listed(rows, keys, checks)

    def parts_with_unlisted(self, roots: Collection[str]) -> list[int]:
        """Returns the parts that hold a row of these sources that this run has not listed."""
        codes = [self._source_codes[root] for root in roots if root in self._source_codes]
        is_unlisted = np.isin(self.rows["source"], codes) & ~self.listed
        parts: list[int] = np.unique(self.rows["part"][is_unlisted]).tolist()
        return parts

    def rows_of(self, root: str, columns: Sequence[str]) -> pa.Table:
        """Reads the rows of one source from the parts. `columns` must include "source"."""
        tables = (self.store.read(self.store.parts[part], columns) for part in self.parts_of[root])
        return pa.concat_tables(tables).filter(pc.field("source") == root)

    def source_code(self, root: str) -> int:
        """Returns the number that stands for a source in `rows`, or ABSENT."""
        return self._source_codes.get(root, ABSENT)

    def _find(self, keys: Indices, checks: Indices) -> Indices:
        rows = np.full(len(keys), ABSENT)
        positions, candidates = self._index.find(keys)
        is_confirmed = self.rows["check"][candidates] == checks[positions]
        rows[positions[is_confirmed]] = candidates[is_confirmed]
        return rows

    def _was_listed(self, rows: Indices, keys: Indices, checks: Indices) -> NDArray[np.bool_]:
        was_listed = np.zeros(len(rows), bool)
        is_stored = rows >= 0
        was_listed[is_stored] = self.listed[rows[is_stored]]

        unstored = np.flatnonzero(~is_stored)
        matches, listed_checks = self._listed_new.find(keys[unstored])
        positions = unstored[matches]
        is_confirmed = listed_checks == checks[positions]
        was_listed[positions[is_confirmed]] = True
        return was_listed

    def _read_part(self, part: int) -> tuple[Indices, NDArray[np.void]]:
        """Returns the uri keys and the catalog rows of a part, and registers its sources."""
        columns = ["uri", "source", "label", "origin", "size", "version", *self.requirements.columns]
        table = self.store.read(self.store.parts[part], columns)
        rows = np.empty(len(table), CATALOG_ROW)
        if not len(table):
            return NOTHING, rows

        keys, rows["check"] = uri_keys(table["uri"].to_pylist())
        self.fragments.add(table)
        # The stored version of a web address also says where it redirected to, which a listing cannot know.
        is_unversioned = pc.starts_with(table["version"], UNVERSIONED)
        versions = pc.if_else(is_unversioned, UNVERSIONED, table["version"])
        rows["stamp"] = stamps(table["size"].fill_null(0).to_numpy(), versions.to_pylist())
        rows["is_unread"] = pc.equal(table["version"], UNREAD).to_numpy()
        rows["part"] = part
        rows["origin"] = table["origin"].to_numpy()
        rows["outdated"] = self.requirements.outdated(table)
        rows["needs_vector"] = self.requirements.needs_vector(table)

        labels, label_indices = _dictionary_encode(table["label"].fill_null(""))
        rows["label"] = hashes(labels)[label_indices]

        roots, root_indices = _dictionary_encode(table["source"])
        for root in roots:
            if root not in self._source_codes:
                self._source_codes[root] = len(self.sources)
                self.sources.append(root)
            self.parts_of[root].append(part)
        codes = np.array([self._source_codes[root] for root in roots])
        rows["source"] = codes[root_indices]
        return keys, rows


def _repeats(uris: Sequence[str]) -> list[bool]:
    """Returns whether each uri also occurs earlier in the list."""
    seen = set()
    is_repeat = []
    for uri in uris:
        is_repeat.append(uri in seen)
        seen.add(uri)
    return is_repeat


def _dictionary_encode(column: pa.ChunkedArray) -> tuple[list[str], Indices]:
    """Returns the distinct values of a column, and the position of each row's value among them."""
    encoded = column.combine_chunks().dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
