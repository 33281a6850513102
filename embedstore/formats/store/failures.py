"""The failures table, in files of a bounded size, so that a new failure does not rewrite a million old ones."""

from collections.abc import Set

import pyarrow as pa

from embedstore.formats.store.reader import parquet_files
from embedstore.formats.store.rows import FAILURES
from embedstore.formats.store.writer import Writer
from embedstore.tables.parquet import read_parquet

FILE_ROWS = 16_384


class FailureLog:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._files: dict[str, dict[str, tuple[str, str]]] = {}  # file -> uri -> path, error
        self._file_of: dict[str, str] = {}
        self._changed: set[str] = set()
        writer.wait()
        for file in parquet_files(f"{writer.root}/failures"):
            table = read_parquet(file, fix="It is only advisory: delete it and run again.")
            uris, paths, errors = (table[name].to_pylist() for name in FAILURES.names)
            self._files[file] = dict(zip(uris, zip(paths, errors, strict=True), strict=True))
            self._file_of |= dict.fromkeys(uris, file)

    @property
    def uris(self) -> Set[str]:
        return self._file_of.keys()

    @property
    def errors(self) -> set[str]:
        return {error for rows in self._files.values() for _, error in rows.values()}

    def add(self, uri: str, path: str, error: str) -> None:
        file = self._file_of[uri] = self._file_of.get(uri) or self._file_with_room()
        if self._files[file].get(uri) != (path, error):
            self._files[file][uri] = path, error
            self._changed.add(file)

    def remove(self, uri: str) -> None:
        if file := self._file_of.pop(uri, None):
            del self._files[file][uri]
            self._changed.add(file)

    def publish(self) -> None:
        for file in sorted(self._changed):
            rows = [{"uri": uri, "path": path, "error": error} for uri, (path, error) in self._files[file].items()]
            self._writer.write_failures(file, pa.Table.from_pylist(rows, FAILURES))
        self._changed.clear()

    def _file_with_room(self) -> str:
        if len(self._files[last := next(reversed(self._files))]) < FILE_ROWS:
            return last
        names = (f"{self._writer.root}/failures/more-{n:06}.parquet" for n in range(1, len(self._files) + 2))
        self._files[new := next(name for name in names if name not in self._files)] = {}
        return new
