"""Compares search with an exact scan, LanceDB and usearch (`pip install lancedb usearch`), by text and by image.

STORE... hold real vectors of the default model. The rows are drawn around those, with their covariance, unless --rows
is 0. The texts are ImageNet class names that `build-search` does not tune on.
"""

import argparse
import hashlib
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import faiss
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import embedstore
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.rows import to_table
from embedstore.formats.store.writer import Writer, lock_store
from embedstore.prompts.imagenet import imagenet_names
from embedstore.vectors import from_column, to_column, unit
from pipelines.bench.processes import measure_command
from pipelines.report import machine, print_table

# The number of image queries. There are as many text queries, and those come first.
QUERIES = 100

# The rows that are drawn and written at a time.
BLOCK_ROWS = 16_384

# Each filter keeps the rows whose number is a multiple of its step.
FILTER_STEPS = {"a tenth of the rows": 10, "one row in 1,000": 1000}
UNFILTERED = 1

# Returns the numbers of the ten best rows for a query vector.
Search = Callable[[np.ndarray], list[int]]


class Score(NamedTuple):
    """Holds the median time of one kind of query, and its mean recall@10."""

    milliseconds: float
    recall: float


class Result(NamedTuple):
    """Holds the scores of one program with one setting."""

    program: str
    setting: str
    texts: Score
    images: Score


def vectors_around(real: np.ndarray, rows: int, seed: int) -> Iterator[np.ndarray]:
    """Yields blocks of vectors. Each is a random real vector, plus noise that is shaped like the real covariance."""
    random = np.random.default_rng(seed)
    variances, axes = np.linalg.eigh(np.cov(real.T))
    noise_transform = (0.6 * axes * np.sqrt(variances.clip(min=0))).T.astype(np.float32)  # [dim, dim]
    for start in range(0, rows, BLOCK_ROWS):
        block_size = min(BLOCK_ROWS, rows - start)
        centres = real[random.integers(len(real), size=block_size)]
        noise = random.standard_normal(centres.shape, np.float32) @ noise_transform
        yield unit(centres + noise)


def made_up_row(number: int, vector: np.ndarray) -> dict:
    """Returns a row whose path is its number. Its width is `number % 1000`, for the filters to use."""
    return {
        "uri": f"/images/{number}",
        "source": "/images",
        "path": str(number),
        "width": number % 1000,
        "embedding": vector,
        "content_hash": hashlib.sha256(str(number).encode()).hexdigest(),
    }


def write_store(
    store: Path, real_store: Path, blocks: Iterator[np.ndarray], queries: np.ndarray
) -> dict[int, np.ndarray]:
    """Writes the vectors as a store, and returns the true best rows for each filter's step, as [queries, 10]."""
    steps = [UNFILTERED, *FILTER_STEPS.values()]
    heaps = {step: faiss.ResultHeap(len(queries), 10, keep_max=True) for step in steps}
    rows_written = 0
    with lock_store(str(store)) as lock, Writer(str(store), Snapshot.open(real_store).space, lock) as writer:
        for block in blocks:
            numbers = np.arange(rows_written, rows_written + len(block))
            rows = [made_up_row(number, vector) for number, vector in zip(numbers.tolist(), block, strict=True)]
            writer.append(to_table(rows, writer.schema))
            rows_written += len(block)

            scores = queries @ block.T
            for step, heap in heaps.items():
                passes = numbers % step == 0
                numbers_by_query = np.tile(numbers[passes], (len(queries), 1))
                heap.add_result(np.ascontiguousarray(scores[:, passes]), numbers_by_query)
    return {step: heap.I for step, heap in heaps.items()}


