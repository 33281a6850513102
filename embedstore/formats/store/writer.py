"""The only code that changes a store.

Every change is one whole part replacing itself, so a crash between any two leaves a store that keeps every promise.
That is why a row never moves: it would take two files changing together. Rows are only ever added to the last part,
which on S3 also makes two coordinators collide there instead of both adding the same image.
"""

import re
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.files.locations import storage_for
from embedstore.files.parquet import parse_parquet
from embedstore.files.storage import Lock
from embedstore.formats.footer import Space, write_footer
from embedstore.formats.store.inbox import Inbox
from embedstore.formats.store.labels import origins_footer, replaces, with_origins
from embedstore.formats.store.metadata import RECORDED, aligned, conformed, stacked
from embedstore.formats.store.publisher import Publisher
from embedstore.formats.store.reader import Part, Store, metadata_file, parquet_files
from embedstore.formats.store.regions import COUNT, regions_file
from embedstore.formats.store.rows import FAILURES, Row, embeddings_schema, to_rows, to_table
from embedstore.vectors import with_columns

PART_ROWS = 16_384  # 50 MB at 768 dimensions: quick to rewrite, and 6,000 files for 100M images
FOLDERS = ("embeddings", "failures", "metadata", "regions")

Edits = Mapping[str, Row | None]  # uri -> the columns that change, or None to remove the row


def lock_store(root: str) -> AbstractContextManager[Lock]:
    return storage_for(root).lock(root, [f"{root}/{folder}" for folder in FOLDERS])


