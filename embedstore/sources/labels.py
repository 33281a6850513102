"""True classes, from a table or from the folders that images lie in."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from embedstore.errors import EmbedstoreError
from embedstore.files.locations import Location, absolute
from embedstore.files.tables import in_chunks, nfc
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.labels import Origin
from embedstore.sources.choices import one_label, read_choices
from embedstore.sources.columns import USUAL, Columns
from embedstore.sources.names import Names, spelled


def folder_of(path: str) -> str | None:
    return nfc(path.rpartition("/")[0]) or None


class FolderLabels:
    origin = Origin.FOLDERS

    def of(self, rows: pa.Table) -> pa.Array:
        return pa.array(map(folder_of, rows["path"].to_pylist()), pa.string())

    def report(self) -> None:
        """Folders cannot name an image that is not there."""


class FileLabels:
    """A row with an empty label says nothing. Paths may also be relative to any of the `folders`."""

    origin = Origin.FILE

    def __init__(self, location: Location, columns: Columns = USUAL, folders: Sequence[str] = ()) -> None:
        (column, _), rows = read_choices(file := absolute(location), columns, columns.labels)
        labelled = ((name, label) for name, cell in rows if (label := one_label(cell, file, name)))
        names, codes, known = [], [], dict[str, int]()
        for chunk in in_chunks(labelled, 1 << 16):
            names.append(pa.array([spelled(name) for name, _ in chunk]))
            codes.append(np.array([known.setdefault(label, len(known)) for _, label in chunk], np.int32))
        if not names:
            raise EmbedstoreError(f"{file} has no row with a label.")
        self._labels, self._codes = pa.array(list(known)), np.concatenate(codes)
        self._names = Names(pa.chunked_array(names), file, column, folders)
        self.report = self._names.report
        for row in np.flatnonzero(self._codes != self._codes[self._names.firsts])[:1]:
            first, second = self._labels.take(self._codes[[self._names.firsts[row], row]]).to_pylist()
            raise EmbedstoreError(f"{file} labels {self._names.names[row]} both {first!r} and {second!r}. Keep one.")

    def of(self, rows: pa.Table) -> pa.Array:
        """For rows with `uri` and `path`. Null where the file says nothing."""
        found = self._names.match(rows)
        return self._labels.take(pa.array(self._codes[found], mask=found == ABSENT))


Labels = FolderLabels | FileLabels


def open_labels(labels: Location | None, columns: Columns = USUAL) -> Labels | None:
    return None if labels is None else FolderLabels() if labels == "folders" else FileLabels(labels, columns)