def score(search: Search, queries: np.ndarray, truth: np.ndarray) -> tuple[Score, Score]:
    """Runs the queries one at a time, and returns the score of the texts and that of the images."""
    search(queries[0])  # the warm-up
    milliseconds = []
    recalls = []
    for query, best_rows in zip(queries, truth, strict=True):
        started = time.perf_counter()
        hits = search(query)
        milliseconds.append(1000 * (time.perf_counter() - started))
        expected = best_rows[best_rows >= 0]  # a filter may leave fewer than ten rows
        recalls.append(np.isin(expected, hits).mean())
    texts = Score(np.median(milliseconds[:QUERIES]), np.mean(recalls[:QUERIES]))
    images = Score(np.median(milliseconds[QUERIES:]), np.mean(recalls[QUERIES:]))
    return texts, images


def build_exact(vectors: np.ndarray, _work: Path) -> dict[str, Search]:
    """Returns a search that scores every row. It has no settings."""
    return {"": lambda query: np.argpartition(vectors @ query, -10)[-10:]}


def build_lancedb(vectors: np.ndarray, work: Path) -> dict[str, Search]:
    """Builds LanceDB's IVF-PQ index, and returns a search for each of several settings."""
    import lancedb
    from lancedb.index import IvfPq

    rows = pa.table({"id": np.arange(len(vectors)), "vector": to_column(vectors)})
    table = lancedb.connect(work / "lance").create_table("rows", rows.to_reader(BLOCK_ROWS))
    partitions = max(1, len(vectors) // 2048)
    config = IvfPq("dot", num_partitions=partitions, num_sub_vectors=192, max_iterations=10, sample_rate=64)
    table.create_index("vector", config=config)

    def search(probes: int, refine_factor: int, query: np.ndarray) -> list[int]:
        request = table.search(query).distance_type("dot").nprobes(probes).refine_factor(refine_factor)
        hits = request.select(["id", "_distance"]).limit(10).to_arrow()
        return hits["id"].to_pylist()

    searches = {}
    for probes, refine_factor in ((4, 10), (16, 20), (64, 40), (192, 80)):
        searches[f"{probes} probes, {10 * refine_factor} reranked"] = partial(search, probes, refine_factor)
    return searches


def build_usearch(vectors: np.ndarray, _work: Path) -> dict[str, Search]:
    """Builds usearch's HNSW graph, and returns a search for each of several settings."""
    from usearch.index import Index

    index = Index(ndim=vectors.shape[1], metric="ip", dtype="f16")
    index.add(np.arange(len(vectors)), vectors)

    def search(expansion: int, query: np.ndarray) -> list[int]:
        index.expansion_search = expansion
        return index.search(query, 10).keys

    return {f"expansion {expansion}": partial(search, expansion) for expansion in (64, 256, 1024, 4096, 16384)}


PEERS = {"NumPy in memory": build_exact, "LanceDB IVF-PQ": build_lancedb, "usearch HNSW": build_usearch}


def private_bytes() -> int:
    """Returns this process's resident memory, without shared pages such as those of mapped files."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def measure_embedstore(store: Path, queries: np.ndarray, truths: dict[int, np.ndarray], text: str) -> list[Result]:
    """Scores our search with and without filters. It prints the cost of building, and of a whole command for `text`."""
    build = measure_command("build-search", store)
    print(f"embedstore: built in {build.seconds:.0f} s and {build.megabytes:,.0f} MB\n{build.output}")
    bytes_before = private_bytes()
    searcher = embedstore.Searcher(store)

    def search(query: np.ndarray, where: str | None = None) -> list[int]:
        hits = searcher.search(query[None], where=where)
        return [int(path) for path in hits["path"].to_pylist()]

    results = [Result("embedstore", "", *score(search, queries, truths[UNFILTERED]))]
    print(f"Private memory: {(private_bytes() - bytes_before) / 1e6:,.0f} MB")
    for name, step in FILTER_STEPS.items():
        filtered_search = partial(search, where=f"width % {step} = 0")
        results.append(Result("embedstore --where", name, *score(filtered_search, queries, truths[step])))

    cold_runs = [measure_command("search", store, text) for _ in range(3)]
    print("A cold command, s:", " ".join(f"{run.seconds:.2f}" for run in cold_runs))
    return results


def measure_peer(name: str, store: Path, queries: np.ndarray, truth: np.ndarray, work: Path) -> list[Result]:
    """Builds a peer's index of the store's vectors, and scores each of its settings."""
    vectors = read_vectors(store)
    started = time.perf_counter()
    searches = PEERS[name](vectors, work)
    print(f"{name}: built in {time.perf_counter() - started:.0f} s", flush=True)
    return [Result(name, setting, *score(search, queries, truth)) for setting, search in searches.items()]


def read_vectors(store: Path) -> np.ndarray:
    return from_column(pq.read_table(store / "embeddings")["embedding"])


def query_texts() -> list[str]:
    """Returns every tenth class name of ImageNet, alternately bare and in a prompt."""
    names = imagenet_names()[2::10]
    return [f"a photo of a {name}" if position % 2 else name for position, name in enumerate(names)]


def print_results(results: list[Result], row_count: int) -> None:
    rows = []
    for program, setting, texts, images in results:
        text_cells = [f"{texts.milliseconds:.1f}", f"{texts.recall:.3f}"]
        image_cells = [f"{images.milliseconds:.1f}", f"{images.recall:.3f}"]
        rows.append([program, setting, *text_cells, *image_cells])
    print_table([f"{row_count:,} rows", "Setting", "Text, ms", "Recall", "Image, ms", "Recall"], rows)


def draw(results: list[Result], file: Path, title: str) -> None:
    """Draws recall against time, in one panel for text queries and one for image queries."""
    from matplotlib.figure import Figure

    figure = Figure((8, 3.4), layout="constrained")
    text_axes, image_axes = figure.subplots(1, 2, sharey=True)
    for program in ["embedstore", *PEERS]:
        style = {"marker": "*", "ms": 12} if program == "embedstore" else {"marker": "o", "ms": 4}
        text_scores = [result.texts for result in results if result.program == program]
        image_scores = [result.images for result in results if result.program == program]
        for axes, points in ((text_axes, text_scores), (image_axes, image_scores)):
            milliseconds = [point.milliseconds for point in points]
            recalls = [point.recall for point in points]
            axes.semilogx(milliseconds, recalls, label=program, **style)
    for axes, kind in ((text_axes, "Text"), (image_axes, "Image")):
        axes.set(title=f"{kind} queries, {title}", xlabel="milliseconds a query", ylabel="recall@10")
        axes.spines[["top", "right"]].set_visible(False)
    image_axes.legend(frameon=False)
    figure.savefig(file, dpi=110)


def main(options: argparse.Namespace) -> None:
    """Holds out some real vectors as image queries, makes a store from the rest, and searches it with each program."""
    print(machine(), flush=True)
    real = np.concatenate([read_vectors(store) for store in options.stores])
    real = np.random.default_rng(0).permutation(real)
    image_queries, real_rows = real[:QUERIES], real[QUERIES:]
    texts = query_texts()
    text_queries = embedstore.Embedder(store=options.stores[0]).texts(texts)
    queries = np.concatenate([text_queries, image_queries])

    store = options.work / "store"
    blocks = vectors_around(real_rows, options.rows, seed=1) if options.rows else iter([real_rows])
    truths = write_store(store, options.stores[0], blocks, queries)

    results = measure_embedstore(store, queries, truths, texts[0])
    for name in options.peer:
        results.extend(measure_peer(name, store, queries, truths[UNFILTERED], options.work))
    print_results(results, options.rows or len(real_rows))
    if options.chart:
        draw(results, options.chart, f"{options.rows or len(real_rows):,} rows")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", metavar="STORE", nargs="+", type=Path)
    parser.add_argument("--rows", type=int, default=10**6)
    parser.add_argument("--peer", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/search").resolve())
    options = parser.parse_args()
    options.work.mkdir(parents=True)
    try:
        main(options)
    finally:
        shutil.rmtree(options.work)
