"""The one way to read a store. It needs no lock: each part is whole at every moment, and no row moves between parts.

A `Store` is a snapshot of the user's work. It lays the changes that are not folded in yet over the files, and takes
later ones out again. So every change is whole or absent, however long the reading takes.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import pyarrow as pa

from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.footer import Space, read_footer
from embedstore.formats.legacy import store as legacy
from embedstore.formats.store.change import KEYS, Change
from embedstore.formats.store.history import Log, State
from embedstore.formats.store.labels import LABEL, Cells, column_behind, origin_column
from embedstore.formats.store.metadata import DEPARTURE, RECORDED, aligned, question_name, unpacked, work_columns
from embedstore.formats.store.regions import regions_file
from embedstore.formats.store.rows import PART_COLUMNS, nfc_column
from embedstore.formats.store.value_types import common_type, conformed, converted, exact_type
from embedstore.storage.locations import Location, absolute, storage_for
from embedstore.tables.parquet import open_parquet, read_parquet
from embedstore.vectors import with_columns

if TYPE_CHECKING:
    from embedstore.formats.store.conditions import Condition

Progress = Callable[[int, int], None]  # done, total
Result = TypeVar("Result")

ATTEMPTS = 50  # after so many writes in the middle of one piece of work, it is given up


def parquet_files(folder: str) -> list[str]:
    return [uri for uri, _, _ in storage_for(folder).files_in(folder) if uri.endswith(".parquet")]


def metadata_file(part: str) -> str:
    return "/metadata/".join(part.rsplit("/embeddings/", 1))


def sheet_of(file: str) -> str:
    """The name by which a change knows a part or a file of departed rows, wherever the store is."""
    return "/".join(file.rsplit("/", 2)[1:])


class Part(NamedTuple):
    """One version of one file of a store."""

    uri: str
    size: int
    version: str

    def check(self) -> None:
        if storage_for(self.uri).stat(self.uri) != self:
            raise PartChanged(self.uri)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Whatever the block read of the part, or failed to read, was of this version."""
        try:
            yield
        finally:
            self.check()


class PartChanged(Exception):
    """A writer replaced a part whose row numbers were in use. `Store.retrying` starts again from a fresh snapshot."""


