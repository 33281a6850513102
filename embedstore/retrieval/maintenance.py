"""Keeps the search index in step with the store: says what it covers, and builds or drops segments."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from embedstore.errors import EmbedstoreError, Locked
from embedstore.formats.store.reader import Progress, Snapshot
from embedstore.formats.store.regions import COUNT, is_regions
from embedstore.retrieval.build import MIN_ROWS_FOR_CODES, build_segment
from embedstore.retrieval.segment import Assignment, Segment, Segments, search_index_folders
from embedstore.storage.locations import storage_for
from embedstore.tables.parquet import read_parquet
from embedstore.vectors import Vectors

log = logging.getLogger(__name__)

MAX_SEGMENT_ROWS = 1 << 20  # A segment with fewer than half as many live rows counts as small.
MAX_SMALL_SEGMENTS = 8  # Beyond this many, the smaller ones are built again as one.


@dataclass(frozen=True)
class SearchSummary:
    """How much of a store its search index covers, and how well."""

    indexed: int
    """The images that the search index covers. The others are scanned."""
    stale_parts: int
    """The parts that it does not cover."""
    text_recall: float | None
    """Recall@10, as build-search measured it. None if it could not, or if the store is so small that it is exact."""
    image_recall: float | None
    """The same for image queries."""
    indexed_now: int = 0
    """The images that this run added to the search index."""


def summarise_search_index(store: Snapshot, indexed_now: int = 0) -> SearchSummary:
    """Describes the search index as it is now."""
    assignment = _current_assignment(store)
    live_rows = _count_live_rows(assignment)
    live_images = _count_live_rows(_without_regions(assignment))
    covered_files = sum(len(live_parts) for live_parts in assignment.values())
    return SearchSummary(
        indexed=sum(live_images.values()),
        stale_parts=len(store.now().searched) - covered_files,
        text_recall=_mean_recall(live_rows, "text"),
        image_recall=_mean_recall(live_rows, "image"),
        indexed_now=indexed_now,
    )


def update_search_index(
    store: Snapshot, text_queries: Callable[[], Vectors], progress: Progress | None
) -> SearchSummary:
    """Builds segments for the files that lack a good one, and deletes the segments that are no longer used.

    `text_queries` gives the vectors to tune on. It may load a model, so it is called only if they are needed.
    """
    with _lock_writable_folder(store) as folder:
        assignment = _current_assignment(store)
        covered: set[str] = set()
        for segment in _worth_keeping(assignment):
            covered.update(part.uri for part in assignment[segment].values())

        sizes = {uri: len(store.read(uri, ["size"])) for uri in store.parts if uri not in covered}
        image_count = sum(sizes.values())
        for file in store.regions:
            if file.uri not in covered:
                sizes[file.uri] = COUNT * len(read_parquet(file.uri, ["content_hash"]))

        if sum(sizes.values()) >= MIN_ROWS_FOR_CODES:
            texts = text_queries()
        else:
            texts = np.empty((0, store.space.dimension), np.float32)
        files_done = itertools.count(1)

        def report_file() -> None:
            if progress:
                progress(next(files_done), len(sizes))

        for group in _group_into_segments(sizes):
            segment = build_segment(store, group, texts, report_file)
            segment.write(f"{folder}/{time.time_ns():020}", store)
        _remove_unused_segments(store, folder)
    return summarise_search_index(store, image_count)


def _current_assignment(store: Snapshot) -> Assignment:
    return store.now().retrying(Segments(store).assign)


def _without_regions(assignment: Assignment) -> Assignment:
    images_only: Assignment = {}
    for segment, live_parts in assignment.items():
        images_only[segment] = {position: part for position, part in live_parts.items() if not is_regions(part.uri)}
    return images_only


def _count_live_rows(assignment: Assignment) -> dict[Segment, int]:
    """Counts each segment's rows in the parts that it still covers."""
    counts = {}
    for segment, live_parts in assignment.items():
        part_sizes = np.diff(segment.starts)
        counts[segment] = int(part_sizes[list(live_parts)].sum())
    return counts


def _mean_recall(live_rows: dict[Segment, int], kind: str) -> float | None:
    """Averages the recall for "text" or "image" queries over the segments, weighted by their live rows."""
    measured = [segment for segment, count in live_rows.items() if count and kind in segment.search_params]
    if not measured:
        return None
    recalls = [segment.search_params[kind].recall for segment in measured]
    weights = [live_rows[segment] for segment in measured]
    return float(np.average(recalls, weights=weights))


@contextmanager
def _lock_writable_folder(store: Snapshot) -> Iterator[str]:
    """Locks and yields the folder for new segments: the store's, or the cache's if the store is read-only."""
    store_folder, cache_folder = search_index_folders(store)
    with ExitStack() as stack:
        folder = store_folder
        try:
            stack.enter_context(storage_for(folder).lock(folder, [folder]))
        except Locked:
            raise
        except (EmbedstoreError, OSError):
            folder = cache_folder
            log.info("%s cannot be written to, so its search index goes into %s.", store.root, folder)
            stack.enter_context(storage_for(folder).lock(folder, [folder]))
        yield folder


def _worth_keeping(assignment: Assignment) -> list[Segment]:
    """Returns the segments to keep: all but those that are mostly out of date, or the smallest of too many."""
    live_rows = _count_live_rows(assignment)
    mostly_live = [segment for segment, count in live_rows.items() if 2 * count >= len(segment)]
    mostly_live.sort(key=lambda segment: live_rows[segment])
    small = [segment for segment in mostly_live if live_rows[segment] < MAX_SEGMENT_ROWS // 2]
    if len(small) <= MAX_SMALL_SEGMENTS:
        return mostly_live
    rebuilt_count = len(small) // 2 + 1
    return mostly_live[rebuilt_count:]


def _group_into_segments(sizes: dict[str, int]) -> list[dict[str, int]]:
    """Splits the files, in order, into groups of up to MAX_SEGMENT_ROWS rows."""
    groups: list[dict[str, int]] = []
    for uri, size in sizes.items():
        if not groups or sum(groups[-1].values()) + size > MAX_SEGMENT_ROWS:
            groups.append({})
        groups[-1][uri] = size
    return groups


def _remove_unused_segments(store: Snapshot, folder: str) -> None:
    in_use = {segment.name for segment in _current_assignment(store)}
    storage = storage_for(folder)
    for uri, _, _ in storage.files_in(folder):
        name = uri.rpartition(".")[0]
        if uri.endswith((".arrow", ".faiss")) and name not in in_use:
            storage.remove(uri)
