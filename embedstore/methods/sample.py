"""Rows of a store in memory: all of them, or an even sample of a bounded size."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.store.reader import Store
from embedstore.sources.labels import Labels, labels_for
from embedstore.vectors import Indices, Vectors, from_column

log = logging.getLogger(__name__)

OTHER = -1


@dataclass(frozen=True)
class Labelled:
    vectors: Vectors  # [rows, dim]
    classes: Indices  # [rows] positions in the ids that were asked for
    content_hashes: list[str]


def sample_vectors(store: Store, limit: int) -> Vectors:
    sizes = [len(store.read(part, ["size"])) for part in store.parts]
    if not sum(sizes):
        raise EmbedstoreError(f"{store.root} holds no image. Run encode-images first.")
    chosen = np.random.default_rng(0).choice(sum(sizes), min(limit, sum(sizes)), replace=False)
    return _take(store, sizes, np.sort(chosen))


def sample_labelled(
    store: Store,
    ids: Sequence[str],
    labels: Labels | None,
    *,
    limit: int,
    skip: frozenset[str] = frozenset(),
    keep_others: bool = False,
) -> Labelled:
    """The rows whose label is one of `ids`, copies counted once, but for the contents in `skip`.

    Given `labels`, the store's own are not looked at. With `keep_others`, any other label gives the class OTHER.
    """
    position, unknown = {class_id: n for n, class_id in enumerate(ids)}, Counter[str]()
    random, sizes, kept = np.random.default_rng(0), list[int](), dict[str, tuple[float, int, int]]()
    for part in store.parts:
        table, first = store.read(part, ["uri", "path", "label", "content_hash"]), sum(sizes)
        sizes.append(len(table))
        for row, (label, content) in enumerate(
            zip(_labels(table, labels), table["content_hash"].to_pylist(), strict=True)
        ):
            if label is None or content in skip:
                continue
            if label not in position:
                unknown[label] += 1
            if label in position or keep_others:
                kept.setdefault(content, (random.random(), first + row, position.get(label, OTHER)))
        if len(kept) > limit:  # the lowest lots so far are an even sample of all so far
            kept = dict(sorted(kept.items(), key=lambda item: item[1])[:limit])
    if labels:
        labels.report()
    if unknown:
        fate = "count as none of them" if keep_others else "are left out"
        log.warning("%d images have labels that are not classes, and %s: %s.", unknown.total(), fate, a_few(unknown))
    if all(class_ == OTHER for _, _, class_ in kept.values()):
        besides = f", besides the {len(skip):,} that the index was refined on" if skip else ""
        raise EmbedstoreError(f"No image of {store.root} is labelled with one of the classes {a_few(ids)}{besides}.")
    contents = sorted(kept, key=lambda content: kept[content][1])
    rows, classes = np.array([kept[content][1:] for content in contents]).T
    return Labelled(_take(store, sizes, rows), classes, contents)


def labels_in(store: Store, labels: Labels | None = None) -> list[str]:
    """Every label that an image of the store has, or is given."""
    parts = store.scan(["uri", "path"] if labels else ["label"])
    return sorted({label for part in parts for label in _labels(part, labels) if label is not None})


def _labels(table: pa.Table, labels: Labels | None) -> list[str | None]:
    return labels_for(table, labels) if labels else list(table["label"].to_pylist())


def _take(store: Store, sizes: Sequence[int], rows: Indices) -> Vectors:
    """`rows` ascend, and count through the parts in order."""
    vectors, first = np.empty((len(rows), store.space.dimension), np.float32), 0
    for part, size in zip(store.parts, sizes, strict=True):
        start, stop = rows.searchsorted([first, first + size])
        if start < stop:
            if len(column := store.read(part, ["embedding"])["embedding"]) != size:
                raise EmbedstoreError(f"{store.root} changed while it was being sampled. Let encode-images finish.")
            vectors[start:stop] = from_column(column)[rows[start:stop] - first]
        first += size
    return vectors
