"""A store's nearest rows to some vectors: from the index for the parts that it covers, and by a scan for the rest."""

import logging
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from embedstore.errors import EmbedstoreError
from embedstore.faiss_library import faiss
from embedstore.formats.store.reader import Part, PartChanged, Store
from embedstore.formats.store.regions import COUNT
from embedstore.methods.groups import group_numbers
from embedstore.methods.nearest import top_k
from embedstore.resources import usable_cores
from embedstore.retrieval.candidates import candidates
from embedstore.retrieval.filters import Selection
from embedstore.retrieval.rows import Rows
from embedstore.retrieval.segment import Assignment, Segment, Segments, Unusable, dots
from embedstore.vectors import Indices, Vectors, to_column

log = logging.getLogger(__name__)

NAMES = ["path", "label", "uri"]
ATTEMPTS = 50
SLOW_SCAN = 2.0  # seconds
QUERIES_AT_ONCE = 1024

Allowed = dict[Part, Indices] | None  # the rows of each part that may be found


class Found(NamedTuple):
    """Candidates in one part, with their true scores."""

    part: Part
    queries: Indices
    scores: Vectors
    rows: Indices


class Nearest:
    def __init__(self, store: Store) -> None:
        self._store, self._segments, self._lock = store, Segments(store), threading.Lock()
        self._rows, self._has_hinted = Rows(), False
        self._threads = ThreadPoolExecutor(usable_cores(), "search", faiss.omp_set_num_threads, (1,))

    def __call__(
        self, queries: Vectors, k: int, where: Selection | None, *, exact: bool, also: Sequence[str] = ()
    ) -> pa.Table:
        """query, score, NAMES, the user's columns and `also`, by query and best first. `also` may name `embedding` and
        `regions`. An image's score is the best of its own and its regions'."""
        scanned: dict[Hashable, list[Found]] = {}  # so that when a writer interferes, only its part is scanned again
        for _ in range(ATTEMPTS):
            try:
                store = self._store.now()
                allowed = self._allowed(store, where)
                with self._lock:
                    segments = {} if exact else self._segments.assign(store)
                found, started = self._from_index(store, segments, queries, k, allowed), time.monotonic()
                indexed = {part for live in segments.values() for part in live.values()}
                for part in (part for part in store.searched if part not in indexed):
                    if (version := (part, store.version(store.regions.get(part, part), store.columns))) not in scanned:
                        scanned[version] = list(self._scan(store, part, queries, k, allowed[part] if allowed else None))
                    found += scanned[version]
                if not exact and not self._has_hinted and (seconds := time.monotonic() - started) > SLOW_SCAN:
                    self._has_hinted, command = True, f"embedstore build-search {store.root}"
                    log.warning("Scanning took %.0f s. To search in milliseconds, run: %s", seconds, command)
                return self._named(
                    store,
                    [self._of_images(store, each) for each in found],
                    k,
                    list(dict.fromkeys([*NAMES, *store.users_columns, *also])),
                )
            except PartChanged:
                continue
            except Unusable as error:
                with self._lock:
                    self._segments.give_up(error)
        raise EmbedstoreError(f"{self._store.root} changes faster than it can be searched. Try again when it is quiet.")

    def _allowed(self, store: Store, where: Selection | None) -> Allowed:
        if allowed := where(store) if where else None:
            for file, part in store.regions.items():
                allowed[file] = np.flatnonzero(np.isin(self._rows.owners(store, file), allowed[part]).repeat(COUNT))
        return allowed

    def _of_images(self, store: Store, found: Found) -> Found:
        if found.part not in store.regions:
            return found
        has = (rows := self._rows.owners(store, found.part)[found.rows // COUNT]) >= 0
        return Found(store.regions[found.part], found.queries[has], found.scores[has], rows[has])

    def _from_index(
        self, store: Store, segments: Assignment, queries: Vectors, k: int, allowed: Allowed
    ) -> list[Found]:
        k *= 3 if store.regions else 1  # several candidates may be of one image
        masks = {segment: _mask(segment, live, allowed) for segment, live in segments.items()}
        if not (masks := {segment: mask for segment, mask in masks.items() if mask is None or mask.any()}):
            return []
        with self._lock:
            for segment in masks:
                segment.codes  # noqa: B018  (loaded once, and not by each thread)

        def answer(n: int) -> list[Found]:
            # Threads go to the queries if there are several, and else to the segments.
            each, query, found = self._threads.map if len(queries) == 1 < len(masks) else map, queries[n], []
            proposed = list(each(lambda own: candidates(own, query, k, masks[own], filtered=bool(allowed)), masks))
            # As many are read in all as one segment proposed, whichever segments they lie in.
            estimates = [scores[np.isfinite(scores)] for scores, _ in proposed]
            most = max(8 * k, *map(len, estimates))  # a small segment proposes fewer than a large k needs
            bar = np.sort(np.concatenate(estimates))[-most:].min(initial=np.inf)
            for segment, (scores, rows) in zip(masks, proposed, strict=True):
                positions = segment.starts.searchsorted(rows := rows[scores >= bar], "right") - 1
                for position in np.unique(positions).tolist():
                    part, own = segments[segment][position], rows[positions == position] - segment.starts[position]
                    found.append(
                        Found(part, np.full(len(own), n), dots(self._rows.vectors(store, part, own), query), own)
                    )
            return found

        answers = (self._threads.map if len(queries) > 1 else map)(answer, range(len(queries)))
        return [each for found in answers for each in found]

    def _scan(self, store: Store, part: Part, queries: Vectors, k: int, rows: Indices | None) -> Iterator[Found]:
        if rows is None or len(rows):
            vectors = self._rows.vectors(store, part)[slice(None) if rows is None else rows]
            k *= COUNT if part in store.regions else 1
            for start in range(0, len(queries) if len(vectors) else 0, QUERIES_AT_ONCE):
                scores, best = top_k(queries[start : start + QUERIES_AT_ONCE] @ vectors.T, min(k, len(vectors)))
                asked = np.repeat(start + np.arange(len(best)), best.shape[1])
                yield Found(part, asked, scores.ravel(), best.ravel() if rows is None else rows[best.ravel()])

    def _named(self, store: Store, found: list[Found], k: int, wanted: list[str]) -> pa.Table:
        """The best k of each query. Their names come from the store's reader, and never from the index."""
        nothing = Found(store.files[-1], np.empty(0, np.int64), np.empty(0, np.float32), np.empty(0, np.int64))
        parts, *columns = zip(nothing, *found, strict=True)
        (asked, scores, rows), numbers = map(np.concatenate, columns), {part: n for n, part in enumerate(store.files)}
        held_by = np.repeat([numbers[part] for part in parts], list(map(len, columns[0])))
        order = np.lexsort((-scores, asked))
        if store.regions:  # each image once
            order = order[np.sort(np.unique(np.stack([asked, held_by, rows])[:, order], axis=1, return_index=True)[1])]
        best, tables = order[np.arange(len(order)) - asked[order].searchsorted(asked[order]) < k], []
        for n in np.unique(held_by[best]).tolist() or [-1]:
            part, own = store.files[n], best[held_by[best] == n]
            names = self._rows.names(store, part, rows[own], [x for x in wanted if x not in ("embedding", "regions")])
            if "embedding" in wanted:
                names = names.append_column("embedding", to_column(self._rows.vectors(store, part, rows[own])))
            if "regions" in wanted:
                names = names.append_column("regions", self._rows.regions(store, part, rows[own]))
            tables.append(names.add_column(0, "score", [scores[own]]).add_column(0, "query", [asked[own]]))
        hits = pa.concat_tables(tables).replace_schema_metadata()
        return hits.sort_by([("query", "ascending"), ("score", "descending"), ("uri", "ascending")])


def _mask(segment: Segment, live: dict[int, Part], allowed: Allowed) -> NDArray[np.bool_] | None:
    """The segment's rows that may be found, or None for all of them."""
    if allowed is None and len(live) == len(segment.parts):
        return None
    mask = np.zeros(len(segment), bool)
    for n, part in live.items():
        mask[segment.starts[n] : segment.starts[n + 1]][slice(None) if allowed is None else allowed[part]] = True
    return mask


def best_of_groups(find: Callable[[int], pa.Table], column: str, k: int) -> pa.Table:
    """Asks for ever more hits, until each query has k groups or has no more hits."""
    wanted = 4 * k
    while True:
        asked = (hits := find(wanted))["query"].to_numpy()
        firsts = np.sort(np.unique(np.stack([asked, group_numbers(hits[column])]), axis=1, return_index=True)[1])
        if ((np.bincount(asked[firsts]) >= k) | (np.bincount(asked) < wanted)).all():
            return hits.take(firsts[np.arange(len(firsts)) - asked[firsts].searchsorted(asked[firsts]) < k])
        wanted *= 4
