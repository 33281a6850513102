"""Time and memory at a million rows and more, on stores made by a trivial encoder. Needs 6 GB of disk."""

import argparse
import shutil
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from embedstore.formats.footer import Space
from embedstore.formats.index import Index, write_index
from embedstore.formats.store.reader import Store
from embedstore.formats.store.rows import to_table
from embedstore.formats.store.writer import Writer, lock_store
from embedstore.prompts.vocabulary import WORDS
from embedstore.vectors import unit
from embedstore.web.labels import Change
from embedstore.web.site import Site
from pipelines.bench.processes import Measured, measure
from pipelines.report import machine, print_table, spread

ALL_AT_ONCE = """
import sys, faiss, numpy as np, pyarrow as pa, pyarrow.parquet as pq
table = pq.read_table(sys.argv[1] + "/embeddings")
vectors = table["embedding"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
index = faiss.read_index(sys.argv[2] + "/index.faiss")
scores, classes = index.search(vectors, 5)
logits = vectors @ (index.reconstruct_n().T / 0.01)
logits -= scores[:, :1] / 0.01
probability = 1 / np.exp(logits, out=logits).sum(1)
columns = {"uri": table["uri"], "prediction": classes[:, 0], "score": scores[:, 0], "probability": probability}
pq.write_table(pa.table(columns), sys.argv[3])
"""

STAT = """
import os, sys
for folder, _, names in os.walk(sys.argv[1]):
    for name in names:
        os.stat(f"{folder}/{name}")
"""


def command(*arguments: object) -> Measured:
    return measure("-m", "embedstore", *arguments)


def write_classes(folder: Path, space: Space, prototypes: np.ndarray) -> None:
    ids, zeros = [str(n) for n in range(len(prototypes))], np.zeros(len(prototypes), np.float32)
    words = unit(np.random.default_rng(2).standard_normal((len(WORDS), space.dimension), np.float32))
    write_index(
        Index(space, ids, ids, prototypes, zeros, zeros.astype(bool), ["{label}"], 0.01, vocabulary=words), folder
    )


def fill(work: Path, name: str, dimension: int, rows: int) -> Measured:
    """The store work/name, from a made-up listing, and beside it an index of 1,000 classes."""
    made = measure("-m", "pipelines.bench.trivial", work, work / name, dimension, rows)
    prototypes = unit(np.random.default_rng(1).standard_normal((1000, dimension), np.float32))
    write_classes(work / f"{name}-index", Store.open(work / name).space, prototypes)
    return made


def compare(title: str, programs: dict, rounds: int) -> None:
    runs = defaultdict(list)
    for name, program in list(programs.items()) * rounds:
        runs[name].append(program())
    rows = (
        [name, spread([run.seconds for run in each]), f"{max(run.megabytes for run in each):,.0f}"]
        for name, each in runs.items()
    )
    print_table([title, "Seconds", "Peak MB"], rows)


def each_command(work: Path, name: str, dimension: int, rows: int) -> dict[str, Measured]:
    store, index, out = work / name, work / f"{name}-index", work / f"{name}.parquet"
    return {
        "encode-images": fill(work, name, dimension, rows),
        "encode-images again": measure("-m", "pipelines.bench.trivial", work, store, dimension, rows),
        "classify": command("classify", store, "--index", index, "--out", out),
        "tag": command("tag", store, "--index", index, "--out", work / "tags.parquet"),
        "evaluate": command("evaluate", out),
        "evaluate, two runs": command("evaluate", out, out),
        "sql": command("sql", "FROM class_accuracy", "--predictions", out),
        "info": command("info", store),
        "verify": command("verify", store),
    }


def cells(run: Measured) -> str:
    return f"{run.seconds:.1f} s, {run.megabytes:,.0f} MB"


def tenfold(work: Path, rounds: int) -> None:
    small, large = each_command(work, "100k", 768, 10**5), each_command(work, "1M", 768, 10**6)
    rows = (
        [name, cells(run), cells(large[name]), f"{large[name].seconds / run.seconds:.1f}"]
        for name, run in small.items()
    )
    print_table(["768 dimensions, 1,000 classes", "100,000 rows", "1,000,000 rows", "Ratio"], rows)
    print(f"\nThe coordinator published {10**6 / large['encode-images'].seconds:,.0f} rows/s, start-up included.")
    store, index, out = work / "1M", work / "1M-index", work / "out.parquet"
    programs = {
        "all in memory": lambda: measure("-c", ALL_AT_ONCE, store, index, work / "script.parquet"),
        "embedstore": lambda: command("classify", store, "--index", index, "--out", out),
    }
    compare("classify, 1,000,000 rows", programs, rounds)


