"""Reads the true classes of images from a table, or from the folders that they lie in."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.labels import Cells, Origin
from embedstore.sources.choices import one_label, read_choices
from embedstore.sources.columns import USUAL, ColumnNames
from embedstore.sources.names import NameMatcher, spelled
from embedstore.sources.splits import split_and_class
from embedstore.storage.credentials import without_credentials
from embedstore.storage.locations import Location, absolute
from embedstore.tables.reading import in_chunks, nfc

CHUNK_ROWS = 1 << 16  # the rows of a label file that are held as Python strings at once
CACHED_FOLDERS = 1 << 15  # enough for ImageNet-21k's classes, in any order


def folder_of(path: str) -> str | None:
    """Returns the folder part of a path as a label, less a first folder that names a split. None if nothing is left."""
    return _label_of_folder(path.rpartition("/")[0])


@lru_cache(CACHED_FOLDERS)
def _label_of_folder(folder: str) -> str | None:
    _, label = split_and_class(nfc(folder))
    return label


def _label_cells(labels: pa.Array, is_set: pa.Array, origin: Origin) -> Cells:
    origins = np.where(is_set, origin, Origin.NOBODY).astype(np.int8)
    return Cells(labels, origins)


class FolderLabels:
    """Labels each image with the folder that it lies in."""

    origin = Origin.FOLDERS
    name = "folders"

    def of(self, rows: pa.Table) -> pa.Array:
        """Returns the label of each row, or null for an image that is in no folder."""
        return pa.array(map(folder_of, rows["path"].to_pylist()), pa.string())

    def cells(self, rows: pa.Table) -> Cells:
        """Returns the label of each row, with its origin."""
        labels = self.of(rows)
        return _label_cells(labels, labels.is_valid(), self.origin)

    def report(self) -> None:
        """Does nothing, because folders cannot name an image that is not there."""


class FileLabels:
    """Labels images from a table.

    A row with an empty label says nothing, unless `clear_empty`. Paths may be relative to any of the `folders`.
    """

    origin = Origin.FILE

    def __init__(
        self,
        location: Location,
        columns: ColumnNames = USUAL,
        folders: Sequence[str] = (),
        *,
        clear_empty: bool = False,
    ) -> None:
        self.file = absolute(location)
        self.name = without_credentials(self.file).rpartition("/")[2]
        self.empty = 0  # the rows that were left out for having no label
        (name_heading, _), rows = read_choices(self.file, columns, columns.labels)

        # Each distinct label is kept once, and a row holds its label's code.
        code_of: dict[str | None, int] = {}
        name_chunks = []
        code_chunks = []
        for chunk in in_chunks(self._labelled_rows(rows, clear_empty=clear_empty), CHUNK_ROWS):
            name_chunks.append(pa.array([spelled(name) for name, _ in chunk]))
            codes = [code_of.setdefault(label, len(code_of)) for _, label in chunk]
            code_chunks.append(np.array(codes, np.int32))
        if not name_chunks:
            raise EmbedstoreError(f"{self.file} has no row with a label.")
        self._labels = pa.array(list(code_of), pa.string())
        self._codes = np.concatenate(code_chunks)
        self._names = NameMatcher(pa.chunked_array(name_chunks), self.file, name_heading, folders)
        self._refuse_conflicts()

    def of(self, rows: pa.Table) -> pa.Array:
        """Returns the label of each row, or null where the file says nothing. The rows need `uri` and `path`."""
        return self.cells(rows).values

    def cells(self, rows: pa.Table) -> Cells:
        """Returns the label of each row, with its origin."""
        table_rows, file_rows = self._names.match_with_files(rows)
        is_named = table_rows != ABSENT
        is_inherited = is_named & (table_rows == file_rows)  # the table names a fragment's file, and not the fragment
        labels = self._labels.take(pa.array(self._codes[table_rows], mask=~is_named))
        cells = _label_cells(labels, is_named, self.origin)
        cells.origins[is_inherited] = Origin.INHERITED
        return cells

    def report(self) -> None:
        """Warns of the rows that named no image, or several."""
        self._names.report()

    def _labelled_rows(self, rows: Iterable[tuple[str, str]], *, clear_empty: bool) -> Iterator[tuple[str, str | None]]:
        """Yields each row's name and label, and counts the rows that are left out."""
        for name, cell in rows:
            label = one_label(cell, self.file, name)
            if label or clear_empty:
                yield name, label
            else:
                self.empty += 1

    def _refuse_conflicts(self) -> None:
        """Raises an error if two rows give one image different labels."""
        first_rows = self._names.first_rows
        conflicts = np.flatnonzero(self._codes != self._codes[first_rows])
        if not len(conflicts):
            return
        row = conflicts[0]
        first, second = self._labels.take(self._codes[[first_rows[row], row]]).to_pylist()
        raise EmbedstoreError(f"{self.file} labels {self._names.names[row]} both {first!r} and {second!r}. Keep one.")


Labels = FolderLabels | FileLabels


def open_labels(labels: Location | None, columns: ColumnNames = USUAL) -> Labels | None:
    """Opens the labels that the user named: a file, or the word `folders`."""
    if labels is None:
        return None
    if labels == "folders":
        return FolderLabels()
    return FileLabels(labels, columns)
