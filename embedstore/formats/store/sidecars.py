"""Reads and writes the files of `metadata/`, `departed/` and the extra vectors for the `Writer`."""

from datetime import datetime

import pyarrow as pa

from embedstore.formats.footer import Space, write_footer
from embedstore.formats.legacy import store as legacy
from embedstore.formats.store.departed import records_of
from embedstore.formats.store.extras import EXTRA_FOLDERS, EXTRAS, Extra
from embedstore.formats.store.files import folder_of, parquet_files
from embedstore.formats.store.labels import column_behind
from embedstore.formats.store.metadata import RECORDED, packed, unpacked
from embedstore.formats.store.publisher import Publisher

SIDECAR_FOLDERS = ("metadata", "departed", *EXTRA_FOLDERS)
NO_ROWS = pa.schema({"uri": pa.string()}).empty_table()


class Sidecars:
    """A store's sidecars, of which the one last used in each folder stays in memory."""

    def __init__(self, root: str, space: Space, publisher: Publisher) -> None:
        self._root = root
        self._space = space
        self._publisher = publisher
        self._files: set[str] = set()
        for folder in SIDECAR_FOLDERS:
            self._files.update(parquet_files(f"{root}/{folder}"))
        self._cache: dict[str, tuple[str, pa.Table]] = {}  # folder -> file, rows
        self._outdated: set[str] = set()  # files of an earlier release, which are rewritten even if no value changes

    def exists(self, file: str) -> bool:
        return file in self._files

    def read(self, file: str) -> pa.Table:
        """Returns a sidecar's rows with their origins. A missing file has no rows."""
        if not self.exists(file):
            return NO_ROWS
        folder = folder_of(file)
        if folder in self._cache:
            cached_file, cached_rows = self._cache[folder]
            if cached_file == file:
                return cached_rows
        rows = self._publisher.read(file, fix=f"Run: embedstore verify {self._root}")
        if folder == "metadata" and legacy.is_outdated_metadata(rows.schema):
            self._outdated.add(file)
            rows = legacy.up_to_date_metadata(rows, self._root)
        rows = unpacked(rows)
        self._cache[folder] = file, rows
        return rows

    def write_metadata(self, file: str, rows: pa.Table) -> None:
        """Writes a file of `metadata/` if it has changed, without the recorded columns that are empty."""
        recorded = [name for name in RECORDED.names if name in rows.column_names]
        empty = [name for name in recorded if rows[name].null_count == len(rows)]
        on_disk = packed(rows.drop_columns(empty), write_footer("metadata", self._space))
        new = unpacked(on_disk)
        old = self.read(file)
        has_columns = any(column_behind(name) != "uri" for name in [*new.column_names, *old.column_names])
        if has_columns and (file in self._outdated or not new.equals(old)):
            self._write(file, new, on_disk)
            self._outdated.discard(file)

    def write_extra(self, file: str, extra: Extra, rows: pa.Table) -> None:
        """Writes one kind of extra vectors of a part's rows, if they have changed."""
        old = self.read(file)
        new = self._extra_file(extra, rows)
        if (len(new) or len(old)) and not new.equals(old):
            self._write(file, new, new)

    def write_departed(self, file: str, records: pa.Table) -> None:
        self._write(file, records, packed(records, write_footer("departed", self._space)))

    def clear(self, file: str, empty_part: pa.Table, since: datetime) -> None:
        """Replaces a sidecar with one that has no rows, without reading it."""
        folder = folder_of(file)
        if folder == "metadata":
            self._write(file, NO_ROWS, NO_ROWS)
        elif folder == "departed":
            self.write_departed(file, records_of(empty_part, since, []))
        else:
            extra = next(extra for extra in EXTRAS if extra.folder == folder)
            no_vectors = self._extra_file(extra, empty_part)
            self._write(file, no_vectors, no_vectors)

    def _extra_file(self, extra: Extra, rows: pa.Table) -> pa.Table:
        """Returns the rows that have this kind of vectors, as its file stores them: in values of a fixed size."""
        present = rows.select(["content_hash", extra.column]).drop_null()
        value_type = pa.binary(len(present[extra.column][0].as_py())) if len(present) else pa.binary()
        types = {"content_hash": pa.string(), extra.column: value_type}
        return present.cast(pa.schema(types, write_footer(extra.folder, self._space)))

    def _write(self, file: str, in_memory: pa.Table, on_disk: pa.Table) -> None:
        self._publisher.publish(file, on_disk)
        self._files.add(file)
        self._cache[folder_of(file)] = file, in_memory
