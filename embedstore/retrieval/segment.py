"""Reads and writes the segments of the search index. Each holds the codes of up to a million rows, from some parts.

A segment is never changed. It covers a part for as long as that has the same vectors in the same order, whatever its
labels, names and times. `NAME.faiss` holds the codes. `NAME.arrow` says which parts they are of, and is written last.
"""

import functools
import hashlib
import json
import logging
import shutil
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from embedstore.errors import EmbedstoreError, first_line
from embedstore.faiss_library import faiss
from embedstore.formats.footer import read_footer, write_footer
from embedstore.formats.store.reader import Part, Snapshot
from embedstore.formats.store.regions import is_regions, records_of, vectors_in
from embedstore.retrieval.parquet_pages import local_copy
from embedstore.storage.cache import Cache, cache_path
from embedstore.storage.locations import storage_for
from embedstore.tables.parquet import read_parquet
from embedstore.vectors import Indices, Vectors, from_column

log = logging.getLogger(__name__)

TUNED_K = 10  # Search parameters are tuned, and recall is measured, for this many hits.


@dataclass(frozen=True)
class SearchParams:
    """The work that a top 10 takes, and the recall that it gave on queries that were not used to choose it."""

    probes: int  # the inverted lists to look in
    candidates: int  # the rows to fetch from them
    recall: float = 1.0


