"""A store's nearest rows to some vectors: from the index for the parts that it covers, and by a scan for the rest."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import faiss
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from embedstore.cores import usable_cores
from embedstore.errors import EmbedstoreError
from embedstore.formats.store.reader import Part, PartChanged, Store
from embedstore.methods.nearest import top_k
from embedstore.retrieval.candidates import candidates
from embedstore.retrieval.segment import Segment, Segments, Unusable, dots
from embedstore.vectors import Indices, Vectors, from_column

log = logging.getLogger(__name__)

NAMES = ["path", "label", "uri"]
HITS = pa.schema([("query", pa.int64()), ("score", pa.float32()), *((name, pa.string()) for name in NAMES)])
ATTEMPTS = 50
KEPT_BYTES = 1 << 30  # of scanned parts, which stay in memory for the next search
SLOW_SCAN = 2.0  # seconds
QUERIES_AT_ONCE = 1024

Filter = Callable[[Sequence[Part]], dict[Part, Indices]]  # the rows of each part that may be found


class Nearest:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._segments = Segments(store)
        self._kept: dict[Part, pa.Table] = {}
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(usable_cores(), "search", faiss.omp_set_num_threads, (1,))
        self._has_hinted = False

    def __call__(self, queries: Vectors, k: int, allowed: Filter | None, *, exact: bool) -> pa.Table:
        """HITS, by query and best first."""
        if not len(queries):
            return HITS.empty_table()
        scanned: dict[Part, pa.Table] = {}  # so that when a writer interferes, only its part is scanned again
        for _ in range(ATTEMPTS):
            try:
                parts = self._store.current_parts()
                rows = allowed(parts) if allowed else None
                with self._lock:
                    segments = {} if exact else self._segments.assign(parts)
                    self._kept = {part: self._kept[part] for part in parts if part in self._kept}
                found = self._from_index(segments, queries, k, rows)
                indexed, started = {each.parts[n] for each, live in segments.items() for n in live}, time.monotonic()
                for part in (part for part in parts if part not in indexed):
                    if part not in scanned:
                        scanned[part] = self._scan(part, queries, k, None if rows is None else rows[part])
                    found.append(scanned[part])
                if not exact:
                    self._hint(time.monotonic() - started)
                return _best(pa.concat_tables([HITS.empty_table(), *found]), k)
            except PartChanged:
                continue
            except Unusable as error:
                with self._lock:
                    self._segments.give_up(error)
        raise EmbedstoreError(f"{self._store.root} changes faster than it can be searched. Try again when it is quiet.")

    def _from_index(
        self, segments: dict[Segment, list[int]], queries: Vectors, k: int, rows: dict[Part, Indices] | None
    ) -> list[pa.Table]:
        masks = {segment: _mask(segment, live, rows) for segment, live in segments.items()}
        if not (masks := {segment: mask for segment, mask in masks.items() if mask is None or mask.any()}):
            return []
        with self._lock:
            for segment in masks:
                segment.codes  # noqa: B018  (loaded once, and not by each thread)

        def propose(query: Vectors, segment: Segment) -> tuple[Vectors, Indices]:
            return candidates(segment, query, k, masks[segment], filtered=rows is not None)

        def answer(query: Vectors) -> list[tuple[Vectors, Indices]]:
            # Threads go to the queries if there are several, and else to the segments.
            each = self._threads.map if len(queries) == 1 < len(masks) else map
            proposed = list(each(lambda segment: propose(query, segment), masks))
            # As many are read in all as one segment proposed, whichever segments they lie in.
            estimates = [scores[np.isfinite(scores)] for scores, _ in proposed]
            most = max(8 * k, *map(len, estimates))  # a small segment proposes fewer than a large k needs
            bar = np.sort(np.concatenate(estimates))[-most:].min(initial=np.inf)
            ranked = []
            for segment, (scores, found) in zip(masks, proposed, strict=True):
                true = dots(segment.vectors(found := found[scores >= bar]), query)
                best = np.argsort(-true, kind="stable")[:k]
                ranked.append((true[best], found[best]))
            return ranked

        answers = list((self._threads.map if len(queries) > 1 else map)(answer, queries))
        tables = []
        for segment, own in zip(masks, zip(*answers, strict=True), strict=True):
            scores, found = map(np.concatenate, zip(*own, strict=True))
            asked = np.repeat(np.arange(len(queries)), [len(each) for each, _ in own])
            tables.append(_hits(asked, scores, segment.rows.select(NAMES).take(found)))
        return tables

    def _scan(self, part: Part, queries: Vectors, k: int, rows: Indices | None) -> pa.Table:
        if rows is not None and not len(rows):
            return HITS.empty_table()
        if (table := self._kept.get(part)) is None:
            table = self._store.read(part.uri, [*NAMES, "embedding"]).combine_chunks()
            part.check()
            with self._lock:
                if sum(each.size for each in self._kept) + part.size <= KEPT_BYTES:
                    self._kept[part] = table
        table, found = table if rows is None else table.take(rows), [HITS.empty_table()]
        for start in range(0, len(queries) if len(table) else 0, QUERIES_AT_ONCE):
            scores, best = top_k(
                queries[start : start + QUERIES_AT_ONCE] @ from_column(table["embedding"]).T, min(k, len(table))
            )
            asked = np.repeat(start + np.arange(len(best)), best.shape[1])
            found.append(_hits(asked, scores.ravel(), table.select(NAMES).take(best.ravel())))
        return pa.concat_tables(found)

    def _hint(self, seconds: float) -> None:
        if seconds > SLOW_SCAN and not self._has_hinted:
            self._has_hinted = True
            log.warning(
                "Scanning took %.0f s. To search in milliseconds, run: embedstore build-search %s",
                seconds,
                self._store.root,
            )


def _mask(segment: Segment, live: list[int], rows: dict[Part, Indices] | None) -> NDArray[np.bool_] | None:
    """The segment's rows that may be found, or None for all of them."""
    if rows is None and len(live) == len(segment.parts):
        return None
    mask = np.zeros(len(segment.rows), bool)
    for n in live:
        mask[segment.starts[n] : segment.starts[n + 1]][slice(None) if rows is None else rows[segment.parts[n]]] = True
    return mask


def _hits(asked: Indices, scores: Vectors, names: pa.Table | pa.RecordBatch) -> pa.Table:
    return pa.table([asked, scores, *(names[name].cast(pa.string()) for name in NAMES)], schema=HITS)


def _best(hits: pa.Table, k: int) -> pa.Table:
    hits = hits.sort_by([("query", "ascending"), ("score", "descending"), ("uri", "ascending")])
    asked = hits["query"].to_numpy()
    return hits.filter(np.arange(len(asked)) - asked.searchsorted(asked) < k)