@dataclass(frozen=True)
class Store:
    root: str
    space: Space
    files: tuple[Part, ...]  # the parts, as they were when it was opened
    sidecars: dict[str, Part]  # the files of `metadata/`, by uri
    log: Log
    inbox: legacy.Inbox
    question: str = LABEL  # the column that is read as `label`

    @classmethod
    def find(cls, location: Location) -> "Store | None":
        root = absolute(location)
        files = _listed(root, "embeddings")
        if not files:
            return None
        # The last part is the one that new rows go to, so it knows where the model was last seen.
        space, _ = read_footer(_read(root, files[-1].uri, []).schema, "store", files[-1].uri)
        return cls.snapshot(root, space)

    @classmethod
    def open(cls, location: Location) -> "Store":
        if store := cls.find(location):
            return store
        raise EmbedstoreError(f"{location} is not a store: it has no embeddings/*.parquet. Run encode-images first.")

    @classmethod
    def snapshot(cls, root: str, space: Space, question: str = LABEL) -> "Store":
        # In this order, each listed file shows all that was folded before, and nothing that is newer than the log.
        inbox = legacy.Inbox(root)
        folded = State.read(root).folded
        files = _listed(root, "embeddings")
        sidecars = {file.uri: file for file in _listed(root, "metadata")}
        return cls(root, space, files, sidecars, Log(root, folded), inbox, question)

    def now(self) -> "Store":
        """A fresh snapshot."""
        return self.snapshot(self.root, self.space, self.question)

    def asking(self, question: str) -> "Store":
        """The same snapshot, whose `label` and `origin` are that question's. A `where` still sees the real ones."""
        taken = () if question == LABEL else self.users_columns
        return replace(self, question=question_name(question, taken))

    def retrying(self, work: Callable[["Store"], Result]) -> Result:
        """Does work that goes by row numbers, and does it again on a fresh snapshot if a writer replaces a part."""
        store = self
        for _ in range(ATTEMPTS):
            with suppress(PartChanged):
                return work(store)
            store = store.now()
        raise EmbedstoreError(f"{self.root} changes faster than it can be read. Try again when it is quiet.")

    @cached_property
    def parts(self) -> list[str]:
        return [each.uri for each in self.files]

    @cached_property
    def departed(self) -> list[str]:
        return parquet_files(f"{self.root}/departed")

    @cached_property
    def regions(self) -> dict[Part, Part]:
        """Each file of regions, with its part."""
        files = _listed(self.root, "regions")
        parts = {regions_file(part.uri): part for part in self.files} if files else {}
        return {file: parts[file.uri] for file in files if file.uri in parts}

    @cached_property
    def searched(self) -> list[Part]:
        """Every file that holds vectors."""
        return [*self.files, *self.regions]

    @cached_property
    def columns(self) -> list[str]:
        return [*PART_COLUMNS, *dict.fromkeys([*RECORDED.names, *self.metadata.names])]

    @cached_property
    def metadata(self) -> pa.Schema:
        """The columns of `metadata/`, as of this snapshot."""
        types = dict(_column_types(self.root, tuple(self.sidecars.values())))
        for change in self.log.pending:
            types |= {name: each.after for name, each in change.types.items() if each.differ}
        for change in reversed(self.log.later()):
            types |= {name: each.before for name, each in change.types.items() if each.differ}
        return pa.schema({name: kind for name, kind in types.items() if kind != pa.null()})

    @property
    def users_columns(self) -> list[str]:
        return [name for name in self.metadata.names if name not in RECORDED.names]

    def type_of(self, column: str) -> pa.DataType:
        """The type of `label` or of a column of `metadata/`. It is null if there is no such column."""
        if column == LABEL:
            return pa.string()
        if column in RECORDED.names:
            return RECORDED.field(column).type
        return self.metadata.field(column).type if column in self.metadata.names else pa.null()

    def column(self, name: str) -> str:
        """A column's name as the store spells it."""
        for column in self.columns:
            if column.lower() == name.lower() and column != "embedding":
                return column
        known = a_few([*self.users_columns, *RECORDED.names], 12)
        raise EmbedstoreError(f"{self.root} has no column {name!r}. It has {known}. `attach` adds others.")

    def read(self, part: str, columns: Sequence[str], where: "Condition | None" = None) -> pa.Table:
        """One part's rows.

        Besides the store's `columns`, there are `regions`, `has_regions`, and the `origin_column` of each column.
        """
        stored_names = self._stored_names(columns)
        rows = self._read_part(part, {*stored_names, *(where.needs(self.columns) if where else ())})
        chosen = rows.select(stored_names).rename_columns(columns)
        if LABEL in columns:
            labels = nfc_column(pa.chunked_array(converted(chosen[LABEL].combine_chunks(), pa.string())))
            chosen = with_columns(chosen, label=labels)
        if where is None or len(meeting := where(rows)) == len(rows):
            return chosen
        return chosen.take(meeting)

    def read_version(self, part: Part, columns: Sequence[str]) -> pa.Table:
        """As `read`, for those who go by row numbers."""
        with part.unchanged():
            return self.read(part.uri, columns)

    def read_work(self, file: str, columns: Collection[str]) -> pa.Table:
        """The keys of a part or of a file of departed rows, with those columns and their origins."""
        if file in self.departed:
            rows = unpacked(_read(self.root, file, [*KEYS, DEPARTURE, *columns]))
            return self._as_of_snapshot(rows, sheet_of(file), columns, self.log.later())
        return self._read_part(file, {*KEYS, *columns})

    def version(self, part: Part, columns: Sequence[str]) -> Hashable:
        """A value that changes whenever those columns of the part may have."""
        names = {column_behind(name) for name in self._stored_names(columns)}
        others = sorted(names.difference(PART_COLUMNS))
        changes = tuple(self.log.affecting(sheet_of(part.uri), names))
        inbox = tuple(self.inbox.files) if LABEL in names else ()
        sidecar = self.sidecars.get(metadata_file(part.uri)) if others else None
        return part, changes, inbox, sidecar, tuple(map(self.type_of, others))

    def scan(
        self, columns: Sequence[str], where: "str | Condition | None" = None, progress: Progress | None = None
    ) -> Iterator[pa.Table]:
        """The rows of each part that has any, while the next is being read."""
        condition = condition_of(where) if isinstance(where, str) else where

        def read(part: str) -> pa.Table:
            is_void = condition and not len(self.read(part, ["size"], condition))  # which spares reading its vectors
            return pa.table({}) if is_void else self.read(part, columns, condition)

        with ThreadPoolExecutor(1, "scan") as reader:
            reads = (reader.submit(read, part) for part in self.parts)
            current = next(reads, None)
            for done in range(1, len(self.parts) + 1):
                assert current
                table = current.result()
                current = next(reads, None)
                if len(table):
                    yield table
                if progress:
                    progress(done, len(self.parts))

    def labels(self) -> list[str]:
        """Every label that some image has."""
        return sorted({label for rows in self.scan([LABEL]) for label in rows[LABEL].unique().drop_null().to_pylist()})

    def no_image(self, where: str | None = None) -> EmbedstoreError:
        reason = "Run encode-images first." if where is None else f"None meets --where {where!r}."
        return EmbedstoreError(f"{self.root} holds no image to answer for. {reason}")

    def _stored_names(self, columns: Sequence[str]) -> list[str]:
        renames = {LABEL: self.question, "origin": origin_column(self.question)}
        return [renames.get(name, name) for name in columns]

    def _read_part(self, part: str, wanted: set[str]) -> pa.Table:
        """At least those columns, under the names that they are stored by."""
        of_regions = wanted & {"regions", "has_regions"}
        names = {column_behind(name) for name in wanted} - of_regions
        of_sidecar = names.difference(PART_COLUMNS)
        changeable = of_sidecar | (names & {LABEL})
        sheet = sheet_of(part)

        keys = {"uri"} if of_sidecar else set()
        if of_regions or self.log.affecting(sheet, changeable) or (LABEL in names and self.inbox.files):
            keys = set(KEYS)
        for attempt in range(3):
            rows = unpacked(_read(self.root, part, [name for name in PART_COLUMNS if name in names | keys]))
            is_whole = True
            if of_sidecar:
                rows, is_whole = self._with_sidecar(part, rows, of_sidecar)
            later = [change for change in self.log.later() if change.affects(sheet, changeable)] if changeable else []
            if later and keys != set(KEYS):
                keys = set(KEYS)
            elif is_whole or attempt:  # otherwise a writer has moved a row between the two reads
                break

        space, _ = read_footer(rows.schema, "store", part)
        self.space.require(space, ours=self.root, theirs=part, fix=f"Run: embedstore verify {self.root}")
        if of_regions:
            rows = with_columns(rows, **self._read_regions(part, rows, of_regions))
        if LABEL in names:
            rows = with_columns(rows, label=nfc_column(rows[LABEL]))
            if self.inbox.files:
                rows = self.inbox.applied(rows)
        return self._as_of_snapshot(rows, sheet, changeable, later)

    def _as_of_snapshot(self, rows: pa.Table, sheet: str, columns: Collection[str], later: list[Change]) -> pa.Table:
        """Rows as they were just read, with those columns as this snapshot has them."""
        for change in self.log.affecting(sheet, columns):
            rows = change.applied(rows, sheet, columns)
        for change in reversed(later):
            rows = change.applied(rows, sheet, columns, backward=True)
        for name in columns:
            cells, kind = Cells.of(rows, name), self.type_of(name)
            try:
                cells = cells.as_type(kind)
            except pa.ArrowException:  # a source has brought the column, or another type of it, since the snapshot
                cells = Cells.empty(len(rows), kind)
            rows = cells.put_into(rows, name)
        return rows

    def _with_sidecar(self, part: str, rows: pa.Table, names: set[str]) -> tuple[pa.Table, bool]:
        """The rows with those of these columns that the part's file in `metadata/` has, and whether it had each row."""
        file = metadata_file(part)
        if file not in self.sidecars:
            return rows, True
        table = _read(self.root, file, ["uri", *names])
        if work_columns(table.column_names):
            table = unpacked(legacy.with_origins_footer(table, self.root))
        table = aligned(table, rows["uri"])
        columns = {name: table[name] for name in table.column_names if name != "uri"}
        return with_columns(rows, **columns), not table["uri"].null_count

    def _read_regions(self, part: str, rows: pa.Table, names: set[str]) -> dict[str, pa.ChunkedArray]:
        schema = pa.schema({"content_hash": pa.string()} | ({"regions": pa.binary()} if "regions" in names else {}))
        has_file = any(each.uri == part for each in self.regions.values())
        table = _read(self.root, regions_file(part), schema.names) if has_file else schema.empty_table()
        table = conformed(aligned(table, rows["content_hash"], "content_hash"), schema)
        return {name: table[name] if name == "regions" else table["content_hash"].is_valid() for name in names}


