"""A segment of the search index: the codes and names of up to a million rows, from certain versions of some parts.

It is never changed. When one of its parts is rewritten, those rows are ignored, and the part joins a later segment.
`NAME.faiss` holds the codes. `NAME.arrow` holds the rest, is written last, and so is the commit point.
"""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from embedstore.errors import EmbedstoreError, first_line
from embedstore.files.cache import cache_path
from embedstore.files.locations import storage_for
from embedstore.formats.footer import read_footer, write_footer
from embedstore.formats.store.reader import Part, Store
from embedstore.retrieval.places import NOWHERE, forget_copy, local_copy, read_places
from embedstore.vectors import Indices, Vectors

log = logging.getLogger(__name__)

ROWS = pa.schema(
    [
        ("path", pa.large_string()),
        ("label", pa.large_string()),
        ("uri", pa.large_string()),
        ("place", pa.int64()),  # of its vector in its part
        ("vector", pa.large_binary()),  # only if that is NOWHERE
    ]
)


@dataclass(frozen=True)
class Effort:
    """What a top 10 takes, and the recall that it gave on queries that were not used to choose it."""

    probes: int
    candidates: int
    recall: float = 1.0


@dataclass(eq=False)
class Segment:
    parts: list[Part]
    starts: Indices  # [parts + 1] the first row of each part
    rows: pa.RecordBatch  # ROWS, mapped from disk
    dimension: int
    efforts: dict[str, Effort] = field(default_factory=dict)  # for "text" and for "image" queries
    name: str = ""  # its uri, without a suffix
    codes_file: Part | None = None

    @cached_property
    def codes(self) -> Any:
        """A FAISS index, or None if the rows are so few that all are candidates."""
        import faiss

        try:
            return self.codes_file and faiss.read_index(local_copy(self.codes_file))
        except (OSError, RuntimeError) as error:
            raise Unusable(f"{self.name}.faiss", error) from error

    @cached_property
    def lists(self) -> Any:
        """The inverted lists within `codes`, which take queries that are `rotated`."""
        import faiss

        return faiss.extract_index_ivf(self.codes)

    def rotated(self, query: Vectors) -> Vectors:
        return dots(self._rotation, query)[None]

    @cached_property
    def _rotation(self) -> Vectors:
        import faiss

        matrix = faiss.vector_to_array(faiss.downcast_VectorTransform(self.codes.chain.at(0)).A)
        return np.asarray(matrix).reshape(self.dimension, -1)

    def vectors(self, rows: Indices) -> Vectors:
        out, places = np.empty((len(rows), self.dimension), np.float32), self.rows["place"].to_numpy()[rows]
        parts = np.where(places == NOWHERE, NOWHERE, self.starts.searchsorted(rows, "right") - 1)
        for part in np.unique(parts).tolist():
            which = np.flatnonzero(parts == part)
            if part == NOWHERE:
                held = b"".join(self.rows["vector"].take(rows[which]).to_pylist())
                out[which] = np.frombuffer(held, np.float32).reshape(len(which), -1)
            else:
                read_places(self.parts[part], places[which], out, which)
        return out

    def write(self, name: str, store: Store) -> None:
        import faiss

        storage = storage_for(name)
        if self.codes is not None:
            with storage.writing(f"{name}.faiss") as file:
                faiss.write_index(self.codes, faiss.PyCallbackIOWriter(file.write))
        about = {
            "parts": [(part.uri.rpartition("/")[2], *part[1:]) for part in self.parts],
            "codes_bytes": 0 if self.codes is None else storage.stat(f"{name}.faiss")[1],
            "starts": self.starts.tolist(),
            "efforts": {kind: asdict(effort) for kind, effort in self.efforts.items()},
        }
        schema = ROWS.with_metadata(write_footer("search", store.space, segment=json.dumps(about)))
        with storage.writing(f"{name}.arrow") as file, pa.ipc.new_file(file, schema) as writer:
            writer.write_batch(self.rows)
        self.name = name

    @classmethod
    def read(cls, file: Part, codes_file: Part | None, store: Store) -> "Segment":
        try:
            reader = pa.ipc.open_file(pa.memory_map(local_copy(file)))
            space, footer = read_footer(reader.schema, "search", file.uri)
            store.space.require(space, ours=store.root, theirs=file.uri, fix="")
            about = json.loads(footer["segment"])
            if about["codes_bytes"] != (codes_file.size if codes_file else 0):
                raise FileNotFoundError("its codes are missing, or cut short")
            parts = [Part(f"{store.root}/embeddings/{name}", *rest) for name, *rest in about["parts"]]
            efforts = {kind: Effort(**effort) for kind, effort in about["efforts"].items()}
            name = file.uri.removesuffix(".arrow")
            return cls(
                parts, np.array(about["starts"]), reader.get_batch(0), space.dimension, efforts, name, codes_file
            )
        except (OSError, ValueError, EmbedstoreError) as error:
            raise Unusable(file.uri, error) from error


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


class Segments:
    """Those that are on disk. Each is read once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._read: dict[str, Segment | None] = {}

    def assign(self, parts: Sequence[Part]) -> dict[Segment, list[int]]:
        """The segments that hold any of these parts, newest first, and the positions in `Segment.parts` of those."""
        left, assigned = set(parts), {}
        for segment in self._current():
            if live := [n for n, part in enumerate(segment.parts) if part in left]:
                assigned[segment] = live
                left.difference_update(segment.parts)
        return assigned

    def give_up(self, error: Unusable) -> None:
        log.warning("%s", error)
        self._read[error.name] = None

    def _current(self) -> list[Segment]:
        files = {
            entry[0]: Part(*entry) for each in index_folders(self._store) for entry in storage_for(each).files_in(each)
        }
        names = sorted(
            (uri.removesuffix(".arrow") for uri in files if uri.endswith(".arrow")),
            key=lambda name: name.rpartition("/")[2],
        )
        for name in set(names) - self._read.keys():
            try:
                self._read[name] = Segment.read(files[f"{name}.arrow"], files.get(f"{name}.faiss"), self._store)
            except Unusable as error:
                self.give_up(error)
        for name in self._read.keys() - set(names):
            del self._read[name]
            for suffix in ("arrow", "faiss"):
                forget_copy(f"{name}.{suffix}")
        return [segment for name in reversed(names) if (segment := self._read[name])]
