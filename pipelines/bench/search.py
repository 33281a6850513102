"""Search beside an exact scan, LanceDB and usearch (`pip install lancedb usearch`), on text and image queries.

STORE... hold real vectors of the default model. The rows are drawn around those, with their covariance, unless --rows
is 0. The texts are ImageNet class names that `build-search` does not tune on.
"""

import argparse
import hashlib
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import faiss
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import embedstore
from embedstore.formats.store.reader import Store
from embedstore.formats.store.rows import to_table
from embedstore.formats.store.writer import Writer, lock_store
from embedstore.prompts.imagenet import imagenet_names
from embedstore.vectors import from_column, unit
from pipelines.bench.processes import measure
from pipelines.report import machine, print_table

QUERIES, BLOCK = 100, 16_384
FILTERS = {"a tenth of the rows": 10, "one row in 1,000": 1000}
Search = Callable[[np.ndarray], list[int]]


def drawn(real: np.ndarray, rows: int, seed: int) -> Iterator[np.ndarray]:
    random, (variances, axes) = np.random.default_rng(seed), np.linalg.eigh(np.cov(real.T))
    spread = (0.6 * axes * np.sqrt(variances.clip(min=0))).T.astype(np.float32)
    for start in range(0, rows, BLOCK):
        centres = real[random.integers(len(real), size=min(BLOCK, rows - start))]
        yield unit(centres + random.standard_normal(centres.shape, np.float32) @ spread)


def fill(root: Path, like: Path, blocks: Iterator[np.ndarray], queries: np.ndarray) -> dict[int, np.ndarray]:
    """Row n has the path n and the width n % 1000. Gives the true top 10 among every row, tenth and thousandth."""
    heaps, first = {step: faiss.ResultHeap(len(queries), 10, keep_max=True) for step in (1, *FILTERS.values())}, 0
    with lock_store(str(root)) as lock, Writer(str(root), Store.open(like).space, lock) as writer:
        for block in blocks:
            numbers, scores = np.arange(first, first := first + len(block)), queries @ block.T
            rows = [
                {"uri": f"/images/{n}", "source": "/images", "path": str(n), "width": n % 1000, "embedding": vector}
                | {"content_hash": hashlib.sha256(b"%d" % n).hexdigest()}
                for n, vector in zip(numbers.tolist(), block, strict=True)
            ]
            writer.append(to_table(rows, writer.schema))
            for step, heap in heaps.items():
                kept = numbers % step == 0
                heap.add_result(np.ascontiguousarray(scores[:, kept]), np.tile(numbers[kept], (len(queries), 1)))
    return {step: heap.I for step, heap in heaps.items()}


def score(search: Search, queries: np.ndarray, truth: np.ndarray) -> list[float]:
    """The median milliseconds and the recall@10, for texts and then for images, one query at a time."""
    search(queries[0])
    times, recalls = [], []
    for query, best in zip(queries, truth, strict=True):
        started, found = time.perf_counter(), search(query)
        times.append(1000 * (time.perf_counter() - started))
        recalls.append(np.isin(best[best >= 0], found).mean())  # a filter may leave fewer than ten rows
    return [x for half in np.split(np.array([times, recalls]), 2, 1) for x in (np.median(half[0]), half[1].mean())]


def exact(vectors: np.ndarray, _: Path) -> dict[str, Search]:
    return {"": lambda query: np.argpartition(vectors @ query, -10)[-10:]}


