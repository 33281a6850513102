"""True classes, from a table or from the folders that images lie in."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.labels import Cells, Origin
from embedstore.sources.choices import one_label, read_choices
from embedstore.sources.columns import USUAL, ColumnNames
from embedstore.sources.names import NameMatcher, spelled
from embedstore.storage.credentials import without_credentials
from embedstore.storage.locations import Location, absolute
from embedstore.tables.reading import in_chunks, nfc


def folder_of(path: str) -> str | None:
    return nfc(path.rpartition("/")[0]) or None


def _cells(labels: pa.Array, is_given: pa.Array, origin: Origin) -> Cells:
    return Cells(labels, np.where(is_given, origin, Origin.NOBODY).astype(np.int8))


class FolderLabels:
    origin = Origin.FOLDERS
    name = "folders"

    def of(self, rows: pa.Table) -> pa.Array:
        return pa.array(map(folder_of, rows["path"].to_pylist()), pa.string())

    def cells(self, rows: pa.Table) -> Cells:
        labels = self.of(rows)
        return _cells(labels, labels.is_valid(), self.origin)

    def report(self) -> None:
        """Folders cannot name an image that is not there."""


class FileLabels:
    """A row with an empty label says nothing, unless `clear_empty`. Paths may be relative to any of the `folders`."""

    origin = Origin.FILE

    def __init__(
        self,
        location: Location,
        columns: ColumnNames = USUAL,
        folders: Sequence[str] = (),
        *,
        clear_empty: bool = False,
    ) -> None:
        self.file = file = absolute(location)
        self.name = without_credentials(file).rpartition("/")[2]
        self.empty = 0  # the rows that were left out for having no label
        (column, _), rows = read_choices(file, columns, columns.labels)
        labelled = self._labelled(rows, clear_empty=clear_empty)
        names, codes, known = [], [], dict[str | None, int]()
        for chunk in in_chunks(labelled, 1 << 16):
            names.append(pa.array([spelled(name) for name, _ in chunk]))
            codes.append(np.array([known.setdefault(label, len(known)) for _, label in chunk], np.int32))
        if not names:
            raise EmbedstoreError(f"{file} has no row with a label.")
        self._labels, self._codes = pa.array(list(known), pa.string()), np.concatenate(codes)
        self._names = NameMatcher(pa.chunked_array(names), file, column, folders)
        self.report = self._names.report
        for row in np.flatnonzero(self._codes != self._codes[self._names.firsts])[:1]:
            first, second = self._labels.take(self._codes[[self._names.firsts[row], row]]).to_pylist()
            raise EmbedstoreError(f"{file} labels {self._names.names[row]} both {first!r} and {second!r}. Keep one.")

    def of(self, rows: pa.Table) -> pa.Array:
        """For rows with `uri` and `path`. Null where the file says nothing."""
        return self.cells(rows).values

    def cells(self, rows: pa.Table) -> Cells:
        found = self._names.match(rows)
        labels = self._labels.take(pa.array(self._codes[found], mask=found == ABSENT))
        return _cells(labels, found != ABSENT, self.origin)

    def _labelled(self, rows: Iterable[tuple[str, str]], *, clear_empty: bool) -> Iterator[tuple[str, str | None]]:
        for name, cell in rows:
            label = one_label(cell, self.file, name)
            if label or clear_empty:
                yield name, label
            else:
                self.empty += 1


Labels = FolderLabels | FileLabels


def open_labels(labels: Location | None, columns: ColumnNames = USUAL) -> Labels | None:
    return None if labels is None else FolderLabels() if labels == "folders" else FileLabels(labels, columns)
