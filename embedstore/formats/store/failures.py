"""The failures table, in files of a bounded size, so that a new failure does not rewrite a million old ones."""

from collections.abc import Set
from itertools import count

import pyarrow as pa

from embedstore.formats.store.files import parquet_files
from embedstore.formats.store.rows import FAILURES
from embedstore.formats.store.writer import Writer
from embedstore.tables.parquet import read_parquet

FILE_ROWS = 16_384  # failures in one file, as many as a part has rows


class FailureLog:
    """The images that could not be encoded. Changes stay in memory until `publish` is called."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._files: dict[str, dict[str, tuple[str, str]]] = {}  # file -> uri -> path, error
        self._file_of: dict[str, str] = {}  # uri -> file
        self._changed_files: set[str] = set()
        writer.wait()
        for file in parquet_files(f"{writer.root}/failures"):
            table = read_parquet(file, fix="It is only advisory: delete it and run again.")
            uris, paths, errors = (table[name].to_pylist() for name in FAILURES.names)
            self._files[file] = {uri: (path, error) for uri, path, error in zip(uris, paths, errors, strict=True)}
            self._file_of |= dict.fromkeys(uris, file)

    @property
    def uris(self) -> Set[str]:
        return self._file_of.keys()

    @property
    def errors(self) -> set[str]:
        """The distinct error messages."""
        return {error for rows in self._files.values() for _, error in rows.values()}

    def add(self, uri: str, path: str, error: str) -> None:
        """Records a failure, in place of any earlier one of this uri."""
        if uri not in self._file_of:
            self._file_of[uri] = self._file_with_room()
        file = self._file_of[uri]
        if self._files[file].get(uri) != (path, error):
            self._files[file][uri] = path, error
            self._changed_files.add(file)

    def remove(self, uri: str) -> None:
        """Forgets the failure of this uri, if it has one."""
        if file := self._file_of.pop(uri, None):
            del self._files[file][uri]
            self._changed_files.add(file)

    def publish(self) -> None:
        """Writes the files that have changed."""
        for file in sorted(self._changed_files):
            rows = [{"uri": uri, "path": path, "error": error} for uri, (path, error) in self._files[file].items()]
            self._writer.write_failures(file, pa.Table.from_pylist(rows, FAILURES))
        self._changed_files.clear()

    def _file_with_room(self) -> str:
        """Returns the last file, or starts one under the first free name if that is full."""
        last_file = next(reversed(self._files))
        if len(self._files[last_file]) < FILE_ROWS:
            return last_file
        names = (f"{self._writer.root}/failures/more-{number:06}.parquet" for number in count(1))
        new_file = next(name for name in names if name not in self._files)
        self._files[new_file] = {}
        return new_file