class Writer:
    def __init__(self, root: str, space: Space, lock: Lock, *, check: bool = True) -> None:
        """Creates the store if there is none. Its changes are all on disk once its `with` block is left."""
        self.root = root
        self.space = space
        self._stored = embeddings_schema(space)
        # The origins go into a part's footer. The recorded columns, and any of the user's, go into its metadata file.
        self.schema = pa.schema(
            [*self._stored, ("origin", pa.int8()), ("regions", pa.binary()), *RECORDED], self._stored.metadata
        )
        self._beside = set(parquet_files(f"{root}/metadata"))
        self._with_regions = set(parquet_files(f"{root}/regions"))
        self._latest_regions: tuple[int, pa.Table] | None = None
        self._latest_beside: tuple[int, pa.Table] | None = None
        self._lock = lock
        self._publisher = Publisher(lock)
        self._last: pa.Table | None = None
        self.parts = parquet_files(f"{root}/embeddings")
        if self.parts and check:  # another run may have created the store since the caller looked
            Store.open(root).space.require(space, ours=root, theirs="the model given", fix="Use a new store.")
        if (failures := f"{root}/failures/failures.parquet") not in parquet_files(f"{root}/failures"):
            self.write_failures(failures, FAILURES.empty_table())
        if not self.parts:
            self._start_part(self.schema.empty_table())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._publisher.close()

    def wait(self) -> None:
        """Until every change so far is on disk."""
        self._publisher.wait()

    @property
    def store(self) -> Store:
        """As the parts hold it, whatever has come into the inbox."""
        self.wait()
        return Store(self.root, self.space, tuple(Part(uri, 0, "") for uri in self.parts), Inbox())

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
        table = with_origins(parse_parquet(self._lock.read(file), file, fix=f"Run: embedstore verify {self.root}"))
        beside = aligned(self._read_beside(part), table["uri"]).drop_columns("uri")
        table = with_columns(table, **dict(zip(beside.column_names, beside.columns, strict=True)))
        if (regions := self._read_regions(part)) is not None:
            table = with_columns(table, regions=aligned(regions, table["content_hash"], "content_hash")["regions"])
        table = conformed(
            table,
            pa.schema(
                [*self.schema, *(f for f in table.schema if f.name not in self.schema.names)], self.schema.metadata
            ),
        )
        self._last = table if is_last else self._last
        return table

    def append(self, rows: pa.Table) -> list[int]:
        """Top up the last part, then start new ones. Returns the part that each row went to."""
        placed = []
        while len(rows):
            last, room = self.read(len(self.parts) - 1), self.room
            taken, rows = rows.slice(0, room), rows.slice(room)
            if len(last) < PART_ROWS:
                self.replace(len(self.parts) - 1, stacked([last, taken]))
            else:
                self._start_part(taken)
            placed += [len(self.parts) - 1] * len(taken)
        return placed

    def edit(self, part: int, edits: Edits) -> None:
        """The rows keep their order. Each keeps its label, unless the edit has one that `replaces` it."""
        if not edits:
            return
        table = self.read(part)
        named = pc.is_in(table["uri"], pa.array(list(edits), pa.string())).to_numpy()
        kept, order = [], np.flatnonzero(~named).tolist()
        for n, row in zip(np.flatnonzero(named).tolist(), to_rows(table.filter(named)), strict=True):
            if (edit := edits[row["uri"]]) is not None:
                keeps_label = not edit.get("label") or not replaces(edit["origin"], row["origin"])
                kept.append(row | edit | ({"label": row["label"], "origin": row["origin"]} if keeps_label else {}))
                order.append(n)
        edited = stacked([table.filter(~named), to_table(kept, self.schema)])
        self.replace(part, edited.take(np.argsort(order)))

    def replace(self, part: int, table: pa.Table) -> None:
        footer = self.schema.metadata | origins_footer(table := with_origins(table))
        self._write_regions(part, table)  # first, so that no new row is ever without them
        old, new = self._read_beside(part), table.drop_columns([*self._stored.names[1:], "origin", "regions"])
        leaving = (
            old.filter(pc.invert(pc.is_in(old["uri"], new["uri"])))
            if not old["uri"].equals(new["uri"][: len(old)])
            else old[:0]
        )
        self._write_beside(part, stacked([new, leaving]))
        self._publisher.publish(self.parts[part], table.select(self._stored.names).replace_schema_metadata(footer))
        self._write_beside(part, new)
        if part == len(self.parts) - 1:
            self._last = table

    def change_columns(self, part: int, change: Callable[[pa.Table], pa.Table]) -> None:
        """`change` is given `uri` and the columns beside the part, in its order. No vector is written."""
        uris = self.store.read(self.parts[part], ["uri"])["uri"]
        self._write_beside(part, change(with_columns(aligned(self._read_beside(part), uris), uri=uris)))
        self._last = None

    def drop(self, part: int) -> None:
        """Empty a part, which need not be readable, keeping a copy of its bytes outside the store's two folders."""
        self._latest_regions = part, pa.table({})
        for file in [self.parts[part], *self._beside & {metadata_file(self.parts[part])}]:
            self._keep_copy(file)
        self._latest_beside = part, self.schema.empty_table().select(["uri", "added"])
        self.replace(part, self.schema.empty_table())

    def drop_metadata(self, file: str) -> None:
        self._keep_copy(file)
        self._publisher.publish(file, pa.schema({"uri": pa.string()}).empty_table())

    def drop_regions(self, file: str) -> None:
        self._publisher.publish(file, self._regions_of(self.schema.empty_table()))

    def _keep_copy(self, file: str) -> None:
        folder, name = file.split("/")[-2:]
        with storage_for(file).writing(
            f"{self.root}/dropped/{'metadata-' * (folder == 'metadata')}{name}.{time.time_ns()}"
        ) as copy:
            copy.write(self._lock.read(file))

    def write_failures(self, file: str, rows: pa.Table) -> None:
        self._publisher.publish(file, rows.replace_schema_metadata(write_footer("failures", self.space)))

    def _read_beside(self, part: int) -> pa.Table:
        if not self._latest_beside or self._latest_beside[0] != part:
            table = pa.schema({"uri": pa.string()}).empty_table()
            if (file := metadata_file(self.parts[part])) in self._beside:
                self._publisher.wait()
                table = parse_parquet(self._lock.read(file), file, fix=f"Run: embedstore verify {self.root}")
            self._latest_beside = part, table
        return self._latest_beside[1]

    def _write_beside(self, part: int, table: pa.Table) -> None:
        """Without the recorded columns that are empty, and not at all if nothing has changed."""
        empty = [name for name in RECORDED.names if name in table.column_names and table[name].null_count == len(table)]
        table, old = table.drop_columns(empty), self._read_beside(part)
        if not table.equals(old) and max(table.num_columns, old.num_columns) > 1:
            self._publisher.publish(
                file := metadata_file(self.parts[part]),
                table.replace_schema_metadata(write_footer("metadata", self.space)),
            )
            self._beside.add(file)
            self._latest_beside = part, table

    def _read_regions(self, part: int) -> pa.Table | None:
        if (file := regions_file(self.parts[part])) not in self._with_regions:
            return None
        if not self._latest_regions or self._latest_regions[0] != part:
            self._publisher.wait()
            data = self._lock.read(file)
            self._latest_regions = part, parse_parquet(data, file, fix=f"Run: embedstore verify {self.root}")
        return self._latest_regions[1]

    def _regions_of(self, table: pa.Table) -> pa.Table:
        kinds = {"content_hash": pa.string(), "regions": pa.binary(COUNT * (self.space.dimension + 4))}
        rows = table.select(list(kinds)).drop_null()
        return rows.cast(pa.schema(kinds, write_footer("regions", self.space)))

    def _write_regions(self, part: int, table: pa.Table) -> None:
        old, new = self._read_regions(part), self._regions_of(table)
        if len(new) if old is None else not new.equals(old):
            self._publisher.publish(file := regions_file(self.parts[part]), new)
            self._with_regions.add(file)
            self._latest_regions = part, new

    def _start_part(self, table: pa.Table) -> None:
        numbers = [int(match[1]) for part in self.parts if (match := re.search(r"/part-(\d+)\.parquet$", part))]
        self.parts.append(f"{self.root}/embeddings/part-{max(numbers, default=-1) + 1:06}.parquet")
        self.replace(len(self.parts) - 1, table)
