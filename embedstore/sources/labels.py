"""True classes, from a table or from the folders that images lie in."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from embedstore.errors import EmbedstoreError
from embedstore.files.locations import Location, absolute
from embedstore.files.tables import in_chunks, nfc, read_table
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.origins import Origin
from embedstore.sources.columns import USUAL, Columns
from embedstore.sources.names import Names, spelled


class FolderLabels:
    origin = Origin.FOLDERS

    def match(self, uris: Sequence[str], paths: Sequence[str]) -> list[str | None]:
        return [nfc(path.rpartition("/")[0]) or None for path in paths]

    def report(self) -> None:
        """Folders cannot name an image that is not there."""


class FileLabels:
    """A row with an empty label says nothing."""

    origin = Origin.FILE

    def __init__(self, location: Location, columns: Columns = USUAL) -> None:
        file = absolute(location)
        (column, _), rows = read_table(file, [columns.names, columns.labels])
        names, codes, known = [], [], dict[str, int]()
        for chunk in in_chunks((row for row in rows if all(row)), 1 << 16):
            names.append(pa.array([spelled(name) for name, _ in chunk]))
            codes.append(np.array([known.setdefault(label, len(known)) for _, label in chunk], np.int32))
        if not names:
            raise EmbedstoreError(f"{file} has no row with a label.")
        self._labels, self._codes = [nfc(label) for label in known], np.concatenate(codes)
        self._names = Names(pa.chunked_array(names), file, column)
        for row in np.flatnonzero(self._codes != self._codes[self._names.firsts]).tolist():
            first, second = (self._labels[self._codes[n]] for n in (self._names.firsts[row], row))
            if first != second:
                raise EmbedstoreError(
                    f"{file} labels {self._names.names[row]} both {first!r} and {second!r}. Keep one."
                )

    def match(self, uris: Sequence[str], paths: Sequence[str]) -> list[str | None]:
        rows = self._names.match(uris, paths)
        return [
            None if code == ABSENT else self._labels[code]
            for code in np.where(rows == ABSENT, ABSENT, self._codes[rows]).tolist()
        ]

    def report(self) -> None:
        self._names.report()


Labels = FolderLabels | FileLabels


def open_labels(labels: Location | None, columns: Columns = USUAL) -> Labels | None:
    if labels is None:
        return None
    return FolderLabels() if labels == "folders" else FileLabels(labels, columns)


def labels_for(table: pa.Table, labels: Labels) -> list[str | None]:
    """Of the rows of a store or of predictions."""
    return labels.match(table["uri"].to_pylist(), table["path"].to_pylist())
