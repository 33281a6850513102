"""Searches the segments: FAISS proposes candidates from their codes, and the store's true vectors score them."""

import threading
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from embedstore.faiss_library import faiss
from embedstore.formats.store.reader import Part, Snapshot
from embedstore.resources import usable_cores
from embedstore.retrieval.candidates import find_candidates
from embedstore.retrieval.hits import Hits
from embedstore.retrieval.rows import RowReader
from embedstore.retrieval.segment import Assignment, Segment, dot_products
from embedstore.threads import ForkSafePool
from embedstore.vectors import Indices, Vectors

REGION_OVERSAMPLING = 3  # With regions, k is multiplied by this, since several candidates may be of one image.
MIN_CANDIDATES_PER_HIT = 8  # Kept from all segments together. A small segment proposes fewer than a large k needs.
FIRST_READS_PER_HIT = 4  # The candidates whose true vectors are read first, for each hit that is wanted.
ERROR_MARGIN = 6  # In standard errors. The errors have long tails: on made-up rows, 4 lost 2 hits in 1,000.
MIN_ERROR_SAMPLES = 24  # Needed to estimate the standard error.

AllowedRows = dict[Part, Indices] | None  # the rows of each file that may be found, or None for all of them
Mask = NDArray[np.bool_] | None  # the rows of a segment that may be found, or None for all of them
Proposal = tuple[Vectors, Indices]  # estimated scores, and their rows in one segment


class SegmentView(NamedTuple):
    """A segment as one search sees it."""

    segment: Segment
    mask: Mask
    files: Indices  # for each of its parts, the position in `Snapshot.searched`, or -1


class SegmentSearch:
    """Finds candidates in the segments and gives them their true scores, using every core. Threads may share one."""

    def __init__(self, reader: RowReader) -> None:
        self._reader = reader
        self._loading = threading.Lock()
        self._faiss_threads = min(faiss.omp_get_max_threads(), usable_cores())
        self._serial_pool = ForkSafePool(1, "search")  # for a lone FAISS search, which uses every core
        self._parallel_pool = ForkSafePool(usable_cores(), "search")

    def search(
        self, store: Snapshot, assignment: Assignment, queries: Vectors, k: int, allowed: AllowedRows
    ) -> list[Hits]:
        """Returns scored candidates for each query, or nothing if no segment has an allowed row."""
        views = _segment_views(store, assignment, allowed)
        if not views:
            return []
        with self._loading:
            for view in views:
                _ = view.segment.codes  # loaded once here, and not by each thread
        if store.regions:
            k *= REGION_OVERSAMPLING

        def propose(query: Vectors, view: SegmentView, threads: int = 1) -> Proposal:
            faiss.omp_set_num_threads(threads)
            return find_candidates(view.segment, query, k, view.mask, filtered=allowed is not None)

        def answer(query_number: int) -> Hits:
            query = queries[query_number]
            # The cores go to the queries if there are several, else to the segments, and else to FAISS.
            if len(queries) > 1:
                proposals = [propose(query, view) for view in views]
            elif len(views) > 1:
                proposals = list(self._parallel_pool.map(partial(propose, query), views))
            else:
                proposals = [self._serial_pool.submit(propose, query, views[0], self._faiss_threads).result()]
            candidates = _merge_proposals(views, proposals, query_number, k)
            return self._rescore(store, candidates, query, k)

        if len(queries) == 1:
            return [answer(0)]
        return list(self._parallel_pool.map(answer, range(len(queries))))

    def _rescore(self, store: Snapshot, candidates: Hits, query: Vectors, k: int) -> Hits:
        """Gives candidates their true scores in place of FAISS's estimates, reading as few vectors as it can.

        The likeliest are read first. They show how far off an estimate can be, and so which others have a chance.
        """

        def with_true_scores(hits: Hits) -> Hits:
            vectors = self._reader.vectors(store, hits.files, hits.rows)
            return hits._replace(scores=dot_products(vectors, query))

        first_count = FIRST_READS_PER_HIT * k
        estimates = candidates.scores
        if store.regions or len(estimates) < 2 * first_count or not np.isfinite(estimates).all():
            return with_true_scores(candidates)

        is_likeliest = estimates >= np.partition(estimates, -first_count)[-first_count]
        likeliest = with_true_scores(candidates.take(is_likeliest))
        others = candidates.take(~is_likeliest)
        errors = np.unique(likeliest.scores - estimates[is_likeliest])  # Copies of one image show only one error.
        if len(errors) >= MIN_ERROR_SAMPLES:
            margin = ERROR_MARGIN * np.sqrt(np.square(errors).mean())
            kth_score = np.partition(likeliest.scores, -k)[-k]
            others = others.take(others.scores + margin >= kth_score)
        return Hits.concatenate([likeliest, with_true_scores(others)])


def _segment_views(store: Snapshot, assignment: Assignment, allowed: AllowedRows) -> list[SegmentView]:
    """Returns a view of each segment that has a row that may be found."""
    file_positions = {file: position for position, file in enumerate(store.searched)}
    views = []
    for segment, live_parts in assignment.items():
        mask = _row_mask(segment, live_parts, allowed)
        if mask is not None and not mask.any():
            continue
        files = [-1] * len(segment.parts)
        for position, part in live_parts.items():
            files[position] = file_positions[part]
        views.append(SegmentView(segment, mask, np.array(files)))
    return views


def _row_mask(segment: Segment, live_parts: dict[int, Part], allowed: AllowedRows) -> Mask:
    """Marks the segment's rows that are both up to date and allowed."""
    if allowed is None and len(live_parts) == len(segment.parts):
        return None
    mask = np.zeros(len(segment), bool)
    for position, part in live_parts.items():
        part_mask = mask[segment.starts[position] : segment.starts[position + 1]]  # a view
        if allowed is None:
            part_mask[:] = True
        else:
            part_mask[allowed[part]] = True
    return mask


def _merge_proposals(views: list[SegmentView], proposals: list[Proposal], query_number: int, k: int) -> Hits:
    """Keeps the best candidates of all segments, about as many as one proposed. They come file by file."""
    estimates = [scores[np.isfinite(scores)] for scores, _ in proposals]
    count = max(MIN_CANDIDATES_PER_HIT * k, *map(len, estimates))
    best_estimates = np.sort(np.concatenate(estimates))[-count:]
    threshold = best_estimates.min(initial=np.inf)

    batches = []
    for view, (scores, segment_rows) in zip(views, proposals, strict=True):
        kept = np.flatnonzero(scores >= threshold)
        kept = kept[np.argsort(segment_rows[kept])]
        parts = view.segment.starts.searchsorted(segment_rows[kept], "right") - 1
        part_rows = segment_rows[kept] - view.segment.starts[parts]
        batches.append(Hits(np.full(len(kept), query_number), scores[kept], view.files[parts], part_rows))
    return Hits.concatenate(batches)
