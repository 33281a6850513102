"""The only code that changes a store's parts.

Every write is one whole file replacing itself, so a crash between any two leaves a store that keeps every promise.
That is why a row never moves: it would take two files changing together. Rows are only ever added to the last part,
which on S3 also makes two coordinators collide there instead of both adding the same image.
"""

import re
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import Damaged
from embedstore.formats.footer import Space, write_footer
from embedstore.formats.legacy import store as legacy
from embedstore.formats.store.change import KEYS, About, Draft
from embedstore.formats.store.departed import Status, departed_file, has_work, records_of
from embedstore.formats.store.edits import edited
from embedstore.formats.store.history import State, state_file
from embedstore.formats.store.labels import LABEL, Cells, column_behind, origins_footer
from embedstore.formats.store.metadata import RECORDED, aligned, packed, unpacked, work_columns
from embedstore.formats.store.publisher import Publisher
from embedstore.formats.store.reader import Part, Store, metadata_file, parquet_files
from embedstore.formats.store.regions import COUNT, regions_file
from embedstore.formats.store.rows import FAILURES, Row, embeddings_schema
from embedstore.formats.store.value_types import conformed, stacked
from embedstore.storage.interface import Lock
from embedstore.storage.locations import storage_for
from embedstore.tables.parquet import parse_parquet, read_parquet
from embedstore.vectors import with_columns

PART_ROWS = 16_384  # 50 MB at 768 dimensions: quick to rewrite, and 6,000 files for 100M images
FOLDERS = ("embeddings", "failures", "metadata", "regions", "departed", "history")
NO_ROWS = pa.schema({"uri": pa.string()}).empty_table()

Edits = Mapping[str, Row | None]  # uri -> the columns that change, or None to remove the row


def lock_store(root: str) -> AbstractContextManager[Lock]:
    return storage_for(root).lock(root, [f"{root}/{folder}" for folder in FOLDERS])


