"""Making a segment, and finding how much effort its searches need."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import faiss
import numpy as np
import pyarrow as pa

from embedstore.files.locations import storage_for
from embedstore.files.parquet import parse_parquet
from embedstore.formats.store.reader import Part, PartChanged, Store
from embedstore.retrieval.candidates import candidates
from embedstore.retrieval.places import NOWHERE, find_places
from embedstore.retrieval.segment import ROWS, Effort, Segment
from embedstore.vectors import Indices, Vectors, from_column

FEWEST_ROWS = 256  # to learn codes from
MOST_CODES = 384  # of 4 bits, for each row
ROWS_PER_LIST, TRAINING_ROWS_PER_LIST, ROUNDS = 2048, 48, 8
IMAGE_QUERIES = 200
TIES = 64  # true hits kept for each query, since copies of the tenth are as good as it is
RECALL = 0.997  # on the queries that the effort is chosen on, so that others get 0.99
CANDIDATES = (40, 80, 160, 320, 640, 1280, 2560, 5120)


def build_segment(store: Store, sizes: dict[str, int], texts: Vectors, progress: Callable[[], None]) -> Segment:
    """Of the parts in `sizes`, each as it is when its turn comes. `texts` [queries, dim] may be empty."""
    total, sample = sum(sizes.values()), np.empty((0, store.space.dimension), np.float32)
    codes = None
    if total >= FEWEST_ROWS:
        lists = max(1, total // ROWS_PER_LIST)
        codes = _trained(sample := _sample(store, sizes, max(8192, lists * TRAINING_ROWS_PER_LIST)), lists)
    queries = np.concatenate([sample[:IMAGE_QUERIES], texts])
    truth = faiss.ResultHeap(len(queries), TIES, keep_max=True)  # each query's true nearest rows
    parts, tables = [], []
    for uri in sizes:
        part, rows, vectors = _read(store, uri)
        parts.append(part)
        tables.append(rows)
        if codes is not None and len(vectors):
            scores, found = faiss.knn(queries, vectors, TIES, faiss.METRIC_INNER_PRODUCT)
            truth.add_result(scores, found + codes.ntotal)
            codes.add(vectors)
        progress()
    columns = [pa.concat_arrays([table[name] for table in tables]) for name in ROWS.names]
    segment = Segment(parts, np.cumsum([0, *map(len, tables)]), pa.record_batch(columns, ROWS), store.space.dimension)
    segment.codes = codes
    if codes is not None:
        truth.finalize()
        images = len(queries) - len(texts)
        # An image query is a stored row, whose first hit is itself and proves nothing.
        for kind, which, skip in (("image", slice(images), 1), ("text", slice(images, None), 0)):
            if len(queries[which]):
                best = [
                    rows[scores >= scores[9 + skip] - 1e-6]
                    for scores, rows in zip(truth.D[which], truth.I[which], strict=True)
                ]
                segment.efforts[kind] = _tune(segment, queries[which], best, skip=skip)
    return segment


def _sample(store: Store, sizes: dict[str, int], count: int) -> Vectors:
    random, share = np.random.default_rng(0), count / sum(sizes.values())
    every = (from_column(store.read(uri, ["embedding"])["embedding"]) for uri in sizes)
    return random.permutation(np.concatenate([vectors[random.random(len(vectors)) < share] for vectors in every]))


def _trained(sample: Vectors, lists: int) -> Any:
    dimension = sample.shape[1]
    count = max(n for n in range(1, min(MOST_CODES, max(dimension // 2, 32)) + 1) if not dimension % n)
    # Codes of the difference from the list's centre, which is much smaller than the vector itself.
    codes = faiss.index_factory(dimension, f"IVF{lists},PQ{count}x4fsr", faiss.METRIC_INNER_PRODUCT)
    codes.cp.niter = codes.pq.cp.niter = ROUNDS
    codes.cp.min_points_per_centroid = codes.pq.cp.min_points_per_centroid = 1
    # A GPU can learn the lists. FAISS scans these codes on a CPU only.
    on_gpu = faiss.index_cpu_to_all_gpus(faiss.IndexFlatIP(dimension)) if faiss.get_num_gpus() else None
    codes.clustering_index = on_gpu
    codes.train(sample)
    codes.clustering_index = None
    return codes


def _read(store: Store, uri: str) -> tuple[Part, pa.RecordBatch, Vectors]:
    storage = storage_for(uri)
    while True:
        part, data = Part(*storage.stat(uri)), storage.read(uri)
        with suppress(PartChanged):
            part.check()
            break
    table = store.checked(parse_parquet(data, uri, fix=f"Run: embedstore verify {store.root}"), uri)
    places = find_places(data, vectors := from_column(table["embedding"]))
    held = [vectors[row].tobytes() if place == NOWHERE else None for row, place in enumerate(places.tolist())]
    names = [table[name].cast(pa.large_string()).combine_chunks() for name in ROWS.names[:3]]
    return part, pa.record_batch([*names, places, pa.array(held, pa.large_binary())], ROWS), vectors


def _tune(segment: Segment, queries: Vectors, truths: list[Indices], *, skip: int) -> Effort:
    """Chosen on half of the queries and measured on the others. A hit is any row as good as the true tenth."""

    def recalls(effort: Effort, which: slice, counts: Sequence[int]) -> list[float]:
        hits = np.zeros(len(counts))
        for query, truth in zip(queries[which], truths[which], strict=True):
            is_hit = np.isin(candidates(segment, query, 10, None, effort=effort)[1], truth)
            hits += [np.clip(is_hit[:count].sum() - skip, 0, 10) for count in counts]
        return list((hits / (10 * len(queries[which]))).tolist())

    lists, even, odd = segment.codes.nlist, slice(0, None, 2), slice(1, None, 2)
    steps = sorted({math.ceil(lists / 2 ** (n / 2)) for n in range(15)})
    for effort in [*(Effort(probes, 640) for probes in steps), Effort(lists, CANDIDATES[-1])]:
        if (found := recalls(effort, even, CANDIDATES))[-1] >= RECALL:
            break
    enough = next(count for count, recall in zip(CANDIDATES, found, strict=True) if recall >= min(RECALL, found[-1]))
    effort = Effort(min(lists, math.ceil(1.5 * effort.probes)), 2 * enough)  # a margin, since the queries are few
    return replace(effort, recall=recalls(effort, odd, [effort.candidates])[0])