def learning(work: Path, _: int) -> None:
    """On clusters, since on noise `refine` would stop as soon as it saw that there is nothing to learn."""
    random, space = np.random.default_rng(0), Space("made-up", "none", None, 768)
    centres, root = unit(random.standard_normal((1000, 768), np.float32)), str(work / "store")
    alike = {"source": "/", "width": 500, "height": 375, "encoder": "made-up"}
    with lock_store(root) as lock, Writer(root, space, lock) as writer:
        for first in range(0, 10**6, 12_500):
            numbers = range(first, first + 12_500)
            vectors = unit(centres[np.array(numbers) % 1000] + 0.03 * random.standard_normal((12_500, 768), np.float32))
            vectors[1] = vectors[0]
            rows = [
                alike | {"uri": f"/{n}", "path": str(n), "content_hash": f"{n:016x}" * 4, "embedding": vector}
                for n, vector in zip(numbers, vectors, strict=True)
            ]
            writer.append(to_table(rows, writer.schema))
    write_classes(work / "index", space, unit(centres + 0.1 * random.standard_normal(centres.shape, np.float32)))
    (work / "labels.csv").write_text("path,label\n" + "".join(f"{n},{n % 1000}\n" for n in range(2, 4002)))
    refine = ["refine", root, "--index", work / "index", "--out", work / "refined"]
    runs = {
        "refine": command(*refine),
        "refine, 4 labels a class": command(*refine, "--fit-on", work / "labels.csv"),
        "suggest, 100 images": command(
            "suggest", root, "--index", work / "refined", "--count", 100, "--out", work / "s.csv"
        ),
        "duplicates, with 80 pairs to find": command("duplicates", root, "--format", "csv"),
    }
    print_table(["768 dimensions, 1,000 classes", "1,000,000 rows"], ([name, cells(run)] for name, run in runs.items()))
    print(f"\nduplicates found {len(runs['duplicates, with 80 pairs to find'].output.splitlines()) // 2} pairs.")
    site, seconds = Site(Store.open(root), work / "index"), []
    session = site.session()
    for _ in range(6):
        started, cards = time.perf_counter(), session.suggested()
        site.labels.set([Change(card.uri, str(int(card.path) % 1000), None) for card in cards])
        seconds.append(time.perf_counter() - started)
    site.close()
    print(f"review took {seconds[0]:.1f} s for its first screen, and {spread(seconds[1:])} for each of the next.")


def ten_million(work: Path, _: int) -> None:
    runs = each_command(work, "10M", 8, 10**7)
    print_table(["8 dimensions, 1,000 classes", "10,000,000 rows"], ([name, cells(run)] for name, run in runs.items()))


def rerun(work: Path, rounds: int) -> None:
    for folder in range(1000):
        (work / "files" / str(folder)).mkdir(parents=True)
        for n in range(1000):
            (work / "files" / str(folder) / f"image-{folder:04}{n:03}.jpg").touch()
    measure("-m", "pipelines.bench.trivial", work / "files", work / "listed", 768)
    programs = {
        "os.walk and os.stat": lambda: measure("-c", STAT, work / "files"),
        "embedstore": lambda: command("encode-images", work / "files", "--out", work / "listed"),
    }
    compare("1,000,000 unchanged files", programs, rounds)


def placeholders(work: Path, _: int) -> None:
    runs = {
        rows: measure("-m", "pipelines.bench.trivial", work, work / str(rows), 768, rows, 1000)
        for rows in (10**5, 10**6)
    }
    print_table(
        ["One image in 1,000 is the same", "encode-images"],
        ([f"{rows:,} rows", cells(run)] for rows, run in runs.items()),
    )


PARTS = {
    "tenfold": tenfold,
    "rerun": rerun,
    "ten-million": ten_million,
    "placeholders": placeholders,
    "learning": learning,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", type=Path, default=Path("build/scale"))
    parser.add_argument("--keep", action="store_true", help="leave the stores in place afterwards")
    options = parser.parse_args()
    print(machine())
    for part in options.only or PARTS:
        (folder := options.work.resolve() / part).mkdir(parents=True)
        try:
            PARTS[part](folder, options.rounds)
        finally:
            if not options.keep:
                shutil.rmtree(folder)
