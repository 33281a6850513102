"""build-search: bring the search index up to date with the store's parts."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count

import numpy as np

from embedstore.errors import EmbedstoreError, Locked, first_line
from embedstore.files.locations import Location, storage_for
from embedstore.formats.store.reader import Store
from embedstore.models.checkpoint import checkpoint_for
from embedstore.models.loaded import LoadedModel
from embedstore.prompts.imagenet import imagenet_names
from embedstore.retrieval.build import FEWEST_ROWS, build_segment
from embedstore.retrieval.segment import Segment, Segments, index_folders
from embedstore.retrieval.state import SearchSummary, summarise
from embedstore.vectors import Vectors

log = logging.getLogger(__name__)

SEGMENT_ROWS = 1 << 20
SMALL_SEGMENTS = 8  # past so many under half that size, the smaller ones are built again as one


def build_search(
    store: Location,
    *,
    model: Location | None = None,
    device: str = "auto",
    progress: Callable[[int, int], None] | None = None,
) -> SearchSummary:
    """Index the parts that are new or changed, and measure the recall. `progress(done, total)` counts parts."""
    opened = Store.open(store)
    with _writable_folder(opened) as folder:
        parts, segments = opened.current_parts(), Segments(opened)
        kept = _worth_keeping(segments.assign(parts))
        covered = {part for segment in kept for part in segment.parts}
        sizes = {part.uri: len(opened.read(part.uri, ["size"])) for part in parts if part not in covered}
        none = np.empty((0, opened.space.dimension), np.float32)
        texts, done = _text_queries(opened, model, device) if sum(sizes.values()) >= FEWEST_ROWS else none, count(1)
        for group in _groups(sizes):
            segment = build_segment(
                opened, group, texts, lambda: progress(next(done), len(sizes)) if progress else None
            )
            segment.write(f"{folder}/{time.time_ns():020}", opened)

        in_use = {segment.name for segment in segments.assign(opened.current_parts())}
        for uri, _, _ in storage_for(folder).files_in(folder):
            if uri.endswith((".arrow", ".faiss")) and uri.rpartition(".")[0] not in in_use:
                storage_for(folder).remove(uri)
    return replace(summarise(opened), indexed_now=sum(sizes.values()))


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


def _worth_keeping(segments: dict[Segment, list[int]]) -> list[Segment]:
    """Not those that are mostly out of date, or one of too many small ones."""
    rows = {each: int(np.diff(each.starts)[live].sum()) for each, live in segments.items()}
    kept = sorted((each for each in rows if 2 * rows[each] >= len(each.rows)), key=rows.__getitem__)
    small = [each for each in kept if rows[each] < SEGMENT_ROWS // 2]
    return kept[len(small) // 2 + 1 :] if len(small) > SMALL_SEGMENTS else kept


def _groups(sizes: dict[str, int]) -> Iterator[dict[str, int]]:
    group: dict[str, int] = {}
    for uri, size in sizes.items():
        if sum(group.values()) + size > SEGMENT_ROWS:
            yield group
            group = {}
        group[uri] = size
    if group:
        yield group


def _text_queries(store: Store, model: Location | None, device: str) -> Vectors:
    """200 of ImageNet's class names, half of them in a sentence. They are cached, like every prompt."""
    prompts = [name if n % 4 < 2 else f"a photo of a {name}" for n, name in enumerate(imagenet_names()[::5])]
    try:
        return LoadedModel(checkpoint_for(store.space, model, holder=store.root), device=device).texts(prompts)
    except EmbedstoreError as error:
        if model:
            raise
        log.warning("Recall is measured on images only, and text queries will be slower. %s", first_line(error))
        return np.empty((0, store.space.dimension), np.float32)
