"""The only code that changes a store.

Every change is one whole part replacing itself, so a crash between any two leaves a store that keeps every promise.
That is why a row never moves: it would take two files changing together. Rows are only ever added to the last part,
which on S3 also makes two coordinators collide there instead of both adding the same image.
"""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.footer import Space, write_footer
from embedstore.parquet import parse_parquet, read_parquet
from embedstore.storage import storage_for
from embedstore.storage.interface import Lock
from embedstore.store.publisher import Publisher
from embedstore.store.reader import Store, parquet_files
from embedstore.store.rows import FAILURES, Row, embeddings_schema, to_rows, to_table

PART_ROWS = 16_384  # 50 MB at 768 dimensions: quick to rewrite, and 6,000 files for 100M images

Edits = Mapping[str, Row | None]  # uri -> the columns that change, or None to remove the row


@contextmanager
def lock_store(root: str) -> Iterator[Lock]:
    with storage_for(root).lock(root, [f"{root}/embeddings", f"{root}/failures"]) as lock:
        yield lock


class Writer:
    def __init__(self, root: str, space: Space, lock: Lock, *, check: bool = True) -> None:
        """Creates the store if there is none. Its changes are all on disk once its `with` block is left."""
        self.root = root
        self.space = space
        self.schema = embeddings_schema(space)
        self._lock = lock
        self._publisher = Publisher(lock)
        self._failures = f"{root}/failures/failures.parquet"
        self._last: pa.Table | None = None
        self.parts = parquet_files(f"{root}/embeddings")
        if self.parts and check:  # another run may have created the store since the caller looked
            Store.open(root).space.require(space, ours=root, theirs="the model given", fix="Use a new store.")
        if self._failures not in parquet_files(f"{root}/failures"):
            self.write_failures({})
        if not self.parts:
            self._start_part(self.schema.empty_table())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._publisher.close()

    @property
    def store(self) -> Store:
        self._publisher.wait()
        return Store(self.root, self.space, tuple(self.parts))

    @property
    def room(self) -> int:
        """The number of rows that would complete a part."""
        return PART_ROWS - len(self.read(len(self.parts) - 1)) % PART_ROWS

    def read(self, part: int) -> pa.Table:
        is_last = part == len(self.parts) - 1
        if is_last and self._last is not None:
            return self._last
        self._publisher.wait()
        file = self.parts[part]
        table = parse_parquet(self._lock.read(file), file, fix=f"Run: embedstore verify {self.root}")
        self._last = table if is_last else self._last
        return table

    def append(self, rows: pa.Table) -> list[tuple[int, pa.Table]]:
        """Top up the last part, then start new ones. Returns which rows went to which part."""
        placed = []
        while len(rows):
            last, room = self.read(len(self.parts) - 1), self.room
            taken, rows = rows.slice(0, room), rows.slice(room)
            if len(last) < PART_ROWS:
                self.replace(len(self.parts) - 1, pa.concat_tables([last, taken]))
            else:
                self._start_part(taken)
            placed.append((len(self.parts) - 1, taken))
        return placed

    def edit(self, part: int, edits: Edits) -> None:
        table = self.read(part)
        named = pc.is_in(table["uri"], pa.array(list(edits), pa.string()))
        edited = [row | edit for row in to_rows(table.filter(named)) if (edit := edits[row["uri"]]) is not None]
        self.replace(part, pa.concat_tables([table.filter(pc.invert(named)), to_table(edited, self.schema)]))

    def replace(self, part: int, table: pa.Table) -> None:
        self._publisher.publish(self.parts[part], table.replace_schema_metadata(self.schema.metadata))
        if part == len(self.parts) - 1:
            self._last = table

    def drop(self, part: int) -> None:
        """Empty a part, which need not be readable, keeping a copy of its bytes outside the store's two folders."""
        name = self.parts[part].rpartition("/")[2]
        with storage_for(self.root).writing(f"{self.root}/dropped/{name}.{time.time_ns()}") as copy:
            copy.write(self._lock.read(self.parts[part]))
        self.replace(part, self.schema.empty_table())

    def read_failures(self) -> dict[str, tuple[str, str]]:
        """uri -> path, error"""
        self._publisher.wait()
        table = read_parquet(self._failures, fix="It is only advisory: delete it and run again.")
        return {row["uri"]: (row["path"], row["error"]) for row in table.to_pylist()}

    def write_failures(self, failures: Mapping[str, tuple[str, str]]) -> None:
        rows = [{"uri": uri, "path": path, "error": error} for uri, (path, error) in sorted(failures.items())]
        schema = FAILURES.with_metadata(write_footer("failures", self.space))
        self._publisher.publish(self._failures, pa.Table.from_pylist(rows, schema))

    def _start_part(self, table: pa.Table) -> None:
        numbers = [int(match[1]) for part in self.parts if (match := re.search(r"/part-(\d+)\.parquet$", part))]
        name = f"{self.root}/embeddings/part-{max(numbers, default=-1) + 1:06}.parquet"
        self._publisher.publish(name, table)
        self.parts.append(name)
        self._last = table
