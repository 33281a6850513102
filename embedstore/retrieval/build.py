"""Builds one segment of the search index: trains its codes, adds the rows, and has its searches tuned."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from embedstore.faiss_library import faiss
from embedstore.formats.store.reader import Part, Snapshot
from embedstore.retrieval.segment import Segment, digest_of, vectors_of
from embedstore.retrieval.tuning import TRUE_NEIGHBOURS, tune_segment
from embedstore.storage.locations import storage_for
from embedstore.vectors import Vectors

MIN_ROWS_FOR_CODES = 256  # Fewer rows are too few to learn codes from, so all of them are candidates.
MAX_CODES = 384  # The most 4-bit codes that one row gets.
ROWS_PER_LIST = 2048  # The average length of an inverted list.
TRAINING_ROWS_PER_LIST = 48  # The size of the training sample, for each inverted list.
MIN_SAMPLE_ROWS = 8192  # The smallest training sample. The rotation is learned from this many rows too.
KMEANS_ROUNDS = 8  # The iterations of k-means, for the lists and for the codes.
IMAGE_QUERIES = 200  # The number of stored rows that serve as test queries.
THREADS_SHARE_A_QUERY = 15  # FAISS's number for that way of scanning. By default each query gets one thread.


def build_segment(
    store: Snapshot, sizes: dict[str, int], text_queries: Vectors, progress: Callable[[], None]
) -> Segment:
    """Builds a segment of the files in `sizes`, which gives the number of rows for each uri.

    Each file is read as it is when its turn comes. `text_queries` [queries, dim] may be empty.
    """
    total_rows = sum(sizes.values())
    sample = np.empty((0, store.space.dimension), np.float32)
    codes = None
    if total_rows >= MIN_ROWS_FOR_CODES:
        list_count = max(1, total_rows // ROWS_PER_LIST)
        sample = _sample_rows(store, sizes, max(MIN_SAMPLE_ROWS, list_count * TRAINING_ROWS_PER_LIST))
        codes = _train_codes(sample, list_count)

    queries = np.concatenate([sample[:IMAGE_QUERIES], text_queries])
    true_nearest = faiss.ResultHeap(len(queries), TRUE_NEIGHBOURS, keep_max=True)
    parts = []
    digests = []
    starts = [0]
    for uri in sizes:
        part, vectors = _read_current(store, uri)
        parts.append(part)
        digests.append(digest_of(vectors))
        starts.append(starts[-1] + len(vectors))
        if codes is not None and len(vectors):
            scores, rows = faiss.knn(queries, vectors, TRUE_NEIGHBOURS, faiss.METRIC_INNER_PRODUCT)
            true_nearest.add_result(scores, rows + codes.ntotal)
            codes.add(vectors)
        progress()

    segment = Segment(parts, digests, np.array(starts))
    segment.codes = codes
    if codes is not None:
        true_nearest.finalize()
        image_count = len(queries) - len(text_queries)
        segment.search_params = tune_segment(segment, queries, image_count, true_nearest.D, true_nearest.I)
    return segment


def _sample_rows(store: Snapshot, sizes: dict[str, int], count: int) -> Vectors:
    """Returns about `count` random rows of those files, in random order."""
    share = count / sum(sizes.values())

    def sample_file(seed: int, uri: str) -> Vectors:
        _, vectors = _read_current(store, uri)
        is_drawn = np.random.default_rng(seed).random(len(vectors)) < share
        return vectors[is_drawn]

    seeds = range(len(sizes))
    with ThreadPoolExecutor(2, "sample") as readers:
        sample = np.concatenate(list(readers.map(sample_file, seeds, sizes)))
    return np.random.default_rng(0).permutation(sample)


def _codes_per_row(dimension: int) -> int:
    """Returns the largest allowed number of codes that divides the dimension."""
    limit = min(MAX_CODES, max(dimension // 2, 32))
    return max(count for count in range(1, limit + 1) if dimension % count == 0)


def _train_codes(sample: Vectors, list_count: int) -> Any:
    """Returns an empty FAISS index, trained on the sample: a rotation, then inverted lists of 4-bit codes."""
    dimension = sample.shape[1]
    code_count = _codes_per_row(dimension)
    # The codes describe the difference from the list's centre, which is much smaller than the vector itself.
    ivf = faiss.index_factory(dimension, f"IVF{list_count},PQ{code_count}x4fsr", faiss.METRIC_INNER_PRODUCT)
    ivf.implem = THREADS_SHARE_A_QUERY
    for kmeans in (ivf.cp, ivf.pq.cp):
        kmeans.niter = KMEANS_ROUNDS
        kmeans.min_points_per_centroid = 1

    # A GPU can learn the lists. FAISS scans these codes on a CPU only.
    on_gpu = None  # FAISS keeps only a pointer, so this name keeps the object alive during training.
    if faiss.get_num_gpus():
        on_gpu = faiss.index_cpu_to_all_gpus(faiss.IndexFlatIP(dimension))
    ivf.clustering_index = on_gpu
    rotation = _learn_rotation(sample[:MIN_SAMPLE_ROWS], code_count)
    codes = faiss.IndexPreTransform(rotation, ivf)
    codes.train(sample)
    ivf.clustering_index = None
    return codes


def _learn_rotation(sample: Vectors, code_count: int) -> Any:
    """Returns a rotation that shares the sample's variance evenly among the codes.

    Each code gets one direction in which the images vary much, and otherwise those in which they vary little. Its
    four bits then go where they count, and a search needs about a quarter of the candidates. The principal axes
    of each band are mixed at random, or the first few would be too much for one code each.
    """
    _, eigenvectors = np.linalg.eigh(np.cov(sample.T))
    axes = eigenvectors.T  # [dim, dim], by rising variance
    random = np.random.default_rng(0)
    bands = []
    for band in np.split(axes, len(axes) // code_count):  # [codes, dim]
        mixing, _ = np.linalg.qr(random.normal(size=(code_count, code_count)))
        bands.append(mixing @ band)
    matrix = np.stack(bands, axis=1).astype(np.float32)  # [codes, bands, dim]

    rotation = faiss.LinearTransform(*axes.shape)
    faiss.copy_array_to_vector(matrix.ravel(), rotation.A)
    rotation.is_trained = True
    return rotation


def _read_current(store: Snapshot, uri: str) -> tuple[Part, Vectors]:
    """Returns the file's present version and its vectors, and reads again if a writer replaces it meanwhile."""

    def read(snapshot: Snapshot) -> tuple[Part, Vectors]:
        part = Part(*storage_for(uri).stat(uri))
        return part, vectors_of(snapshot, part)

    return store.retrying(read)
