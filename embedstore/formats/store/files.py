"""Names, lists and reads the files of a store.

A *part* is a file of `embeddings/`. Its *sidecars* are the files of the same name in `metadata/`, `departed/` and
the folders of extra vectors.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import pyarrow as pa

from embedstore.storage.locations import storage_for
from embedstore.tables.parquet import read_parquet


class PartChanged(Exception):
    """A writer replaced a part whose row numbers were in use. `Snapshot.retrying` then starts again."""


class Part(NamedTuple):
    """One version of one file of a store."""

    uri: str
    size: int
    version: str

    def check(self) -> None:
        """Raises PartChanged if the file has been replaced."""
        if storage_for(self.uri).stat(self.uri) != self:
            raise PartChanged(self.uri)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises PartChanged after the block if the file has been replaced, even if the block failed."""
        try:
            yield
        finally:
            self.check()


def list_parts(folder: str) -> tuple[Part, ...]:
    """Lists the current version of each Parquet file in a folder."""
    entries = storage_for(folder).files_in(folder)
    return tuple(Part(uri, size, version) for uri, size, version in entries if uri.endswith(".parquet"))


def parquet_files(folder: str) -> list[str]:
    """Lists the uri of each Parquet file in a folder."""
    return [part.uri for part in list_parts(folder)]


def sidecar_file(part: str, folder: str) -> str:
    """Returns the uri of a part's sidecar in that folder of the store."""
    return f"/{folder}/".join(part.rsplit("/embeddings/", 1))


def metadata_file(part: str) -> str:
    return sidecar_file(part, "metadata")


def departed_file(part: str) -> str:
    return sidecar_file(part, "departed")


def folder_of(file: str) -> str:
    """Returns the name of the folder that holds a file, such as `embeddings`."""
    return file.split("/")[-2]


def sheet_of(file: str) -> str:
    """Returns the name by which a change knows a file, wherever the store is: `embeddings/part-000000.parquet`."""
    return "/".join(file.rsplit("/", 2)[1:])


def read_store_file(root: str, file: str, columns: Sequence[str] | None) -> pa.Table:
    """Reads those of the columns that a file has. If it is damaged, the error says how to repair the store."""
    return read_parquet(file, columns, fix=f"Run: embedstore verify {root}")
