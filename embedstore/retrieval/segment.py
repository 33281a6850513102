"""A segment of the search index: the codes of up to a million rows, from some parts.

It is never changed. It holds for a part for as long as that has the same vectors in the same order, whatever its
labels, names and times. `NAME.faiss` holds the codes. `NAME.arrow` says what they are of, and is written last.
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
from embedstore.formats.store.reader import Part, Store
from embedstore.formats.store.regions import is_regions, records_of, vectors_in
from embedstore.retrieval.parquet_pages import local_copy
from embedstore.storage.cache import Cache, cache_path
from embedstore.storage.locations import storage_for
from embedstore.tables.parquet import read_parquet
from embedstore.vectors import Indices, Vectors, from_column

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SearchParams:
    """What a top 10 takes, and the recall that it gave on queries that were not used to choose it."""

    probes: int
    candidates: int
    recall: float = 1.0


@dataclass(eq=False)
class Segment:
    parts: list[Part]  # as they were. While a part is still that file, its digest need not be computed.
    digests: list[str]
    starts: Indices  # [parts + 1] the first row of each part
    efforts: dict[str, SearchParams] = field(default_factory=dict)  # for "text" and for "image" queries
    name: str = ""  # its uri, without a suffix
    codes_file: Part | None = None

    def __len__(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def codes(self) -> Any:
        """A FAISS index, or None if the rows are so few that all are candidates."""
        try:
            return self.codes_file and faiss.read_index(local_copy(self.codes_file))
        except (OSError, RuntimeError) as error:
            raise Unusable(f"{self.name}.faiss", error) from error

    @cached_property
    def lists(self) -> Any:
        """The inverted lists within `codes`, which take queries that are multiplied by `rotation`."""
        return faiss.extract_index_ivf(self.codes)

    @cached_property
    def rotation(self) -> Vectors:
        matrix = faiss.vector_to_array(faiss.downcast_VectorTransform(self.codes.chain.at(0)).A)
        return np.asarray(matrix).reshape(self.codes.d, -1)

    def write(self, name: str, store: Store) -> None:
        storage = storage_for(name)
        if self.codes is not None:
            with storage.writing(f"{name}.faiss") as file:
                faiss.write_index(self.codes, faiss.PyCallbackIOWriter(file.write))
        about = {
            "parts": [
                (part.uri.removeprefix(f"{store.root}/").removeprefix("embeddings/"), *part[1:]) for part in self.parts
            ],
            "digests": self.digests,
            "codes_bytes": 0 if self.codes is None else storage.stat(f"{name}.faiss")[1],
            "starts": self.starts.tolist(),
            "efforts": {kind: asdict(effort) for kind, effort in self.efforts.items()},
        }
        with storage.writing(f"{name}.arrow") as file:
            pa.ipc.new_file(file, pa.schema([], write_footer("search", store.space, segment=json.dumps(about)))).close()

    @classmethod
    def read(cls, file: Part, codes_file: Part | None, store: Store) -> "Segment":
        try:
            space, footer = read_footer(pa.ipc.open_file(pa.memory_map(local_copy(file))).schema, "search", file.uri)
            store.space.require(space, ours=store.root, theirs=file.uri, fix="")
            about = json.loads(footer["segment"])
            if about["codes_bytes"] != (codes_file.size if codes_file else 0):
                raise FileNotFoundError("its codes are missing, or cut short")
        except (OSError, ValueError, EmbedstoreError) as error:
            raise Unusable(file.uri, error) from error
        parts = [
            Part(f"{store.root}/{'embeddings/' * ('/' not in name)}{name}", *rest) for name, *rest in about["parts"]
        ]
        digests, starts = about.get("digests", [""] * len(parts)), np.array(about["starts"])
        efforts = {kind: SearchParams(**effort) for kind, effort in about["efforts"].items()}
        return cls(parts, digests, starts, efforts, file.uri.removesuffix(".arrow"), codes_file)


def digest_of(vectors: Vectors) -> str:
    return hashlib.sha256(vectors.data).hexdigest()


def vectors_of(store: Store, part: Part) -> Vectors:
    """Of a part, or of a file of regions."""
    if is_regions(part.uri):
        with part.unchanged():
            column = read_parquet(part.uri, ["regions"], fix=f"Run: embedstore verify {store.root}")[0]
        return vectors_in(records_of(column, store.space.dimension)).reshape(-1, store.space.dimension)
    return from_column(store.read_version(part, ["embedding"])["embedding"])


def dots(rows: Vectors, query: Vectors) -> Vectors:
    """`rows @ query` without waking BLAS's threads, which would then spin on the cores that FAISS needs."""
    return np.asarray(np.einsum("rd,d->r", rows, query))


class Unusable(Exception):
    """The index is derived, so a file of it that is damaged, or has just been deleted, only makes a search slower."""

    def __init__(self, file: str, error: Exception) -> None:
        super().__init__(f"Going on without {file} ({first_line(error).rstrip('.')}). Run build-search again.")
        self.name = file.rpartition(".")[0]


def index_folders(store: Store) -> list[str]:
    """The second is for a store that cannot be written to."""
    return [f"{store.root}/search", str(cache_path("search", store.root))]


Assignment = dict[Segment, dict[int, Part]]  # by their positions in a segment, the parts that it still holds for


class Segments:
    """Those that are on disk. Each is read once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._folders = index_folders(store)
        self._read: dict[str, Segment | None] = {}
        self._digest = functools.lru_cache(1 << 14)(self._digest_of)

    def assign(self, store: Store) -> Assignment:
        """Each part goes to the newest segment that holds for it."""
        left, assigned = {part.uri: part for part in store.searched}, Assignment()
        for segment in self._current():
            for n, (old, digest) in enumerate(zip(segment.parts, segment.digests, strict=True)):
                if (part := left.get(old.uri)) and (part == old or (digest and digest == self._digest(part))):
                    assigned.setdefault(segment, {})[n] = left.pop(old.uri)
        return assigned

    def give_up(self, error: Unusable) -> None:
        log.warning("%s", error)
        self._read[error.name] = None

    def _digest_of(self, part: Part) -> str:
        if not (known := (cache := Cache("parts")).get([key := json.dumps(part)])):
            cache.put(known := {key: digest_of(vectors_of(self._store, part)).encode()})
        return known[key].decode()

    def _current(self) -> list[Segment]:
        files = {e[0]: Part(*e) for each in self._folders for e in storage_for(each).files_in(each)}
        names = {uri.removesuffix(".arrow") for uri in files if uri.endswith(".arrow")}
        for name in names - self._read.keys():
            try:
                self._read[name] = Segment.read(files[f"{name}.arrow"], files.get(f"{name}.faiss"), self._store)
            except Unusable as error:
                self.give_up(error)
        for name in self._read.keys() - names:
            del self._read[name]
            for suffix in ("arrow", "faiss"):
                shutil.rmtree(cache_path("copies", f"{name}.{suffix}"), ignore_errors=True)
        newest_first = sorted(names, key=lambda name: name.rpartition("/")[2], reverse=True)
        return [segment for name in newest_first if (segment := self._read[name]) is not None]
