"""A store's nearest rows to some vectors: from the index for the parts that it covers, and by a scan for the rest."""

import logging
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from embedstore.classification.group_by import group_numbers
from embedstore.classification.ranker import top_k
from embedstore.errors import EmbedstoreError
from embedstore.faiss_library import faiss
from embedstore.formats.store.reader import Part, PartChanged, Store
from embedstore.formats.store.regions import COUNT
from embedstore.resources import usable_cores
from embedstore.retrieval.candidates import candidates
from embedstore.retrieval.filters import Selection
from embedstore.retrieval.rows import Rows
from embedstore.retrieval.segment import Assignment, Segment, Segments, Unusable, dots
from embedstore.threads import ForkSafePool
from embedstore.vectors import Indices, Vectors, to_column

log = logging.getLogger(__name__)

NAMES = ["path", "label", "uri"]
ATTEMPTS = 50  # after so many writes in the middle of one search, it gives up
SLOW_SCAN = 2.0  # seconds of scanning, after which the user is told of build-search
QUERIES_AT_ONCE = 1024
READ_FIRST = 4  # candidates for each hit that is wanted
ERROR_MARGIN = 6  # standard errors. The errors have long tails: on made-up rows, 4 lost 2 hits in 1,000.
FEWEST_ERRORS = 24  # to estimate the standard error from

Allowed = dict[Part, Indices] | None  # the rows of each part that may be found
Mask = NDArray[np.bool_] | None  # the rows of a segment that may be found, or None for all of them


class Hits(NamedTuple):
    """Candidates with their scores. Each field has one value for each candidate."""

    queries: Indices
    scores: Vectors
    files: Indices  # positions in `Store.searched`
    rows: Indices

    @classmethod
    def joined(cls, several: Sequence["Hits"]) -> "Hits":
        none = np.empty(0, np.int64)
        fields = zip(cls(none, np.empty(0, np.float32), none, none), *several, strict=True)
        return cls._make(map(np.concatenate, fields))

    def take(self, which: Indices | NDArray[np.bool_]) -> "Hits":
        return Hits(self.queries[which], self.scores[which], self.files[which], self.rows[which])


class SegmentView(NamedTuple):
    """A segment as one search sees it."""

    segment: Segment
    mask: Mask
    files: Indices  # for each of its parts, the position in `Store.searched`, or -1


