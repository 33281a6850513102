"""The one way to read a store. It needs no lock: each part is whole at every moment, and no row moves between parts."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa

from embedstore.errors import EmbedstoreError, a_few
from embedstore.files.locations import Location, absolute, storage_for
from embedstore.files.parquet import open_parquet, read_parquet
from embedstore.formats.footer import Space, read_footer
from embedstore.formats.store.inbox import Inbox, corrected
from embedstore.formats.store.labels import with_origins
from embedstore.formats.store.metadata import RECORDED, aligned, common_schema, conformed
from embedstore.formats.store.regions import regions_file
from embedstore.formats.store.rows import embeddings_schema, nfc_column
from embedstore.vectors import with_columns

if TYPE_CHECKING:
    from embedstore.formats.store.conditions import Condition

Progress = Callable[[int, int], None]  # done, total


def parquet_files(folder: str) -> list[str]:
    return [uri for uri, _, _ in storage_for(folder).files_in(folder) if uri.endswith(".parquet")]


def metadata_file(part: str) -> str:
    return "/metadata/".join(part.rsplit("/embeddings/", 1))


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
    """A writer replaced the part while it was in use. Whoever was using it starts again from a fresh listing."""


@dataclass(frozen=True)
class Store:
    root: str
    space: Space
    files: tuple[Part, ...]  # the parts, as they were when it was opened
    inbox: Inbox

    @classmethod
    def find(cls, location: Location) -> "Store | None":
        inbox = Inbox(root := absolute(location))
        if not (files := _listed(root)):
            return None
        # The last part is the one that new rows go to, so it knows where the model was last seen.
        space, _ = read_footer(_read(root, files[-1].uri, []).schema, "store", files[-1].uri)
        return cls(root, space, files, inbox)

    @classmethod
    def open(cls, location: Location) -> "Store":
        if store := cls.find(location):
            return store
        raise EmbedstoreError(f"{location} is not a store: it has no embeddings/*.parquet. Run encode-images first.")

    def now(self) -> "Store":
        """With the labels and the parts that have come since it was opened."""
        return replace(self, inbox=Inbox(self.root), files=_listed(self.root))

    @cached_property
    def parts(self) -> list[str]:
        return [each.uri for each in self.files]

    @cached_property
    def columns(self) -> list[str]:
        return [*embeddings_schema(self.space).names, *dict.fromkeys([*RECORDED.names, *self.metadata.names])]

    @cached_property
    def metadata(self) -> pa.Schema:
        """The columns that some file beside a part has."""
        return common_schema(
            [field for field in _schema(self.root, file) if field.name != "uri"] for file in self._beside.values()
        )

    @property
    def users_columns(self) -> list[str]:
        return [name for name in self.metadata.names if name not in RECORDED.names]

    def column(self, name: str) -> str:
        """As the store spells it."""
        if not (found := [each for each in self.columns if each.lower() == name.lower() and each != "embedding"]):
            known = a_few([*self.users_columns, *RECORDED.names], 12)
            raise EmbedstoreError(f"{self.root} has no column {name!r}. It has {known}. `attach` adds others.")
        return found[0]

    @cached_property
    def _beside(self) -> dict[str, Part]:
        return {file.uri: file for file in _listed(self.root, "metadata")}

    @cached_property
    def regions(self) -> dict[Part, Part]:
        """Each file of regions, with its part."""
        parts = {regions_file(part.uri): part for part in self.files}
        return {file: parts[file.uri] for file in _listed(self.root, "regions") if file.uri in parts}

    @cached_property
    def searched(self) -> list[Part]:
        """Every file that holds vectors."""
        return [*self.files, *self.regions]

    def read(self, part: str, columns: Sequence[str], where: "Condition | None" = None) -> pa.Table:
        """One part's rows, with the labels of the inbox. Besides the store's `columns` there are `origin`,
        `regions` and `has_regions`."""
        own = embeddings_schema(self.space).names
        wanted = {*columns, *(where.needs(self.columns) if where else ())}
        if has_labels := bool(wanted & {"label", "origin"}):
            wanted |= {"label", "uri"} if self.inbox else {"label"}
        if of_regions := wanted & {"regions", "has_regions"}:
            wanted.add("content_hash")
        if others := wanted - {*own, "origin", *of_regions}:
            wanted.add("uri")
        for _ in range(3):  # a writer may move a row between the two reads
            rows = _read(self.root, part, [name for name in own if name in wanted])
            beside = self._read_beside(part, rows["uri"], others) if others else {}
            if not beside or not beside.pop("uri").null_count or metadata_file(part) not in self._beside:
                break
        rows = with_columns(rows, **beside, **(self._read_regions(part, rows, of_regions) if of_regions else {}))
        space, _ = read_footer(rows.schema, "store", part)
        self.space.require(space, ours=self.root, theirs=part, fix=f"Run: embedstore verify {self.root}")
        if has_labels:
            rows = corrected(with_origins(with_columns(rows, label=nfc_column(rows["label"]))), self.inbox)
        chosen = rows.select(columns)
        return chosen if where is None or len(meeting := where(rows)) == len(rows) else chosen.take(meeting)

    def version(self, part: Part, columns: Sequence[str]) -> Hashable:
        """It changes whenever those columns of the part may have."""
        kinds = tuple(self.metadata.field(name).type for name in columns if name in self.metadata.names)
        return (
            part,
            tuple(self.inbox.files if "label" in columns else ()),
            kinds and (kinds, self._beside.get(metadata_file(part.uri))),
        )

    def read_version(self, part: Part, columns: Sequence[str]) -> pa.Table:
        """For those who go by row numbers."""
        with part.unchanged():
            return self.read(part.uri, columns)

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
                table, current = current.result(), next(reads, None)
                yield from [table] * bool(len(table))
                if progress:
                    progress(done, len(self.parts))

    def _read_beside(self, part: str, uris: pa.ChunkedArray, names: set[str]) -> dict[str, pa.ChunkedArray]:
        schema = pa.schema(
            [("uri", pa.string()), *(f for f in common_schema([RECORDED, self.metadata]) if f.name in names)]
        )
        has_file = (file := metadata_file(part)) in self._beside
        table = conformed(
            aligned(_read(self.root, file, schema.names) if has_file else schema.empty_table(), uris), schema
        )
        return dict(zip(schema.names, table.columns, strict=True))

    def _read_regions(self, part: str, rows: pa.Table, names: set[str]) -> dict[str, pa.ChunkedArray]:
        schema = pa.schema([("content_hash", pa.string()), *[("regions", pa.binary())] * ("regions" in names)])
        has_file = any(each.uri == part for each in self.regions.values())
        table = _read(self.root, regions_file(part), schema.names) if has_file else schema.empty_table()
        table = conformed(aligned(table, rows["content_hash"], "content_hash"), schema)
        return {x: table[x] if x == "regions" else table["content_hash"].is_valid() for x in names}

    def no_image(self, where: str | None = None) -> EmbedstoreError:
        reason = "Run encode-images first." if where is None else f"None meets --where {where!r}."
        return EmbedstoreError(f"{self.root} holds no image to answer for. {reason}")


def condition_of(where: str | None, answers: str | None = None) -> "Condition | None":
    if where is None:
        return None
    from embedstore.formats.store.conditions import Condition  # DuckDB takes a while to import

    return Condition(where, answers)


@lru_cache(1 << 14)
def _schema(root: str, file: Part) -> pa.Schema:
    _read(root, file.uri, [])  # which says what is wrong with it
    with open_parquet(file.uri) as opened:
        return opened.schema_arrow


def _listed(root: str, folder: str = "embeddings") -> tuple[Part, ...]:
    entries = storage_for(root).files_in(f"{root}/{folder}")
    return tuple(Part(*entry) for entry in entries if entry[0].endswith(".parquet"))


def _read(root: str, part: str, columns: Sequence[str] | None) -> pa.Table:
    return read_parquet(part, columns, fix=f"Run: embedstore verify {root}")