@dataclass(eq=False)
class Segment:
    """The compressed vectors of some parts. Its rows are those of the parts, one after another."""

    parts: list[Part]  # as they were. While a part is still that file, its digest need not be computed.
    digests: list[str]
    starts: Indices  # [parts + 1] the first row of each part
    search_params: dict[str, SearchParams] = field(default_factory=dict)  # for "text" and for "image" queries
    name: str = ""  # its uri, without a suffix
    codes_file: Part | None = None

    def __len__(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def codes(self) -> Any:
        """The FAISS index, or None if the rows are so few that all are candidates."""
        if self.codes_file is None:
            return None
        try:
            return faiss.read_index(local_copy(self.codes_file))
        except (OSError, RuntimeError) as error:
            raise UnusableSegment(f"{self.name}.faiss", error) from error

    @cached_property
    def lists(self) -> Any:
        """The inverted lists within `codes`. A query for them must first be multiplied by `rotation`."""
        return faiss.extract_index_ivf(self.codes)

    @cached_property
    def rotation(self) -> Vectors:
        """The matrix [dim, dim] that was applied to the vectors before they were compressed."""
        transform = faiss.downcast_VectorTransform(self.codes.chain.at(0))
        return np.asarray(faiss.vector_to_array(transform.A)).reshape(self.codes.d, -1)

    def write(self, name: str, store: Snapshot) -> None:
        """Writes NAME.faiss, if there are codes, and then NAME.arrow, which commits the segment."""
        storage = storage_for(name)
        codes_bytes = 0
        if self.codes is not None:
            with storage.writing(f"{name}.faiss") as file:
                faiss.write_index(self.codes, faiss.PyCallbackIOWriter(file.write))
            _, codes_bytes, _ = storage.stat(f"{name}.faiss")
        description = {
            "parts": [(_short_name(part.uri, store), part.size, part.version) for part in self.parts],
            "digests": self.digests,
            "codes_bytes": codes_bytes,
            "starts": self.starts.tolist(),
            "efforts": {kind: asdict(params) for kind, params in self.search_params.items()},
        }
        footer = write_footer("search", store.space, segment=json.dumps(description))
        with storage.writing(f"{name}.arrow") as file:
            pa.ipc.new_file(file, pa.schema([], footer)).close()

    @classmethod
    def read(cls, file: Part, codes_file: Part | None, store: Snapshot) -> "Segment":
        """Reads a segment's .arrow file. The codes are loaded when they are first used."""
        try:
            schema = pa.ipc.open_file(pa.memory_map(local_copy(file))).schema
            space, footer = read_footer(schema, "search", file.uri)
            store.space.require(space, ours=store.root, theirs=file.uri, fix="")
            description = json.loads(footer["segment"])
            codes_bytes = codes_file.size if codes_file else 0
            if description["codes_bytes"] != codes_bytes:
                raise FileNotFoundError("its codes are missing, or cut short")
        except (OSError, ValueError, EmbedstoreError) as error:
            raise UnusableSegment(file.uri, error) from error

        parts = [Part(_full_uri(name, store), size, version) for name, size, version in description["parts"]]
        return cls(
            parts=parts,
            digests=description.get("digests", [""] * len(parts)),
            starts=np.array(description["starts"]),
            search_params={kind: SearchParams(**params) for kind, params in description["efforts"].items()},
            name=file.uri.removesuffix(".arrow"),
            codes_file=codes_file,
        )


def _short_name(uri: str, store: Snapshot) -> str:
    """Returns the name that a segment records: a part's file name, or another file's path within the store."""
    return uri.removeprefix(f"{store.root}/").removeprefix("embeddings/")


def _full_uri(short_name: str, store: Snapshot) -> str:
    if "/" in short_name:
        return f"{store.root}/{short_name}"
    return f"{store.root}/embeddings/{short_name}"


def digest_of(vectors: Vectors) -> str:
    return hashlib.sha256(vectors.data).hexdigest()


def vectors_of(store: Snapshot, part: Part) -> Vectors:
    """Reads all the vectors of a part, or of a file of regions."""
    if not is_regions(part.uri):
        return from_column(store.read_version(part, ["embedding"])["embedding"])
    with part.unchanged():
        column = read_parquet(part.uri, ["regions"], fix=f"Run: embedstore verify {store.root}")[0]
    dimension = store.space.dimension
    return vectors_in(records_of(column, dimension)).reshape(-1, dimension)


def dot_products(rows: Vectors, query: Vectors) -> Vectors:
    """Returns `rows @ query` without waking BLAS's threads, which would then spin on the cores that FAISS needs."""
    return np.asarray(np.einsum("rd,d->r", rows, query))


class UnusableSegment(Exception):
    """A segment's file is damaged or has just been deleted. Segments are derived, so this only slows a search."""

    def __init__(self, file: str, error: Exception) -> None:
        super().__init__(f"Going on without {file} ({first_line(error).rstrip('.')}). Run build-search again.")
        self.name = file.rpartition(".")[0]


def search_index_folders(store: Snapshot) -> list[str]:
    """Returns the two folders that may hold segments: one in the store, and one in the cache for a read-only store."""
    return [f"{store.root}/search", str(cache_path("search", store.root))]


# For each segment, the parts that it still covers, by their positions in it. These are called its live parts.
Assignment = dict[Segment, dict[int, Part]]


class Segments:
    """The segments of one store that are on disk. Each is read once."""

    def __init__(self, store: Snapshot) -> None:
        self._store = store
        self._folders = search_index_folders(store)
        self._by_name: dict[str, Segment | None] = {}  # None marks an unusable one.
        self._digest = functools.lru_cache(1 << 14)(self._load_digest)

    def assign(self, store: Snapshot) -> Assignment:
        """Gives each part to the newest segment that covers it."""
        unassigned = {part.uri: part for part in store.searched}
        assignment: Assignment = {}
        for segment in self._refresh():
            for position, (recorded, digest) in enumerate(zip(segment.parts, segment.digests, strict=True)):
                part = unassigned.get(recorded.uri)
                if part is None:
                    continue
                if part == recorded or (digest and digest == self._digest(part)):
                    assignment.setdefault(segment, {})[position] = unassigned.pop(recorded.uri)
        return assignment

    def discard(self, error: UnusableSegment) -> None:
        """Warns of an unusable segment, and leaves it out from now on."""
        log.warning("%s", error)
        self._by_name[error.name] = None

    def _load_digest(self, part: Part) -> str:
        """Returns the digest of a part's vectors, from the cache on disk if that has it."""
        cache = Cache("parts")
        key = json.dumps(part)
        if cached := cache.get([key]):
            return cached[key].decode()
        digest = digest_of(vectors_of(self._store, part))
        cache.put({key: digest.encode()})
        return digest

    def _refresh(self) -> list[Segment]:
        """Reads new segments, forgets deleted ones, and returns those that are usable, newest first."""
        files = {}
        for folder in self._folders:
            for uri, size, version in storage_for(folder).files_in(folder):
                files[uri] = Part(uri, size, version)
        names = {uri.removesuffix(".arrow") for uri in files if uri.endswith(".arrow")}

        for name in names - self._by_name.keys():
            try:
                self._by_name[name] = Segment.read(files[f"{name}.arrow"], files.get(f"{name}.faiss"), self._store)
            except UnusableSegment as error:
                self.discard(error)
        for name in self._by_name.keys() - names:
            del self._by_name[name]
            for suffix in ("arrow", "faiss"):
                shutil.rmtree(cache_path("copies", f"{name}.{suffix}"), ignore_errors=True)

        # A segment's file name is the time at which it was written.
        newest_first = sorted(names, key=lambda name: name.rpartition("/")[2], reverse=True)
        segments = [self._by_name[name] for name in newest_first]
        return [segment for segment in segments if segment is not None]