class Writer:
    """In memory, a part is one table with all that belongs to its rows: origins, regions and the user's columns."""

    def __init__(self, root: str, space: Space, lock: Lock, *, check: bool = True) -> None:
        """Creates the store if there is none. Its changes are all on disk once its `with` block is left."""
        self.root = root
        self.space = space
        self.state = State.read(root)
        self._stored = embeddings_schema(space)
        self.schema = pa.schema(
            [*self._stored, ("origin", pa.int8()), ("regions", pa.binary()), *RECORDED], self._stored.metadata
        )
        folders = ("metadata", "regions", "departed")
        self._sidecars = {file for folder in folders for file in parquet_files(f"{root}/{folder}")}
        self._latest: dict[str, tuple[str, pa.Table]] = {}  # by folder, the sidecar that was last read or written
        self._lock = lock
        self._publisher = Publisher(lock)
        self._last: pa.Table | None = None
        self.parts = parquet_files(f"{root}/embeddings")
        if self.parts and check:  # another run may have created the store since the caller looked
            Store.open(root).space.require(space, ours=root, theirs="the model given", fix="Use a new store.")
        if (failures := f"{root}/failures/failures.parquet") not in parquet_files(f"{root}/failures"):
            self.write_failures(failures, FAILURES.empty_table())
        if not self.parts:
            self.state.is_migrated = True
            self._start_part(self.schema.empty_table())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._publisher.close()

    def wait(self) -> None:
        """Waits until every write so far is on disk."""
        self._publisher.wait()

    @property
    def store(self) -> Store:
        """A snapshot after every write so far, whose parts are numbered as this writer's."""
        self.wait()
        snapshot = Store.snapshot(self.root, self.space)
        listed = {file.uri: file for file in snapshot.files}
        return replace(snapshot, files=tuple(listed.get(uri) or Part(uri, 0, "") for uri in self.parts))

    @property
    def room(self) -> int:
        """The number of rows that would complete a part."""
        return PART_ROWS - len(self.read(len(self.parts) - 1)) % PART_ROWS

    def read(self, part: int) -> pa.Table:
        """A part as the files hold it, without any change that is not folded in."""
        is_last = part == len(self.parts) - 1
        if is_last and self._last is not None:
            return self._last
        table = unpacked(self._parse(self.parts[part]))
        columns = aligned(self._read_sidecar(metadata_file(self.parts[part])), table["uri"]).drop_columns("uri")
        table = with_columns(table, **dict(zip(columns.column_names, columns.columns, strict=True)))
        if len(regions := self._read_sidecar(regions_file(self.parts[part]))):
            table = with_columns(table, regions=aligned(regions, table["content_hash"], "content_hash")["regions"])
        others = [field for field in table.schema if field.name not in self.schema.names]
        table = conformed(table, pa.schema([*self.schema, *others], self.schema.metadata))
        if is_last:
            self._last = table
        return table

    def append(self, rows: pa.Table) -> list[int]:
        """Tops up the last part, then starts new ones. Returns the part that each row went to."""
        placed = []
        while len(rows):
            last = self.read(len(self.parts) - 1)
            taken, rows = rows.slice(0, self.room), rows.slice(self.room)
            if len(last) < PART_ROWS:
                self.replace(len(self.parts) - 1, stacked([last, taken]))
            else:
                self._start_part(taken)
            placed += [len(self.parts) - 1] * len(taken)
        return placed

    def edit(self, part: int, edits: Edits, known_pictures: Collection[str] = ()) -> None:
        """Changes or removes some rows. The work of one that leaves, or gets other bytes, goes to `departed/` first.

        New bytes keep the row's work for now, as an edited photo should. But `known_pictures` are the uris whose new
        bytes the store has seen elsewhere: they wait for `reunion` to say whose work is theirs.
        """
        if not edits:
            return
        table = self.read(part)
        numbers = pc.index_in(pa.array(list(edits), pa.string()), table["uri"].combine_chunks()).to_pylist()
        found = {number: uri for number, uri in zip(numbers, edits, strict=True) if number is not None}
        old_hashes = table["content_hash"].take(pa.array(list(found), pa.int64())).to_pylist()

        successors: dict[int, str | None] = {}  # of the rows that leave or get other bytes
        for (number, uri), old_hash in zip(found.items(), old_hashes, strict=True):
            edit = edits[uri]
            if edit is None or edit.get("content_hash", old_hash) != old_hash:
                successors[number] = None if edit is None else edit["content_hash"]
        is_emptied = np.zeros(len(table), bool)
        is_emptied[[n for n, new in successors.items() if new is None or found[n] in known_pictures]] = True
        if successors:
            statuses = [Status.WAITING if is_emptied[number] else Status.LENT for number in successors]
            leaving = table.take(list(successors))
            self.add_departed(part, records_of(leaving, self.state.last_run_time, statuses, list(successors.values())))

        for name in work_columns(table.column_names) if is_emptied.any() else ():
            table = Cells.of(table, name).without(is_emptied).put_into(table, name)
        table = edited(table, {number: edit for number, uri in found.items() if (edit := edits[uri]) is not None})
        stays = np.ones(len(table), bool)
        stays[[number for number, new in successors.items() if new is None]] = False
        self.replace(part, table if stays.all() else table.filter(stays))

    def remove(self, part: int, uris: Collection[str], heirs: Mapping[str, str] | None = None) -> None:
        """Removes rows, whose work goes to `departed/` first. `heirs` name the rows that are to get it, by uri."""
        if not uris:
            return
        table = self.read(part)
        is_leaving = pc.is_in(table["uri"], pa.array(list(uris), pa.string()))
        leaving = table.drop_columns("embedding").filter(is_leaving)
        if heirs:
            leaving = with_columns(leaving, uri=pa.array(map(heirs.get, leaving["uri"].to_pylist()), pa.string()))
        self.keep_work(part, leaving, for_any_row=bool(heirs))
        self.replace(part, table.filter(pc.invert(is_leaving)))

    def keep_work(
        self, part: int, rows: pa.Table, status: Status = Status.WAITING, *, for_any_row: bool = False
    ) -> None:
        """Puts these rows' work into `departed/`. Unless it is `for_any_row`, it waits for a row that is new."""
        rows = rows.filter(has_work(rows))
        since = datetime.fromtimestamp(0, UTC) if for_any_row else self.state.last_run_time
        if len(rows):
            self.add_departed(part, records_of(rows, since, [status] * len(rows)))

    def replace(self, part: int, table: pa.Table) -> None:
        stored = table.select(self._stored.names)
        assert stored.schema.equals(self._stored)
        self._write_regions(part, table)  # first, so that no new row is ever without them
        file = metadata_file(self.parts[part])
        old = self._read_sidecar(file)
        new = table.drop_columns([*self._stored.names[1:], "origin", "regions"])
        if old["uri"].equals(new["uri"][: len(old)]):
            self._write_metadata(file, new)
        else:
            self._write_metadata(file, stacked([new, old.filter(pc.invert(pc.is_in(old["uri"], new["uri"])))]))
        footer = self.schema.metadata | origins_footer(table, [LABEL])
        self._publisher.publish(self.parts[part], stored.replace_schema_metadata(footer))
        self._write_metadata(file, new)
        if part == len(self.parts) - 1:
            self._last = table

    def change_columns(self, part: int, change: Callable[[pa.Table], pa.Table]) -> None:
        """`change` is given the part's keys and its columns in `metadata/`. No vector is written."""
        self._publisher.wait_for(self.parts[part])
        keys = read_parquet(self.parts[part], KEYS, fix=f"Run: embedstore verify {self.root}")
        file = metadata_file(self.parts[part])
        columns = aligned(self._read_sidecar(file), keys["uri"])
        changed = change(with_columns(columns, uri=keys["uri"], content_hash=keys["content_hash"]))
        self._write_metadata(file, changed.drop_columns("content_hash"))
        self._last = None

    def read_departed(self, file: str) -> pa.Table:
        return self._read_sidecar(file)

    def add_departed(self, part: int, records: pa.Table) -> None:
        file = departed_file(self.parts[part])
        old = self._read_sidecar(file)
        self.write_departed(file, stacked([old, records]) if len(old) else records)

    def write_departed(self, file: str, records: pa.Table) -> None:
        self._write_sidecar(file, records, packed(records, write_footer("departed", self.space)))

    def save_state(self) -> None:
        """Publishes `state`, after every write so far."""
        self.wait()
        self._lock.publish(state_file(self.root), self.state.serialised())

    def drop(self, part: int) -> None:
        """Empties a part, which need not be readable, and keeps a copy of its bytes in `dropped/`."""
        self._keep_copy(self.parts[part])
        self._rescue_work(part)
        self.drop_sidecar(metadata_file(self.parts[part]))
        self.drop_sidecar(regions_file(self.parts[part]), keep_copy=False)
        self.replace(part, self.schema.empty_table())

    def drop_sidecar(self, file: str, *, keep_copy: bool = True) -> None:
        """Empties a file of `metadata/`, `regions/` or `departed/`, which need not be readable."""
        if file not in self._sidecars:
            return
        if keep_copy:
            self._keep_copy(file)
        nothing = self.schema.empty_table()
        empty = {"metadata": NO_ROWS, "regions": self._regions_of(nothing)}.get(file.split("/")[-2])
        if empty is None:
            self.write_departed(file, records_of(nothing, self.state.last_run_time, []))
        else:
            self._write_sidecar(file, empty, empty)

    def drop_change(self, file: str) -> None:
        """Puts an empty change in the place of one that cannot be read, so that the later ones keep their numbers."""
        self._keep_copy(file)
        self._lock.publish(file, Draft(self.space, About("verify", is_listed=False), {}).serialised())

    def write_failures(self, file: str, rows: pa.Table) -> None:
        self._publisher.publish(file, rows.replace_schema_metadata(write_footer("failures", self.space)))

    def _rescue_work(self, part: int) -> None:
        """Puts into `departed/` what can be read of a damaged part's labels, and the columns that lie beside it."""
        rows = self._read_sidecar(metadata_file(self.parts[part]))
        rows = with_columns(rows, content_hash=pa.repeat("", len(rows)))  # so that they are known by uri alone
        with suppress(Damaged):
            own = unpacked(read_parquet(self.parts[part], [*KEYS, LABEL]))
            if own.column_names == [*KEYS, LABEL, "origin"] and not any(own[key].null_count for key in KEYS):
                rows = with_columns(aligned(rows, own["uri"]), **dict(zip(own.column_names, own.columns, strict=True)))
        self.keep_work(part, rows)

    def _keep_copy(self, file: str) -> None:
        folder, name = file.split("/")[-2:]
        prefix = "" if folder == "embeddings" else f"{folder}-"
        with storage_for(file).writing(f"{self.root}/dropped/{prefix}{name}.{time.time_ns()}") as copy:
            copy.write(self._lock.read(file))

    def _parse(self, file: str) -> pa.Table:
        self._publisher.wait_for(file)
        return parse_parquet(self._lock.read(file), file, fix=f"Run: embedstore verify {self.root}")

    def _read_sidecar(self, file: str) -> pa.Table:
        if file not in self._sidecars:
            return NO_ROWS
        folder = file.split("/")[-2]
        if folder not in self._latest or self._latest[folder][0] != file:
            table = self._parse(file)
            if folder == "metadata":
                table = legacy.with_origins_footer(table, self.root)
            self._latest[folder] = file, unpacked(table)
        return self._latest[folder][1]

    def _write_sidecar(self, file: str, in_memory: pa.Table, on_disk: pa.Table) -> None:
        self._publisher.publish(file, on_disk)
        self._sidecars.add(file)
        self._latest[file.split("/")[-2]] = file, in_memory

    def _write_metadata(self, file: str, table: pa.Table) -> None:
        """Leaves out the recorded columns that are empty, and writes nothing if nothing has changed."""
        empty = [name for name in RECORDED.names if name in table.column_names and table[name].null_count == len(table)]
        on_disk = packed(table.drop_columns(empty), write_footer("metadata", self.space))
        new, old = unpacked(on_disk), self._read_sidecar(file)
        has_columns = any(column_behind(name) != "uri" for name in [*new.column_names, *old.column_names])
        if has_columns and not new.equals(old):
            self._write_sidecar(file, new, on_disk)

    def _regions_of(self, table: pa.Table) -> pa.Table:
        kinds = {"content_hash": pa.string(), "regions": pa.binary(COUNT * (self.space.dimension + 4))}
        rows = table.select(list(kinds)).drop_null()
        return rows.cast(pa.schema(kinds, write_footer("regions", self.space)))

    def _write_regions(self, part: int, table: pa.Table) -> None:
        file = regions_file(self.parts[part])
        old, new = self._read_sidecar(file), self._regions_of(table)
        if (len(new) or len(old)) and not new.equals(old):
            self._write_sidecar(file, new, new)

    def _start_part(self, table: pa.Table) -> None:
        numbers = [int(match[1]) for part in self.parts if (match := re.search(r"/part-(\d+)\.parquet$", part))]
        self.parts.append(f"{self.root}/embeddings/part-{max(numbers, default=-1) + 1:06}.parquet")
        self.replace(len(self.parts) - 1, table)
