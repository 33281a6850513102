"""Changes a store's parts. No other code does.

Every write is one whole file replacing itself, so a crash between any two leaves a store that keeps every promise.
That is why a row never moves: it would take two files changing together. Rows are only ever added to the last part,
which on S3 also makes two coordinators collide there instead of both adding the same image.
"""

import re
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import Damaged
from embedstore.formats.footer import Space, write_footer
from embedstore.formats.store.change import KEYS, About, Draft
from embedstore.formats.store.departed import LONG_AGO, Status, has_work, records_of
from embedstore.formats.store.edits import Edits, edited, find_successors, locate_edits, without_work
from embedstore.formats.store.extras import EXTRA_COLUMNS, EXTRA_FOLDERS, EXTRAS
from embedstore.formats.store.files import (
    Part,
    departed_file,
    metadata_file,
    parquet_files,
    read_store_file,
    sidecar_file,
)
from embedstore.formats.store.history import State, state_file
from embedstore.formats.store.labels import LABEL, origins_footer
from embedstore.formats.store.metadata import RECORDED, aligned, unpacked
from embedstore.formats.store.publisher import Publisher
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.rows import FAILURES, embeddings_schema
from embedstore.formats.store.sidecars import Sidecars
from embedstore.formats.store.value_types import conformed, stacked
from embedstore.storage.interface import Lock
from embedstore.storage.locations import storage_for
from embedstore.tables.parquet import read_parquet
from embedstore.vectors import with_columns

PART_ROWS = 16_384  # 50 MB at 768 dimensions: quick to rewrite, and 6,000 files for 100M images
FOLDERS = ("embeddings", "failures", "metadata", "departed", "history", *EXTRA_FOLDERS)


def lock_store(root: str) -> AbstractContextManager[Lock]:
    """Returns the lock that a `Writer` needs."""
    return storage_for(root).lock(root, [f"{root}/{folder}" for folder in FOLDERS])


