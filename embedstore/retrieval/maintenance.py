"""Keeping the search index in step with the store: what it covers, and which segments to build or drop."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count

import numpy as np

from embedstore.errors import EmbedstoreError, Locked
from embedstore.formats.store.reader import Progress, Store
from embedstore.formats.store.regions import COUNT, is_regions
from embedstore.retrieval.build import FEWEST_ROWS, build_segment
from embedstore.retrieval.segment import Assignment, Segment, Segments, index_folders
from embedstore.storage.locations import storage_for
from embedstore.tables.parquet import read_parquet
from embedstore.vectors import Vectors

log = logging.getLogger(__name__)

SEGMENT_ROWS = 1 << 20
SMALL_SEGMENTS = 8  # past so many under half that size, the smaller ones are built again as one


@dataclass(frozen=True)
class SearchSummary:
    indexed: int
    """The images that the index covers. The others are scanned."""
    stale_parts: int
    """The parts that it does not cover."""
    text_recall: float | None
    """Recall@10, as build-search measured it. None if it could not, or if the store is so small that it is exact."""
    image_recall: float | None
    indexed_now: int = 0


def summarise(store: Store, indexed_now: int = 0) -> SearchSummary:
    rows = _live_rows(segments := _assigned(store))

    def recall(kind: str) -> float | None:
        measured = {each: count for each, count in rows.items() if kind in each.efforts and count}
        recalls = [each.efforts[kind].recall for each in measured]
        return float(np.average(recalls, weights=list(measured.values()))) if measured else None

    stale = len(store.now().searched) - sum(map(len, segments.values()))
    return SearchSummary(
        sum(_live_rows(_of_images(segments)).values()), stale, recall("text"), recall("image"), indexed_now
    )


def update_index(store: Store, test_texts: Callable[[], Vectors], progress: Progress | None) -> SearchSummary:
    with _writable_folder(store) as folder:
        segments = _assigned(store)
        covered = {part.uri for segment in _worth_keeping(segments) for part in segments[segment].values()}
        sizes = {uri: len(store.read(uri, ["size"])) for uri in store.parts if uri not in covered}
        images = sum(sizes.values())
        for file in (file for file in store.regions if file.uri not in covered):
            sizes[file.uri] = COUNT * len(read_parquet(file.uri, ["content_hash"]))
        none, done = np.empty((0, store.space.dimension), np.float32), count(1)
        texts = test_texts() if sum(sizes.values()) >= FEWEST_ROWS else none
        for group in _groups(sizes):
            segment = build_segment(store, group, texts, lambda: progress(next(done), len(sizes)) if progress else None)
            segment.write(f"{folder}/{time.time_ns():020}", store)
        in_use = {segment.name for segment in _assigned(store)}
        for uri, _, _ in storage_for(folder).files_in(folder):
            if uri.endswith((".arrow", ".faiss")) and uri.rpartition(".")[0] not in in_use:
                storage_for(folder).remove(uri)
    return summarise(store, images)


def _assigned(store: Store) -> Assignment:
    return store.now().retrying(Segments(store).assign)


def _of_images(segments: Assignment) -> Assignment:
    return {each: {n: part for n, part in live.items() if not is_regions(part.uri)} for each, live in segments.items()}


def _live_rows(segments: Assignment) -> dict[Segment, int]:
    return {each: int(np.diff(each.starts)[list(live)].sum()) for each, live in segments.items()}


@contextmanager
def _writable_folder(store: Store) -> Iterator[str]:
    own, cached = index_folders(store)
    with ExitStack() as stack:
        try:
            stack.enter_context(storage_for(folder := own).lock(own, [own]))
        except Locked:
            raise
        except (EmbedstoreError, OSError):
            log.info("%s cannot be written to, so its search index goes into %s.", store.root, cached)
            stack.enter_context(storage_for(folder := cached).lock(cached, [cached]))
        yield folder


def _worth_keeping(segments: Assignment) -> list[Segment]:
    """Not those that are mostly out of date, or one of too many small ones."""
    rows = _live_rows(segments)
    kept = sorted((each for each in rows if 2 * rows[each] >= len(each)), key=rows.__getitem__)
    small = [each for each in kept if rows[each] < SEGMENT_ROWS // 2]
    return kept[len(small) // 2 + 1 :] if len(small) > SMALL_SEGMENTS else kept


def _groups(sizes: dict[str, int]) -> list[dict[str, int]]:
    groups: list[dict[str, int]] = []
    for uri, size in sizes.items():
        if not groups or sum(groups[-1].values()) + size > SEGMENT_ROWS:
            groups.append({})
        groups[-1][uri] = size
    return groups