def lance(vectors: np.ndarray, work: Path) -> dict[str, Search]:
    import lancedb
    from lancedb.index import IvfPq

    from embedstore.vectors import to_column

    rows = pa.table({"id": np.arange(len(vectors)), "vector": to_column(vectors)})
    table = lancedb.connect(work / "lance").create_table("rows", rows.to_reader(BLOCK))
    lists = max(1, len(vectors) // 2048)
    table.create_index(
        "vector", config=IvfPq("dot", num_partitions=lists, num_sub_vectors=192, max_iterations=10, sample_rate=64)
    )

    def search(probes: int, refine: int) -> Search:
        def one(query: np.ndarray) -> list[int]:
            asked = table.search(query).distance_type("dot").nprobes(probes).refine_factor(refine)
            return asked.select(["id", "_distance"]).limit(10).to_arrow()["id"].to_pylist()

        return one

    return {f"{p} probes, {10 * r} reranked": search(p, r) for p, r in ((4, 10), (16, 20), (64, 40), (192, 80))}


def hnsw(vectors: np.ndarray, _: Path) -> dict[str, Search]:
    from usearch.index import Index

    index = Index(ndim=vectors.shape[1], metric="ip", dtype="f16")
    index.add(np.arange(len(vectors)), vectors)

    def search(expansion: int) -> Search:
        def one(query: np.ndarray) -> list[int]:
            index.expansion_search = expansion
            return index.search(query, 10).keys

        return one

    return {f"expansion {each}": search(each) for each in (64, 256, 1024, 4096, 16384)}


PEERS = {"NumPy in memory": exact, "LanceDB IVF-PQ": lance, "usearch HNSW": hnsw}


def ours(store: Path, queries: np.ndarray, truths: dict[int, np.ndarray], text: str) -> list[list]:
    built, process = measure("-m", "embedstore", "build-search", store), psutil.Process()
    print(f"embedstore: built in {built.seconds:.0f} s and {built.megabytes:,.0f} MB\n{built.output}")
    before, searcher = (memory := process.memory_info()).rss - memory.shared, embedstore.Searcher(store)

    def search(where: str | None) -> Search:
        return lambda query: list(map(int, searcher.search(query[None], where=where)["path"].to_pylist()))

    rows = [["embedstore", "", *score(search(None), queries, truths[1])]]
    print(f"Private memory: {((memory := process.memory_info()).rss - memory.shared - before) / 1e6:,.0f} MB")
    for name, step in FILTERS.items():
        rows.append(["embedstore --where", name, *score(search(f"width % {step} = 0"), queries, truths[step])])
    print(
        "A cold command, s:", *(f"{measure('-m', 'embedstore', 'search', store, text).seconds:.2f}" for _ in range(3))
    )
    return rows


def draw(rows: list[list], file: Path, title: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 3.4), layout="constrained")
    for axes, kind, column in zip(figure.subplots(1, 2, sharey=True), ("Text", "Image"), (2, 4), strict=True):
        for name in ["embedstore", *PEERS]:
            points = np.array([row[column : column + 2] for row in rows if row[0] == name]).reshape(-1, 2)
            axes.semilogx(
                *points.T, marker="*" if name == "embedstore" else "o", ms=12 if name == "embedstore" else 4, label=name
            )
        axes.set(title=f"{kind} queries, {title}", xlabel="milliseconds a query", ylabel="recall@10")
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(file, dpi=110)


def main(options: argparse.Namespace) -> None:
    print(machine(), flush=True)
    real = np.concatenate([from_column(pq.read_table(each / "embeddings")["embedding"]) for each in options.stores])
    real, store = np.random.default_rng(0).permutation(real), options.work / "store"
    names = [f"a photo of a {name}" if n % 2 else name for n, name in enumerate(imagenet_names()[2::10])]
    queries = np.concatenate([embedstore.Embedder(store=options.stores[0]).texts(names), real[:QUERIES]])
    blocks = drawn(real[QUERIES:], options.rows, 1) if options.rows else iter([real[QUERIES:]])
    truths = fill(store, options.stores[0], blocks, queries)
    rows = ours(store, queries, truths, names[0])
    for name in options.peer:
        vectors, started = from_column(pq.read_table(store / "embeddings")["embedding"]), time.perf_counter()
        settings = PEERS[name](vectors, options.work)
        print(f"{name}: built in {time.perf_counter() - started:.0f} s", flush=True)
        rows += [[name, setting, *score(search, queries, truths[1])] for setting, search in settings.items()]
    print_table(
        [f"{options.rows or len(real) - QUERIES:,} rows", "Setting", "Text, ms", "Recall", "Image, ms", "Recall"],
        ([*row[:2], *(f"{x:.{3 if n % 2 else 1}f}" for n, x in enumerate(row[2:]))] for row in rows),
    )
    if options.chart:
        draw(rows, options.chart, f"{options.rows:,} rows")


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