class NearestRows:
    def __init__(self, store: Store) -> None:
        self._segments = Segments(store)
        self._lock = threading.Lock()
        self._rows = Rows()
        self._has_hinted = False
        self._faiss_threads = min(faiss.omp_get_max_threads(), usable_cores())
        self._one_at_a_time = ForkSafePool(1, "search")  # for a lone FAISS search, which uses every core
        self._side_by_side = ForkSafePool(usable_cores(), "search")

    def __call__(
        self, store: Store, queries: Vectors, k: int, where: Selection | None, *, exact: bool, also: Sequence[str] = ()
    ) -> pa.Table:
        """The columns query, score, NAMES, the user's and `also`, by query and best first.

        `also` may name `embedding` and `regions`. An image's score is the best of its own and its regions'.
        """
        scanned: dict[Hashable, Hits] = {}  # so that when a writer interferes, only its part is scanned again
        for _ in range(ATTEMPTS):
            try:
                allowed = self._allowed(store, where)
                with self._lock:
                    segments = {} if exact else self._segments.assign(store)
                found = self._from_index(store, segments, queries, k, allowed)
                started = time.monotonic()
                found += self._from_other_files(store, segments, queries, k, allowed, scanned)
                if not exact:
                    self._hint_at_index(store, time.monotonic() - started)
                best = _best(self._of_images(store, Hits.joined(found)), k, once_each=bool(store.regions))
                return self._named(store, best, list(dict.fromkeys([*NAMES, *store.users_columns, *also])))
            except PartChanged:
                store = store.now()
            except Unusable as error:
                with self._lock:
                    self._segments.give_up(error)
        raise EmbedstoreError(f"{store.root} changes faster than it can be searched. Try again when it is quiet.")

    def _allowed(self, store: Store, where: Selection | None) -> Allowed:
        if where is None:
            return None
        allowed = where(store)
        for file, part in store.regions.items():
            is_allowed = np.isin(self._rows.owners(store, file), allowed[part])
            allowed[file] = np.flatnonzero(is_allowed.repeat(COUNT))
        return allowed

    def _from_index(self, store: Store, segments: Assignment, queries: Vectors, k: int, allowed: Allowed) -> list[Hits]:
        positions = {file: n for n, file in enumerate(store.searched)}
        views = []
        for segment, live in segments.items():
            mask = _mask(segment, live, allowed)
            if mask is None or mask.any():
                files = [positions[live[n]] if n in live else -1 for n in range(len(segment.parts))]
                views.append(SegmentView(segment, mask, np.array(files)))
        if not views:
            return []
        with self._lock:
            for view in views:
                view.segment.codes  # noqa: B018  (loaded once, and not by each thread)
        if store.regions:
            k *= 3  # several candidates may be of one image

        def propose(query: Vectors, view: SegmentView, threads: int = 1) -> tuple[Vectors, Indices]:
            faiss.omp_set_num_threads(threads)
            return candidates(view.segment, query, k, view.mask, filtered=allowed is not None)

        def answer(n: int) -> Hits:
            # The cores go to the queries if there are several, else to the segments, and else to FAISS.
            if len(queries) > 1:
                proposals = [propose(queries[n], view) for view in views]
            elif len(views) > 1:
                proposals = list(self._side_by_side.map(partial(propose, queries[n]), views))
            else:
                proposals = [self._one_at_a_time.submit(propose, queries[n], views[0], self._faiss_threads).result()]
            return self._rerank(store, _best_proposals(views, proposals, n, k), queries[n], k)

        return [answer(0)] if len(queries) == 1 else list(self._side_by_side.map(answer, range(len(queries))))

    def _rerank(self, store: Store, proposed: Hits, query: Vectors, k: int) -> Hits:
        """Gives candidates their true scores in place of FAISS's estimates, reading as few vectors as it can.

        The likeliest are read first. They show how far off an estimate can be, and so which others have a chance.
        """

        def scored(hits: Hits) -> Hits:
            return hits._replace(scores=dots(self._rows.vectors(store, hits.files, hits.rows), query))

        count = READ_FIRST * k
        if store.regions or len(proposed.rows) < 2 * count or not np.isfinite(proposed.scores).all():
            return scored(proposed)
        is_likeliest = proposed.scores >= np.partition(proposed.scores, -count)[-count]
        first, others = scored(proposed.take(is_likeliest)), proposed.take(~is_likeliest)
        errors = np.unique(first.scores - proposed.scores[is_likeliest])  # copies of one image show only one error
        if len(errors) >= FEWEST_ERRORS:
            margin = ERROR_MARGIN * np.sqrt(np.square(errors).mean())
            others = others.take(others.scores + margin >= np.partition(first.scores, -k)[-k])
        return Hits.joined([first, scored(others)])

    def _from_other_files(
        self,
        store: Store,
        segments: Assignment,
        queries: Vectors,
        k: int,
        allowed: Allowed,
        known: dict[Hashable, Hits],
    ) -> list[Hits]:
        """Scans the files that no segment holds for, unless they are `known` from an earlier attempt."""
        indexed = {file for live in segments.values() for file in live.values()}
        found = []
        for position, file in enumerate(store.searched):
            if file not in indexed:
                version = (file, store.version(store.regions.get(file, file), store.columns))
                if version not in known:
                    known[version] = self._scan(store, file, queries, k, allowed[file] if allowed else None)
                found.append(known[version]._replace(files=np.full(len(known[version].rows), position)))
        return found

    def _scan(self, store: Store, file: Part, queries: Vectors, k: int, rows: Indices | None) -> Hits:
        """The best rows of one file for each query. The caller fills in `files`."""
        if rows is not None and not len(rows):
            return Hits.joined([])
        vectors = self._rows.all_vectors(store, file)
        if rows is not None:
            vectors = vectors[rows]
        k = min(k * COUNT if file in store.regions else k, len(vectors))
        found = []
        for start in range(0, len(queries) if k else 0, QUERIES_AT_ONCE):
            scores, best = top_k(queries[start : start + QUERIES_AT_ONCE] @ vectors.T, k)
            query_numbers = np.repeat(start + np.arange(len(best)), k)
            best_rows = best.ravel() if rows is None else rows[best.ravel()]
            found.append(Hits(query_numbers, scores.ravel(), np.zeros_like(best_rows), best_rows))
        return Hits.joined(found)

    def _hint_at_index(self, store: Store, seconds: float) -> None:
        if seconds > SLOW_SCAN and not self._has_hinted:
            self._has_hinted = True
            command = f"embedstore build-search {store.root}"
            log.warning("Scanning took %.0f s. To search in milliseconds, run: %s", seconds, command)

    def _of_images(self, store: Store, hits: Hits) -> Hits:
        """Turns each hit on a region into one on its image."""
        if not store.regions:
            return hits
        files, rows = hits.files.copy(), hits.rows.copy()
        for position in np.unique(hits.files[hits.files >= len(store.files)]).tolist():
            file = store.searched[position]
            in_file = hits.files == position
            files[in_file] = store.files.index(store.regions[file])
            rows[in_file] = self._rows.owners(store, file)[hits.rows[in_file] // COUNT]
        return hits._replace(files=files, rows=rows).take(rows >= 0)

    def _named(self, store: Store, hits: Hits, columns: list[str]) -> pa.Table:
        """The hits with those columns, which come from the store's reader and never from the index."""
        hits = hits.take(np.argsort(hits.files, kind="stable"))
        plain_columns = [name for name in columns if name not in ("embedding", "regions")]
        edges = [0, *(np.flatnonzero(np.diff(hits.files)) + 1).tolist(), len(hits.rows)]
        tables = []
        for start, end in pairwise(edges):
            part = store.files[hits.files[start] if end else -1]  # with no hit, any part gives the columns' types
            table = self._rows.names(store, part, hits.rows[start:end], plain_columns)
            if "regions" in columns:
                table = table.append_column("regions", self._rows.regions(store, part, hits.rows[start:end]))
            tables.append(table)
        named = pa.concat_tables(tables).replace_schema_metadata()
        if "embedding" in columns:
            named = named.append_column("embedding", to_column(self._rows.vectors(store, hits.files, hits.rows)))
        named = named.add_column(0, "score", [hits.scores]).add_column(0, "query", [hits.queries])
        return named.sort_by([("query", "ascending"), ("score", "descending"), ("uri", "ascending")])


def _best_proposals(views: list[SegmentView], proposals: list[tuple[Vectors, Indices]], query: int, k: int) -> Hits:
    """As many candidates in all as one segment proposed, file by file, with their estimated scores."""
    estimates = [scores[np.isfinite(scores)] for scores, _ in proposals]
    count = max(8 * k, *map(len, estimates))  # a small segment proposes fewer than a large k needs
    threshold = np.sort(np.concatenate(estimates))[-count:].min(initial=np.inf)
    found = []
    for view, (scores, segment_rows) in zip(views, proposals, strict=True):
        kept = np.flatnonzero(scores >= threshold)
        kept = kept[np.argsort(segment_rows[kept])]
        parts = view.segment.starts.searchsorted(segment_rows[kept], "right") - 1
        rows = segment_rows[kept] - view.segment.starts[parts]
        found.append(Hits(np.full(len(kept), query), scores[kept], view.files[parts], rows))
    return Hits.joined(found)


def _best(hits: Hits, k: int, *, once_each: bool) -> Hits:
    """Each query's k best. With `once_each`, an image that was found several times counts by its best score."""
    hits = hits.take(np.lexsort((-hits.scores, hits.queries)))
    if once_each:
        firsts = np.unique(np.stack([hits.queries, hits.files, hits.rows]), axis=1, return_index=True)[1]
        hits = hits.take(np.sort(firsts))
    ranks = np.arange(len(hits.queries)) - hits.queries.searchsorted(hits.queries)
    return hits.take(ranks < k)


def _mask(segment: Segment, live: dict[int, Part], allowed: Allowed) -> Mask:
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