def condition_of(where: str | None, answers: str | None = None) -> "Condition | None":
    if where is None:
        return None
    from embedstore.formats.store.conditions import Condition  # DuckDB takes a while to import

    return Condition(where, answers)


@lru_cache(8)
def _column_types(root: str, sidecars: tuple[Part, ...]) -> dict[str, pa.DataType]:
    """Each column's type over all the files, which may differ where several sources have brought it."""
    kinds: dict[str, set[pa.DataType]] = defaultdict(set)
    for file in sidecars:
        for field in _schema(root, file):
            kinds[field.name].add(field.type)
    kinds.pop("uri", None)
    types = {name: common_type(each) for name, each in kinds.items()}
    for name in types:
        if len(kinds[name] - {pa.null()}) > 1 and types[name] != pa.string():
            tables = (_read(root, file.uri, [name]) for file in sidecars)
            types[name] = exact_type(table[name] for table in tables if table.num_columns)
    return types


@lru_cache(1 << 14)
def _schema(root: str, file: Part) -> pa.Schema:
    _read(root, file.uri, [])  # which says what is wrong with it
    with open_parquet(file.uri) as opened:
        return opened.schema_arrow


def _listed(root: str, folder: str) -> tuple[Part, ...]:
    entries = storage_for(root).files_in(f"{root}/{folder}")
    return tuple(Part(*entry) for entry in entries if entry[0].endswith(".parquet"))


def _read(root: str, part: str, columns: Sequence[str] | None) -> pa.Table:
    return read_parquet(part, columns, fix=f"Run: embedstore verify {root}")
