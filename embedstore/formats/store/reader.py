"""Reading a store, which needs no lock: each part is whole at every moment, and no row moves between parts."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from embedstore.errors import EmbedstoreError
from embedstore.files.locations import Location, absolute, storage_for
from embedstore.files.parquet import read_parquet
from embedstore.formats.footer import Space, read_footer
from embedstore.formats.store.rows import nfc_column


def parquet_files(folder: str) -> list[str]:
    return [uri for uri, _, _ in storage_for(folder).files_in(folder) if uri.endswith(".parquet")]


class Part(NamedTuple):
    """One version of one file of a store."""

    uri: str
    size: int
    version: str

    def check(self) -> None:
        """After reading it, to be sure that it was this version that was read."""
        if storage_for(self.uri).stat(self.uri) != self:
            raise PartChanged(self.uri)


class PartChanged(Exception):
    """A writer replaced the part while it was in use. Whoever was using it starts again from a fresh listing."""


@dataclass(frozen=True)
class Store:
    root: str
    space: Space
    parts: tuple[str, ...]

    @classmethod
    def find(cls, location: Location) -> "Store | None":
        root = absolute(location)
        if not (parts := parquet_files(f"{root}/embeddings")):
            return None
        # The last part is the one that new rows go to, so it knows where the model was last seen.
        space, _ = read_footer(_read(root, parts[-1], []).schema, "store", parts[-1])
        return cls(root, space, tuple(parts))

    @classmethod
    def open(cls, location: Location) -> "Store":
        if store := cls.find(location):
            return store
        raise EmbedstoreError(f"{location} is not a store: it has no embeddings/*.parquet. Run encode-images first.")

    def current_parts(self) -> list[Part]:
        folder = f"{self.root}/embeddings"
        return [Part(*entry) for entry in storage_for(folder).files_in(folder) if entry[0].endswith(".parquet")]

    def read(self, part: str, columns: Sequence[str] | None = None) -> pa.Table:
        return self.checked(_read(self.root, part, columns), part)

    def checked(self, table: pa.Table, part: str) -> pa.Table:
        space, _ = read_footer(table.schema, "store", part)
        self.space.require(space, ours=self.root, theirs=part, fix=f"Run: embedstore verify {self.root}")
        if "label" in table.column_names:
            table = table.set_column(table.column_names.index("label"), "label", nfc_column(table["label"]))
        return table

    def scan(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Each part that has rows, while the next is being read."""
        with ThreadPoolExecutor(1, "scan") as reader:
            reads = (reader.submit(self.read, part, columns) for part in self.parts)
            current = next(reads, None)
            while current:
                table, current = current.result(), next(reads, None)
                if len(table):
                    yield table


def _read(root: str, part: str, columns: Sequence[str] | None) -> pa.Table:
    return read_parquet(part, columns, fix=f"Run: embedstore verify {root}")
