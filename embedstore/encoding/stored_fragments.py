"""The catalog's index of the rows that are fragments, by their file. It costs nothing for a store that has none."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.store.fragments import ENDING, VERSION_TAIL, are_fragments
from embedstore.formats.store.hash_index import NOTHING, HashIndex, hashes
from embedstore.vectors import Indices


class StoredFragment(NamedTuple):
    """What a row's `uri` and `version` say of it."""

    row: int  # in the catalog
    name: str  # such as `t=12.5`
    recipe: str
    total: int  # the number of fragments that the file was cut into, if this is the last. Otherwise 0.


class StoredFragments:
    """Finds the stored fragments of a file."""

    def __init__(self) -> None:
        self._tables: list[pa.Table] = []  # with the fields of StoredFragment
        self._by_file = HashIndex()  # from the hash of a file's uri to positions in the stacked tables
        self._count = 0
        self._catalog_rows = 0

    def __len__(self) -> int:
        return self._count

    @property
    def rows(self) -> Indices:
        """The catalog's number of each row that is a fragment."""
        return np.concatenate([NOTHING, *(table["row"].to_numpy() for table in self._tables)])

    def add(self, part: pa.Table) -> None:
        """Takes in the `uri` and `version` of the catalog's next part."""
        positions = np.flatnonzero(are_fragments(part["version"]))
        rows = self._catalog_rows + positions
        self._catalog_rows += len(part)
        if not len(positions):
            return
        uris = part["uri"].take(positions)
        tails = pc.extract_regex(part["version"].take(positions), VERSION_TAIL)
        names = pc.replace_substring_regex(uris, "(?s)^.*#", "")
        totals = pc.utf8_lpad(pc.struct_field(tails, "count"), 1, "0").cast(pa.int64())
        self._tables.append(pa.table([rows, names, pc.struct_field(tails, "recipe"), totals], StoredFragment._fields))

        file_uris = pc.replace_substring_regex(uris, ENDING, "").to_pylist()
        self._by_file.add(hashes(file_uris), self._count + np.arange(len(positions)))
        self._count += len(positions)

    def of(self, file_uris: Sequence[str]) -> dict[int, list[StoredFragment]]:
        """Returns the fragments of each file that has any, by the file's position."""
        if not self._count:
            return {}
        if len(self._tables) > 1:
            self._tables = [pa.concat_tables(self._tables).combine_chunks()]
        positions, entries = self._by_file.find(hashes(file_uris))
        fragments = defaultdict(list)
        for position, fields in zip(positions.tolist(), self._tables[0].take(entries).to_pylist(), strict=True):
            fragments[position].append(StoredFragment(**fields))
        return dict(fragments)
