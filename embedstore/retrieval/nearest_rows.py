"""Finds a store's nearest rows: from the search index for the parts that it covers, and by a scan for the rest."""

import logging
import threading
import time
from collections.abc import Hashable, Sequence

import numpy as np
import pyarrow as pa

from embedstore.classification.ranker import top_k
from embedstore.errors import EmbedstoreError
from embedstore.formats.store.reader import Part, PartChanged, Snapshot
from embedstore.formats.store.regions import COUNT
from embedstore.retrieval.filters import Selection
from embedstore.retrieval.hits import NAME_COLUMNS, VECTOR_COLUMNS, Hits, best_hits
from embedstore.retrieval.rows import RowReader, equal_runs
from embedstore.retrieval.segment import Assignment, Segments, UnusableSegment
from embedstore.retrieval.segment_search import AllowedRows, SegmentSearch
from embedstore.vectors import Indices, Vectors, to_column

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 50  # A search gives up after writers have interrupted it this many times.
SLOW_SCAN_SECONDS = 2.0  # After a longer scan, the user is told of build-search.
QUERIES_AT_ONCE = 1024  # The queries in one matrix multiplication of a scan.


class NearestRows:
    """Searches one store by vectors, and keeps its segments in memory between searches. Threads may share one."""

    def __init__(self, store: Snapshot) -> None:
        self._segments = Segments(store)
        self._segments_lock = threading.Lock()
        self._reader = RowReader()
        self._segment_search = SegmentSearch(self._reader)
        self._has_warned = False

    def search(
        self,
        store: Snapshot,
        queries: Vectors,
        k: int,
        where: Selection | None,
        *,
        exact: bool,
        extra_columns: Sequence[str] = (),
        negated: Sequence[int] = (),
    ) -> pa.Table:
        """Returns each query's k nearest images, ordered by query and then best first.

        The columns are query, score, path, label, uri, the user's, and `extra_columns`, which may name `embedding`
        and `regions`. An image's score is the best among the whole image and its regions.

        For the `negated` queries only the whole image counts, since a photo of a dog has a corner with no dog.
        """
        if negated and store.regions:
            exact = True  # The search index mixes images and regions.
        scans: dict[Hashable, Hits] = {}  # When a writer interferes, only the part that it changed is scanned again.
        for _ in range(MAX_ATTEMPTS):
            try:
                allowed = self._allowed_rows(store, where)
                with self._segments_lock:
                    assignment = {} if exact else self._segments.assign(store)
                batches = self._segment_search.search(store, assignment, queries, k, allowed)

                started = time.monotonic()
                batches += self._scan_uncovered_files(store, assignment, queries, k, allowed, scans)
                if not exact:
                    self._warn_if_slow(store, time.monotonic() - started)

                hits = Hits.concatenate(batches)
                if negated:
                    is_region = hits.files >= len(store.files)
                    hits = hits.take(~(is_region & np.isin(hits.queries, negated)))
                hits = self._regions_to_images(store, hits)
                hits = best_hits(hits, k, deduplicate=bool(store.regions))
                columns = list(
                    dict.fromkeys([*NAME_COLUMNS, *store.fragment_columns, *store.user_columns, *extra_columns])
                )
                return self._to_table(store, hits, columns)
            except PartChanged:
                store = store.now()
            except UnusableSegment as error:
                with self._segments_lock:
                    self._segments.discard(error)
        raise EmbedstoreError(f"{store.root} changes faster than it can be searched. Try again when it is quiet.")

    def _allowed_rows(self, store: Snapshot, where: Selection | None) -> AllowedRows:
        """Returns the rows that meet the condition. A region is allowed if its image is."""
        if where is None:
            return None
        allowed = where(store)
        for file, part in store.regions.items():
            is_allowed = np.isin(self._reader.image_rows(store, file), allowed[part])
            allowed[file] = np.flatnonzero(is_allowed.repeat(COUNT))
        return allowed

    def _scan_uncovered_files(
        self,
        store: Snapshot,
        assignment: Assignment,
        queries: Vectors,
        k: int,
        allowed: AllowedRows,
        scans: dict[Hashable, Hits],
    ) -> list[Hits]:
        """Scans the files that no segment covers, unless `scans` has their hits from an earlier attempt."""
        covered = {file for live_parts in assignment.values() for file in live_parts.values()}
        batches = []
        for position, file in enumerate(store.searched):
            if file in covered:
                continue
            part = store.regions.get(file, file)
            version = (file, store.version(part, store.columns))
            if version not in scans:
                rows = allowed[file] if allowed else None
                scans[version] = self._scan(store, file, queries, k, rows)
            hits = scans[version]
            batches.append(hits._replace(files=np.full(len(hits.rows), position)))
        return batches

    def _scan(self, store: Snapshot, file: Part, queries: Vectors, k: int, rows: Indices | None) -> Hits:
        """Returns each query's best among those rows of one file. The caller fills in `files`."""
        if rows is not None and not len(rows):
            return Hits.concatenate([])
        vectors = self._reader.all_vectors(store, file)
        if rows is not None:
            vectors = vectors[rows]
        if file in store.regions:
            k *= COUNT  # so that the regions are of at least k images
        k = min(k, len(vectors))
        if not k:
            return Hits.concatenate([])

        batches = []
        for start in range(0, len(queries), QUERIES_AT_ONCE):
            scores, best = top_k(queries[start : start + QUERIES_AT_ONCE] @ vectors.T, k)  # [queries, k]
            query_numbers = np.repeat(start + np.arange(len(best)), k)
            best_rows = best.ravel() if rows is None else rows[best.ravel()]
            batches.append(Hits(query_numbers, scores.ravel(), np.zeros_like(best_rows), best_rows))
        return Hits.concatenate(batches)

    def _warn_if_slow(self, store: Snapshot, seconds: float) -> None:
        """Suggests build-search after the first slow scan."""
        if seconds > SLOW_SCAN_SECONDS and not self._has_warned:
            self._has_warned = True
            command = f"embedstore build-search {store.root}"
            log.warning("Scanning took %.0f s. To search in milliseconds, run: %s", seconds, command)

    def _regions_to_images(self, store: Snapshot, hits: Hits) -> Hits:
        """Turns each hit on a region into one on its image, or drops it if the image has left the part."""
        if not store.regions:
            return hits
        files = hits.files.copy()
        rows = hits.rows.copy()
        is_region = hits.files >= len(store.files)  # `Snapshot.searched` lists the files of regions after the parts.
        for position in np.unique(hits.files[is_region]).tolist():
            file = store.searched[position]
            in_file = hits.files == position
            files[in_file] = store.files.index(store.regions[file])
            rows[in_file] = self._reader.image_rows(store, file)[hits.rows[in_file] // COUNT]
        return hits._replace(files=files, rows=rows).take(rows >= 0)

    def _to_table(self, store: Snapshot, hits: Hits, columns: list[str]) -> pa.Table:
        """Returns the hits with those columns, which come from the store's reader and never from the search index."""
        hits = hits.take(np.argsort(hits.files, kind="stable"))
        plain_columns = [name for name in columns if name not in VECTOR_COLUMNS]
        tables = []
        for start, end in equal_runs(hits.files):
            position = hits.files[start] if end else -1  # With no hit, any part gives the columns' types.
            part = store.files[position]
            rows = hits.rows[start:end]
            table = self._reader.columns(store, part, rows, plain_columns)
            if "regions" in columns:
                table = table.append_column("regions", self._reader.regions(store, part, rows))
            tables.append(table)

        table = pa.concat_tables(tables).replace_schema_metadata()
        if "embedding" in columns:
            vectors = self._reader.vectors(store, hits.files, hits.rows)
            table = table.append_column("embedding", to_column(vectors))
        table = table.add_column(0, "query", [hits.queries])
        table = table.add_column(1, "score", [hits.scores])
        return table.sort_by([("query", "ascending"), ("score", "descending"), ("uri", "ascending")])
