"""Reads a store. That needs no lock: each part is whole at every moment, and no row moves between parts.

A `Snapshot` sees the labels and columns of one moment. It applies the changes that are not yet folded into the files,
and reverts any later ones. So every change is seen whole or not at all, however long the reading takes.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

import pyarrow as pa

from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.footer import Space, read_footer
from embedstore.formats.legacy import store as legacy
from embedstore.formats.store.change import KEYS
from embedstore.formats.store.column_types import column_types
from embedstore.formats.store.extras import LAYERS, REGIONS, Extra
from embedstore.formats.store.files import (
    Part,
    PartChanged,
    list_parts,
    metadata_file,
    parquet_files,
    read_store_file,
    sheet_of,
    sidecar_file,
)
from embedstore.formats.store.fragments import COLUMN_OF_KIND, FILE_URI, Kind, derived_column
from embedstore.formats.store.history import Log, State
from embedstore.formats.store.labels import LABEL, column_behind, origin_column
from embedstore.formats.store.metadata import (
    ADDED,
    EXIF,
    FRAME_SECONDS,
    PERCEPTUAL_HASH,
    RECORDED,
    UPDATED,
    question_name,
)
from embedstore.formats.store.part_reader import read_departed, read_part
from embedstore.formats.store.rows import PART_COLUMNS, nfc_column
from embedstore.formats.store.value_types import converted
from embedstore.storage.locations import Location, absolute
from embedstore.vectors import with_columns

if TYPE_CHECKING:
    from embedstore.formats.store.conditions import Condition

__all__ = ["Part", "PartChanged", "Progress", "Snapshot", "condition_of", "parquet_files"]

Progress = Callable[[int, int], None]  # done, total
Result = TypeVar("Result")

MAX_ATTEMPTS = 50  # a piece of work is given up once writers have interrupted it this often


@dataclass(frozen=True)
class Snapshot:
    """A snapshot of a store, for reading."""

    root: str
    space: Space
    files: tuple[Part, ...]  # the parts, as they were when it was opened
    sidecars: dict[str, Part]  # the files of `metadata/`, by uri
    log: Log
    inbox: legacy.Inbox
    question: str = LABEL  # the column that is read as `label`
    fragment_kinds: tuple[str, ...] = ()  # the kinds of fragment that it has been given

    @classmethod
    def find(cls, location: Location) -> "Snapshot | None":
        """Opens the store at a location, or returns None if there is none."""
        root = absolute(location)
        parts = parquet_files(f"{root}/embeddings")
        if not parts:
            return None
        last_part = parts[-1]  # new rows go there, so it knows where the model was last seen
        space, _ = read_footer(read_store_file(root, last_part, []).schema, "store", last_part)
        return cls.snapshot(root, space)

    @classmethod
    def open(cls, location: Location) -> "Snapshot":
        """Opens a store that must exist."""
        if store := cls.find(location):
            return store
        raise EmbedstoreError(f"{location} is not a store: it has no embeddings/*.parquet. Run encode-images first.")

    @classmethod
    def snapshot(cls, root: str, space: Space, question: str = LABEL) -> "Snapshot":
        """Takes a snapshot of a store whose space is known."""
        # In this order, each listed file shows all that was folded before, and nothing that is newer than the log.
        inbox = legacy.Inbox(root)
        state = State.read(root)
        files = list_parts(f"{root}/embeddings")
        sidecars = {file.uri: file for file in list_parts(f"{root}/metadata")}
        log = Log(root, state.folded)
        return cls(root, space, files, sidecars, log, inbox, question, tuple(state.fragment_kinds))

    def now(self) -> "Snapshot":
        """Takes a fresh snapshot."""
        return self.snapshot(self.root, self.space, self.question)

    def asking(self, question: str) -> "Snapshot":
        """Returns this snapshot with a question's column as `label` and `origin`. A `where` sees the real ones."""
        if question == LABEL:
            return replace(self, question=LABEL)
        return replace(self, question=question_name(question, self.user_columns, self.fragment_columns))

    def retrying(self, work: Callable[["Snapshot"], Result]) -> Result:
        """Does work that relies on row numbers, and does it again on a fresh snapshot if a writer replaces a part."""
        store = self
        for _ in range(MAX_ATTEMPTS):
            with suppress(PartChanged):
                return work(store)
            store = store.now()
        raise EmbedstoreError(f"{self.root} changes faster than it can be read. Try again when it is quiet.")

    @cached_property
    def parts(self) -> list[str]:
        """The uri of each part."""
        return [file.uri for file in self.files]

    @cached_property
    def departed(self) -> list[str]:
        """The uri of each file in `departed/`."""
        return parquet_files(f"{self.root}/departed")

    def extra_files(self, extra: Extra) -> dict[str, Part]:
        """Returns the files that hold one kind of extra vectors, by uri. They are listed when first asked for."""
        if extra not in self._extra_files:
            self._extra_files[extra] = {file.uri: file for file in list_parts(f"{self.root}/{extra.folder}")}
        return self._extra_files[extra]

    @cached_property
    def _extra_files(self) -> dict[Extra, dict[str, Part]]:
        return {}

    @property
    def has_layers(self) -> bool:
        """Whether the store keeps layer vectors. Any of its rows may still lack one."""
        return bool(self.extra_files(LAYERS))

    @cached_property
    def regions(self) -> dict[Part, Part]:
        """Each file of `regions/`, with the part that it belongs to."""
        files = self.extra_files(REGIONS)
        if not files:
            return {}
        owners = {sidecar_file(part.uri, REGIONS.folder): part for part in self.files}
        return {file: owners[uri] for uri, file in files.items() if uri in owners}

    @cached_property
    def searched(self) -> list[Part]:
        """Every file that holds vectors."""
        return [*self.files, *self.regions]

    @cached_property
    def columns(self) -> list[str]:
        """The names of all columns: those of the parts, the recorded and derived ones, and the user's."""
        frame_columns = [FRAME_SECONDS.name] if Kind.FRAMES in self.fragment_kinds else []
        return [
            *PART_COLUMNS,
            ADDED.name,
            UPDATED.name,
            *EXIF.names,
            *frame_columns,
            *self.derived_columns,
            *self.user_columns,
        ]

    @cached_property
    def derived_columns(self) -> list[str]:
        """The columns that follow from a row's uri: `file_uri`, and `time` and `page` if the store has such rows.

        A user's column that has one of these names hides it.
        """
        names = [FILE_URI, *(name for kind, name in COLUMN_OF_KIND.items() if kind in self.fragment_kinds)]
        taken = {name.lower() for name in self.user_columns}
        return [name for name in names if name not in taken]

    @property
    def fragment_columns(self) -> list[str]:
        """The derived columns that answers and hits carry. There are none unless the store has fragments."""
        return self.derived_columns if self.fragment_kinds else []

    @cached_property
    def metadata(self) -> pa.Schema:
        """The columns of `metadata/`, as of this snapshot."""
        types = dict(column_types(self.root, tuple(self.sidecars.values())))
        for change in self.log.pending:
            types |= {name: sides.after for name, sides in change.types.items() if sides.differ}
        for change in reversed(self.log.later()):
            types |= {name: sides.before for name, sides in change.types.items() if sides.differ}
        types.pop(PERCEPTUAL_HASH.name, None)  # which answers and hits do not carry
        return pa.schema({name: kind for name, kind in types.items() if kind != pa.null()})

    @property
    def user_columns(self) -> list[str]:
        """The columns of `metadata/` that encode-images did not record itself."""
        return [name for name in self.metadata.names if name not in RECORDED.names]

    def type_of(self, column: str) -> pa.DataType:
        """Returns the type of `label` or of a column of `metadata/`. It is the null type if there is no such column."""
        if column == LABEL:
            return pa.string()
        if column in RECORDED.names:
            return RECORDED.field(column).type
        if column in self.metadata.names:
            return self.metadata.field(column).type
        return pa.null()

    def column(self, name: str) -> str:
        """Returns a column's name as the store spells it."""
        for column in self.columns:
            if column.lower() == name.lower() and column != "embedding":
                return column
        known = a_few([*self.user_columns, *self.fragment_columns, ADDED.name, UPDATED.name, *EXIF.names], 12)
        raise EmbedstoreError(f"{self.root} has no column {name!r}. It has {known}. `attach` adds others.")

    def read(self, part: str, columns: Sequence[str], where: "Condition | None" = None) -> pa.Table:
        """Reads the rows of one part that meet the condition.

        Besides the store's `columns`, there are the `origin_column` of each, and the two columns of each `Extra`.
        """
        stored_names = self._stored_names(columns)
        wanted = set(stored_names)
        if where is not None:
            wanted.update(where.needs(self.columns))
        may_be_derived = (wanted - {self.question}) & {FILE_URI, *COLUMN_OF_KIND.values()}
        derived = may_be_derived.intersection(self.derived_columns) if may_be_derived else set()
        if derived:
            wanted = (wanted - derived) | {"uri", "version"}
        rows = read_part(self, part, wanted)
        if derived:
            rows = with_columns(rows, **{name: derived_column(rows, name) for name in derived})

        selected = rows.select(stored_names).rename_columns(columns)
        if LABEL in columns:  # a question's column may be of any type, but labels are text
            labels = converted(selected[LABEL].combine_chunks(), pa.string())
            selected = with_columns(selected, label=nfc_column(pa.chunked_array(labels)))
        if where is None:
            return selected
        row_numbers = where(rows)
        return selected if len(row_numbers) == len(rows) else selected.take(row_numbers)

    def read_version(self, part: Part, columns: Sequence[str]) -> pa.Table:
        """Reads a part for a caller that relies on row numbers. Raises PartChanged if it has been replaced."""
        with part.unchanged():
            return self.read(part.uri, columns)

    def read_work(self, file: str, columns: Collection[str]) -> pa.Table:
        """Reads the keys of a part or of a file of departed rows, with these columns and their origins."""
        if file in self.departed:
            return read_departed(self, file, columns)
        return read_part(self, file, {*KEYS, *columns})

    def version(self, part: Part, columns: Sequence[str]) -> Hashable:
        """Returns a value that changes whenever these columns of the part may have changed."""
        names = {column_behind(name) for name in self._stored_names(columns)}
        sidecar_columns = sorted(names.difference(PART_COLUMNS))
        changes = tuple(self.log.affecting(sheet_of(part.uri), names))
        inbox = tuple(self.inbox.files) if LABEL in names else ()
        sidecar = self.sidecars.get(metadata_file(part.uri)) if sidecar_columns else None
        types = tuple(self.type_of(name) for name in sidecar_columns)
        return part, changes, inbox, sidecar, types

    def scan(
        self, columns: Sequence[str], where: "str | Condition | None" = None, progress: Progress | None = None
    ) -> Iterator[pa.Table]:
        """Yields the rows of each part that has any, while a thread reads the next part."""
        condition = condition_of(where) if isinstance(where, str) else where

        def read(part: str) -> pa.Table:
            # Trying the condition on a small column first spares reading the vectors of a part where no row meets it.
            if condition and len(self.read(part, ["size"], condition)) == 0:
                return pa.table({})
            return self.read(part, columns, condition)

        with ThreadPoolExecutor(1, "scan") as thread:
            reads = (thread.submit(read, part) for part in self.parts)  # lazy, so only one part is read ahead
            next_read = next(reads, None)
            for done in range(1, len(self.parts) + 1):
                assert next_read
                table = next_read.result()
                next_read = next(reads, None)
                if len(table):
                    yield table
                if progress:
                    progress(done, len(self.parts))

    def labels(self) -> list[str]:
        """Returns every label that some image has, sorted."""
        labels: set[str] = set()
        for rows in self.scan([LABEL]):
            labels.update(rows[LABEL].unique().drop_null().to_pylist())
        return sorted(labels)

    def no_image(self, where: str | None = None) -> EmbedstoreError:
        """Returns the error for a scan that found no row."""
        reason = "Run encode-images first." if where is None else f"None meets --where {where!r}."
        return EmbedstoreError(f"{self.root} holds no image to answer for. {reason}")

    def _stored_names(self, columns: Sequence[str]) -> list[str]:
        """Translates `label` and `origin` into the columns of the snapshot's question."""
        renames = {LABEL: self.question, "origin": origin_column(self.question)}
        return [renames.get(name, name) for name in columns]


def condition_of(where: str | None, answers: str | None = None) -> "Condition | None":
    """Returns the condition for a --where, if there is one. `answers` is a file whose columns it may use too."""
    if where is None:
        return None
    from embedstore.formats.store.conditions import Condition  # DuckDB takes a while to import

    return Condition(where, answers)
