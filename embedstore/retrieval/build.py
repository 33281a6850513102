"""Making a segment, and finding how much effort its searches need."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from embedstore.faiss_library import faiss
from embedstore.formats.store.reader import Part, Store
from embedstore.retrieval.candidates import candidates
from embedstore.retrieval.segment import SearchParams, Segment, digest_of, vectors_of
from embedstore.storage.locations import storage_for
from embedstore.vectors import Indices, Vectors

FEWEST_ROWS = 256  # to learn codes from
MOST_CODES = 384  # of 4 bits, for each row
ROWS_PER_LIST, TRAINING_ROWS_PER_LIST, SMALLEST_SAMPLE, ROUNDS = 2048, 48, 8192, 8
IMAGE_QUERIES = 200
TIES = 64  # true hits kept for each query, since copies of the tenth are as good as it is
RECALL, MARGIN = 0.997, 1.2  # on the few queries that the effort is chosen on, so that others get 0.99
CANDIDATES = (160, 225, 320, 450, 640, 1280, 2560, 5120)
FEWEST_PROBES = 32  # a new image may lie between the clusters, where none of the stored ones that it is tuned on does
THREADS_SHARE_A_QUERY = 15  # FAISS's number for that way of scanning. By default each query gets one thread.


def build_segment(store: Store, sizes: dict[str, int], texts: Vectors, progress: Callable[[], None]) -> Segment:
    """Of the parts in `sizes`, each as it is when its turn comes. `texts` [queries, dim] may be empty."""
    total, sample = sum(sizes.values()), np.empty((0, store.space.dimension), np.float32)
    codes = None
    if total >= FEWEST_ROWS:
        lists = max(1, total // ROWS_PER_LIST)
        codes = _trained(sample := _sample(store, sizes, max(SMALLEST_SAMPLE, lists * TRAINING_ROWS_PER_LIST)), lists)
    queries = np.concatenate([sample[:IMAGE_QUERIES], texts])
    truth = faiss.ResultHeap(len(queries), TIES, keep_max=True)  # each query's true nearest rows
    parts, digests, starts = list[Part](), list[str](), [0]
    for uri in sizes:
        part, vectors = _read(store, uri)
        parts, digests, starts = [*parts, part], [*digests, digest_of(vectors)], [*starts, starts[-1] + len(vectors)]
        if codes is not None and len(vectors):
            scores, found = faiss.knn(queries, vectors, TIES, faiss.METRIC_INNER_PRODUCT)
            truth.add_result(scores, found + codes.ntotal)
            codes.add(vectors)
        progress()
    segment = Segment(parts, digests, np.array(starts))
    segment.codes = codes
    if codes is not None:
        truth.finalize()
        images = len(queries) - len(texts)
        # An image query is a stored row, whose first hit is itself and proves nothing.
        for kind, which, skip in (("image", slice(images), 1), ("text", slice(images, None), 0)):
            if len(queries[which]):
                best = [rows[x >= x[9 + skip] - 1e-6] for x, rows in zip(truth.D[which], truth.I[which], strict=True)]
                segment.efforts[kind] = _tune(segment, queries[which], best, skip=skip)
    return segment


def _sample(store: Store, sizes: dict[str, int], count: int) -> Vectors:
    def some(seed: int, uri: str) -> Vectors:
        vectors = _read(store, uri)[1]
        return vectors[np.random.default_rng(seed).random(len(vectors)) < count / sum(sizes.values())]

    with ThreadPoolExecutor(2, "sample") as readers:
        return np.random.default_rng(0).permutation(np.concatenate(list(readers.map(some, range(len(sizes)), sizes))))


def _trained(sample: Vectors, lists: int) -> Any:
    dimension = sample.shape[1]
    count = max(n for n in range(1, min(MOST_CODES, max(dimension // 2, 32)) + 1) if not dimension % n)
    # Codes of the difference from the list's centre, which is much smaller than the vector itself.
    ivf = faiss.index_factory(dimension, f"IVF{lists},PQ{count}x4fsr", faiss.METRIC_INNER_PRODUCT)
    ivf.implem = THREADS_SHARE_A_QUERY
    ivf.cp.niter = ivf.pq.cp.niter = ROUNDS
    ivf.cp.min_points_per_centroid = ivf.pq.cp.min_points_per_centroid = 1
    # A GPU can learn the lists. FAISS scans these codes on a CPU only.
    on_gpu = faiss.index_cpu_to_all_gpus(faiss.IndexFlatIP(dimension)) if faiss.get_num_gpus() else None
    ivf.clustering_index = on_gpu
    codes = faiss.IndexPreTransform(_rotation(sample[:SMALLEST_SAMPLE], count), ivf)
    codes.train(sample)
    ivf.clustering_index = None
    return codes


def _rotation(sample: Vectors, codes: int) -> Any:
    """Gives each code one direction in which the images vary much, and otherwise those in which they vary little.

    Its four bits then go where they count, and a search needs about a quarter of the candidates. The principal axes
    of each band are mixed at random, or the first few would be too much for one code each.
    """
    axes, random = np.linalg.eigh(np.cov(sample.T))[1].T, np.random.default_rng(0)
    bands = [np.linalg.qr(random.normal(size=(codes, codes)))[0] @ band for band in np.split(axes, len(axes) // codes)]
    rotation = faiss.LinearTransform(*axes.shape)
    faiss.copy_array_to_vector(np.stack(bands, axis=1).astype(np.float32).ravel(), rotation.A)
    rotation.is_trained = True
    return rotation


def _read(store: Store, uri: str) -> tuple[Part, Vectors]:
    def read(snapshot: Store) -> tuple[Part, Vectors]:
        part = Part(*storage_for(uri).stat(uri))
        return part, vectors_of(snapshot, part)

    return store.retrying(read)


def _tune(segment: Segment, queries: Vectors, truths: list[Indices], *, skip: int) -> SearchParams:
    """Chosen on half of the queries and measured on the others. A hit is any row as good as the true tenth."""

    def recalls(effort: SearchParams, which: slice, counts: Sequence[int]) -> list[float]:
        hits = np.zeros(len(counts))
        for query, truth in zip(queries[which], truths[which], strict=True):
            is_hit = np.isin(candidates(segment, query, 10, None, effort=effort)[1], truth)
            hits += [np.clip(is_hit[:count].sum() - skip, 0, 10) for count in counts]
        return list((hits / (10 * len(queries[which]))).tolist())

    lists, even, odd = segment.lists.nlist, slice(0, None, 2), slice(1, None, 2)
    steps = sorted({math.ceil(lists / 2 ** (n / 2)) for n in range(15)})
    for effort in [*(SearchParams(probes, 640) for probes in steps), SearchParams(lists, CANDIDATES[-1])]:
        if (found := recalls(effort, even, CANDIDATES))[-1] >= RECALL:
            break
    enough = next(count for count, recall in zip(CANDIDATES, found, strict=True) if recall >= min(RECALL, found[-1]))
    effort = SearchParams(min(lists, max(FEWEST_PROBES, math.ceil(MARGIN * effort.probes))), math.ceil(MARGIN * enough))
    return replace(effort, recall=recalls(effort, odd, [effort.candidates])[0])