class Writer:
    """Writes a store under its lock. All of its changes are on disk once its `with` block is left.

    A part is named by its position in `parts`. In memory it is one table with all that belongs to its rows: origins,
    extra vectors and the user's columns.
    """

    def __init__(self, root: str, space: Space, lock: Lock, *, check: bool = True) -> None:
        """Creates the store if there is none. With `check`, an existing store must be of this space."""
        self.root = root
        self.space = space
        self.state = State.read(root)
        self._part_schema = embeddings_schema(space)
        other_fields = [("origin", pa.int8()), *((name, pa.binary()) for name in EXTRA_COLUMNS), *RECORDED]
        self.schema = pa.schema([*self._part_schema, *other_fields], self._part_schema.metadata)
        self._lock = lock
        self._publisher = Publisher(lock)
        self._sidecars = Sidecars(root, space, self._publisher)
        self._last_part: pa.Table | None = None  # kept in memory, since every append needs it
        self.parts = parquet_files(f"{root}/embeddings")

        if self.parts and check:  # another run may have created the store since the caller looked
            Snapshot.open(root).space.require(space, ours=root, theirs="the model given", fix="Use a new store.")
        failures_file = f"{root}/failures/failures.parquet"
        if failures_file not in parquet_files(f"{root}/failures"):
            self.write_failures(failures_file, FAILURES.empty_table())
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
    def store(self) -> Snapshot:
        """A snapshot after every write so far, whose parts are numbered as this writer's."""
        self.wait()
        snapshot = Snapshot.snapshot(self.root, self.space)
        listed = {file.uri: file for file in snapshot.files}
        files = tuple(listed.get(uri) or Part(uri, size=0, version="") for uri in self.parts)
        return replace(snapshot, files=files)

    @property
    def room(self) -> int:
        """The number of rows that would complete a part."""
        last_part = self.read(len(self.parts) - 1)
        return PART_ROWS - len(last_part) % PART_ROWS

    def read(self, part: int) -> pa.Table:
        """Reads a part as the files hold it, without any change that is not folded in."""
        is_last = part == len(self.parts) - 1
        if is_last and self._last_part is not None:
            return self._last_part
        file = self.parts[part]
        table = unpacked(self._publisher.read(file, fix=f"Run: embedstore verify {self.root}"))
        metadata = aligned(self._sidecars.read(metadata_file(file)), table["uri"])
        table = with_columns(table, **_columns_by_name(metadata.drop_columns("uri")))
        for extra in EXTRAS:
            sidecar = self._sidecars.read(sidecar_file(file, extra.folder))
            if len(sidecar):
                sidecar = aligned(sidecar, table["content_hash"], "content_hash")
                table = with_columns(table, **{extra.column: sidecar[extra.column]})
        user_fields = [field for field in table.schema if field.name not in self.schema.names]
        table = conformed(table, pa.schema([*self.schema, *user_fields], self.schema.metadata))
        if is_last:
            self._last_part = table
        return table

    def append(self, rows: pa.Table) -> list[int]:
        """Tops up the last part, then starts new ones. Returns the part that each row went to."""
        part_of_row = []
        while len(rows):
            last_part = self.read(len(self.parts) - 1)
            batch, rows = rows.slice(0, self.room), rows.slice(self.room)
            if len(last_part) < PART_ROWS:
                self.replace(len(self.parts) - 1, stacked([last_part, batch]))
            else:
                self._start_part(batch)
            part_of_row += [len(self.parts) - 1] * len(batch)
        return part_of_row

    def edit(self, part: int, edits: Edits, known_pictures: Collection[str] = ()) -> None:
        """Changes or removes some rows. The work of one that leaves, or gets other bytes, goes to `departed/` first.

        New bytes keep the row's work for now, as an edited photo should. But `known_pictures` are the uris whose new
        bytes the store has seen elsewhere: they wait for `restore_work` to say whose work is theirs.
        """
        if not edits:
            return
        table = self.read(part)
        uris = locate_edits(table, edits)
        successors = find_successors(table, edits, uris)

        is_removed = np.zeros(len(table), bool)
        loses_work = np.zeros(len(table), bool)
        for number, successor in successors.items():
            is_removed[number] = successor is None
            loses_work[number] = successor is None or uris[number] in known_pictures
        if successors:
            statuses = [Status.WAITING if loses_work[number] else Status.LENT for number in successors]
            leaving = table.take(list(successors))
            self.add_departed(part, records_of(leaving, self.state.last_run_time, statuses, list(successors.values())))

        edits_by_row = {number: edits[uri] for number, uri in uris.items()}
        updates = {number: edit for number, edit in edits_by_row.items() if edit is not None}
        table = edited(without_work(table, loses_work), updates)
        if is_removed.any():
            table = table.filter(~is_removed)
        self.replace(part, table)

    def remove(self, part: int, uris: Collection[str], heirs: Mapping[str, str] | None = None) -> None:
        """Removes rows, whose work goes to `departed/` first. `heirs` maps their uris to the rows that get it."""
        if not uris:
            return
        table = self.read(part)
        is_leaving = pc.is_in(table["uri"], pa.array(list(uris), pa.string()))
        leaving = table.drop_columns("embedding").filter(is_leaving)
        if heirs:
            heir_uris = [heirs.get(uri) for uri in leaving["uri"].to_pylist()]
            leaving = with_columns(leaving, uri=pa.array(heir_uris, pa.string()))
        self.keep_work(part, leaving, for_any_row=bool(heirs))
        self.replace(part, table.filter(pc.invert(is_leaving)))

    def keep_work(
        self, part: int, rows: pa.Table, status: Status = Status.WAITING, *, for_any_row: bool = False
    ) -> None:
        """Puts these rows' work into `departed/`. Unless it is `for_any_row`, it waits for a row that is new."""
        rows = rows.filter(has_work(rows))
        since = LONG_AGO if for_any_row else self.state.last_run_time
        if len(rows):
            self.add_departed(part, records_of(rows, since, [status] * len(rows)))

    def replace(self, part: int, table: pa.Table) -> None:
        """Writes a part and its sidecars, in an order that lets every row find its columns after a crash."""
        file = self.parts[part]
        part_rows = table.select(self._part_schema.names)
        assert part_rows.schema.equals(self._part_schema)
        for extra in EXTRAS:  # first, so that no new row is ever without them
            self._sidecars.write_extra(sidecar_file(file, extra.folder), extra, table)

        # Until the part is replaced, its metadata must also hold the rows that it is about to lose.
        sidecar = metadata_file(file)
        not_metadata = [name for name in self._part_schema.names if name != "uri"]
        metadata = table.drop_columns([*not_metadata, "origin", *EXTRA_COLUMNS])
        self._sidecars.write_metadata(sidecar, _with_leaving_rows(metadata, self._sidecars.read(sidecar)))
        footer = self.schema.metadata | origins_footer(table, [LABEL])
        self._publisher.publish(file, part_rows.replace_schema_metadata(footer))
        self._sidecars.write_metadata(sidecar, metadata)
        if part == len(self.parts) - 1:
            self._last_part = table

    def change_columns(self, part: int, change: Callable[[pa.Table], pa.Table]) -> None:
        """Rewrites a part's file in `metadata/`, and no vector. `change` is given its columns and the part's keys."""
        file = self.parts[part]
        self._publisher.wait_for(file)
        keys = read_store_file(self.root, file, KEYS)
        sidecar = metadata_file(file)
        metadata = aligned(self._sidecars.read(sidecar), keys["uri"])
        changed = change(with_columns(metadata, uri=keys["uri"], content_hash=keys["content_hash"]))
        self._sidecars.write_metadata(sidecar, changed.drop_columns("content_hash"))
        self._last_part = None

    def read_departed(self, file: str) -> pa.Table:
        return self._sidecars.read(file)

    def add_departed(self, part: int, records: pa.Table) -> None:
        """Appends records to the part's file in `departed/`."""
        file = departed_file(self.parts[part])
        old = self._sidecars.read(file)
        self.write_departed(file, stacked([old, records]) if len(old) else records)

    def write_departed(self, file: str, records: pa.Table) -> None:
        self._sidecars.write_departed(file, records)

    def write_failures(self, file: str, rows: pa.Table) -> None:
        self._publisher.publish(file, rows.replace_schema_metadata(write_footer("failures", self.space)))

    def save_state(self) -> None:
        """Publishes `state`, after every write so far."""
        self.wait()
        self._lock.publish(state_file(self.root), self.state.serialised())

    def drop(self, part: int) -> None:
        """Empties a part, which need not be readable, and keeps a copy of its bytes in `dropped/`."""
        self._keep_copy(self.parts[part])
        self._rescue_work(part)
        self.drop_sidecar(metadata_file(self.parts[part]))
        for folder in EXTRA_FOLDERS:
            self.drop_sidecar(sidecar_file(self.parts[part], folder), keep_copy=False)
        self.replace(part, self.schema.empty_table())

    def drop_sidecar(self, file: str, *, keep_copy: bool = True) -> None:
        """Empties a sidecar, which need not be readable."""
        if not self._sidecars.exists(file):
            return
        if keep_copy:
            self._keep_copy(file)
        self._sidecars.clear(file, self.schema.empty_table(), self.state.last_run_time)

    def drop_change(self, file: str) -> None:
        """Puts an empty change in the place of one that cannot be read, so that the later ones keep their numbers."""
        self._keep_copy(file)
        empty_change = Draft(self.space, About("verify", is_listed=False), types={})
        self._lock.publish(file, empty_change.serialised())

    def _rescue_work(self, part: int) -> None:
        """Puts into `departed/` a damaged part's columns in `metadata/`, and its labels if they can be read."""
        rows = self._sidecars.read(metadata_file(self.parts[part]))
        rows = with_columns(rows, content_hash=pa.repeat("", len(rows)))  # so that they are known by uri alone
        with suppress(Damaged):
            labels = unpacked(read_parquet(self.parts[part], [*KEYS, LABEL]))
            has_columns = labels.column_names == [*KEYS, LABEL, "origin"]
            if has_columns and not any(labels[key].null_count for key in KEYS):
                rows = with_columns(aligned(rows, labels["uri"]), **_columns_by_name(labels))
        self.keep_work(part, rows)

    def _keep_copy(self, file: str) -> None:
        """Copies a file's bytes into `dropped/`."""
        folder, name = file.split("/")[-2:]
        prefix = "" if folder == "embeddings" else f"{folder}-"
        with storage_for(file).writing(f"{self.root}/dropped/{prefix}{name}.{time.time_ns()}") as copy:
            copy.write(self._lock.read(file))

    def _start_part(self, table: pa.Table) -> None:
        """Writes a new last part, numbered after every other."""
        matches = [re.search(r"/part-(\d+)\.parquet$", part) for part in self.parts]
        highest = max((int(match[1]) for match in matches if match), default=-1)
        self.parts.append(f"{self.root}/embeddings/part-{highest + 1:06}.parquet")
        self.replace(len(self.parts) - 1, table)


def _with_leaving_rows(new: pa.Table, old: pa.Table) -> pa.Table:
    """Returns the new metadata, followed by the old rows whose uris it lacks."""
    if old["uri"].equals(new["uri"][: len(old)]):
        return new
    is_leaving = pc.invert(pc.is_in(old["uri"], new["uri"]))
    return stacked([new, old.filter(is_leaving)])


def _columns_by_name(table: pa.Table) -> dict[str, pa.ChunkedArray]:
    return dict(zip(table.column_names, table.columns, strict=True))
