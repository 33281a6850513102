"""Measures time and memory at a million rows and more, on stores made by a trivial encoder. Needs 6 GB of disk."""

import argparse
import shutil
import time
from pathlib import Path

import numpy as np

from embedstore.formats.footer import Space
from embedstore.formats.index import Index, write_index
from embedstore.formats.store.extras import LAYERS
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.rows import to_table
from embedstore.formats.store.writer import Writer, lock_store
from embedstore.prompts.vocabulary import WORDS
from embedstore.vectors import unit
from embedstore.web.labels import Change
from embedstore.web.site import Site
from pipelines.bench.processes import Measured, compare, measure, measure_command
from pipelines.report import machine, print_table, spread

# The classes of every index.
CLASSES = 1000

# The length of the default model's vectors.
DIMENSION = 768

# The rows of a clustered store that are made at a time. Each block has one pair of duplicates.
BLOCK_ROWS = 12_500

# What a user might write instead of `classify`. It holds the whole store in memory.
IN_MEMORY_SCRIPT = """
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

# The least that a rerun has to do: look at every file.
STAT_SCRIPT = """
import os, sys
for folder, _, names in os.walk(sys.argv[1]):
    for name in names:
        os.stat(f"{folder}/{name}")
"""


def encode_trivially(*arguments: object) -> Measured:
    """Runs and measures `pipelines.bench.trivial`, whose docstring explains the arguments."""
    return measure("-m", "pipelines.bench.trivial", *arguments)


def format_cost(run: Measured) -> str:
    return f"{run.seconds:.1f} s, {run.megabytes:,.0f} MB"


def print_costs(header: list[str], runs: dict[str, Measured]) -> None:
    print_table(header, [[name, format_cost(run)] for name, run in runs.items()])


def write_made_up_index(folder: Path, space: Space, prototypes: np.ndarray) -> None:
    """Writes an index of these prototypes, with numbers as the names of its classes and a random vocabulary."""
    ids = [str(number) for number in range(len(prototypes))]
    zeros = np.zeros(len(prototypes), np.float32)
    words = unit(np.random.default_rng(2).standard_normal((len(WORDS), space.dimension), np.float32))
    index = Index(space, ids, ids, prototypes, zeros, zeros.astype(bool), ["{label}"], 0.01, vocabulary=words)
    write_index(index, folder)


def measure_each_command(work: Path, name: str, dimension: int, rows: int) -> dict[str, Measured]:
    """Makes the store work/name from a made-up listing, with a random index, and runs each command on them once."""
    store = work / name
    index = work / f"{name}-index"
    predictions = work / f"{name}.parquet"
    first_encode = encode_trivially(work, store, dimension, rows)
    prototypes = unit(np.random.default_rng(1).standard_normal((CLASSES, dimension), np.float32))
    write_made_up_index(index, Snapshot.open(store).space, prototypes)
    return {
        "encode-images": first_encode,
        "encode-images again": encode_trivially(work, store, dimension, rows),
        "classify": measure_command("classify", store, "--index", index, "--out", predictions),
        "tag": measure_command("tag", store, "--index", index, "--out", work / "tags.parquet"),
        "evaluate": measure_command("evaluate", predictions),
        "evaluate, two runs": measure_command("evaluate", predictions, predictions),
        "sql": measure_command("sql", "FROM class_accuracy", "--predictions", predictions),
        "info": measure_command("info", store),
        "verify": measure_command("verify", store),
    }


def measure_tenfold(work: Path, rounds: int) -> None:
    """Prints how each command's cost grows from 100,000 rows to a million, and races `classify` against a script."""
    small_runs = measure_each_command(work, "100k", DIMENSION, 10**5)
    large_runs = measure_each_command(work, "1M", DIMENSION, 10**6)
    rows = []
    for name, small in small_runs.items():
        large = large_runs[name]
        rows.append([name, format_cost(small), format_cost(large), f"{large.seconds / small.seconds:.1f}"])
    print_table(["768 dimensions, 1,000 classes", "100,000 rows", "1,000,000 rows", "Ratio"], rows)
    rate = 10**6 / large_runs["encode-images"].seconds
    print(f"\nThe coordinator published {rate:,.0f} rows/s, start-up included.")

    store = work / "1M"
    index = work / "1M-index"
    programs = {
        "all in memory": lambda: measure("-c", IN_MEMORY_SCRIPT, store, index, work / "script.parquet"),
        "embedstore": lambda: measure_command("classify", store, "--index", index, "--out", work / "out.parquet"),
    }
    compare("classify, 1,000,000 rows", programs, rounds)


def write_clustered_store(store: str, space: Space, centres: np.ndarray, random: np.random.Generator) -> None:
    """Writes a million rows. Row n has the path n, and vectors near the centre `n % CLASSES`."""
    common_fields = {"source": "/", "width": 500, "height": 375, "encoder": "made-up"}
    with lock_store(store) as lock, Writer(store, space, lock) as writer:
        for first in range(0, 10**6, BLOCK_ROWS):
            numbers = np.arange(first, first + BLOCK_ROWS)
            noise = random.standard_normal((BLOCK_ROWS, DIMENSION), np.float32)
            vectors = unit(centres[numbers % CLASSES] + 0.03 * noise)
            vectors[1] = vectors[0]  # a pair for `duplicates` to find
            layers = LAYERS.pack(centres[numbers % CLASSES] + 0.03 * noise[::-1])
            rows = []
            for number, vector, layer in zip(numbers.tolist(), vectors, layers, strict=True):
                identity = {"uri": f"/{number}", "path": str(number), "content_hash": f"{number:016x}" * 4}
                perceptual_hash = int(random.integers(1 << 62))
                measured = {"embedding": vector, LAYERS.column: layer, "perceptual_hash": perceptual_hash}
                rows.append(common_fields | identity | measured)
            writer.append(to_table(rows, writer.schema))


def measure_review(store: str, index: Path) -> None:
    """Prints how long `review` takes to suggest a screen of images and to store their labels."""
    site = Site(Snapshot.open(store), index)
    session = site.session()
    seconds = []
    for _ in range(6):
        started = time.perf_counter()
        cards = session.suggested()
        true_labels = [Change(card.uri, str(int(card.path) % CLASSES), None) for card in cards]
        site.labels.set(true_labels)
        seconds.append(time.perf_counter() - started)
    site.close()
    print(f"review took {seconds[0]:.1f} s for its first screen, and {spread(seconds[1:])} for each of the next.")


def measure_learning(work: Path, _rounds: int) -> None:
    """Prints the cost of `refine`, `suggest`, `duplicates` and `review` on a million rows.

    The rows form clusters, because on noise `refine` would stop as soon as it saw that there is nothing to learn.
    """
    store = str(work / "store")
    index = work / "index"
    refined = work / "refined"
    labels = work / "labels.csv"

    random = np.random.default_rng(0)
    space = Space("made-up", "none", None, DIMENSION)
    centres = unit(random.standard_normal((CLASSES, DIMENSION), np.float32))
    write_clustered_store(store, space, centres, random)
    prototypes = unit(centres + 0.1 * random.standard_normal(centres.shape, np.float32))
    write_made_up_index(index, space, prototypes)
    labelled_rows = range(2, 2 + 4 * CLASSES)  # after the first pair of duplicates
    labels.write_text("path,label\n" + "".join(f"{number},{number % CLASSES}\n" for number in labelled_rows))

    refine = ["refine", store, "--index", index, "--out", refined]
    suggest = ["suggest", store, "--index", refined, "--count", 100, "--out", work / "suggestions.csv"]
    runs = {
        "refine": measure_command(*refine),
        "refine, 4 labels a class": measure_command(*refine, "--fit-on", labels),
        "suggest, 100 images": measure_command(*suggest),
    }
    duplicates = measure_command("duplicates", store, "--threshold", 0.97, "--format", "csv")
    runs["duplicates, with 80 pairs to find"] = duplicates
    print_costs(["768 dimensions, 1,000 classes", "1,000,000 rows"], runs)
    pair_count = len(duplicates.output.splitlines()) // 2
    print(f"\nduplicates found {pair_count} pairs.")
    measure_review(store, index)


def measure_ten_million(work: Path, _rounds: int) -> None:
    """Prints the cost of each command on ten million rows of short vectors."""
    runs = measure_each_command(work, "10M", 8, 10**7)
    print_costs(["8 dimensions, 1,000 classes", "10,000,000 rows"], runs)


def measure_rerun(work: Path, rounds: int) -> None:
    """Races `encode-images` on a million unchanged files against a script that only looks at each."""
    files = work / "files"
    store = work / "listed"
    for folder_number in range(1000):
        folder = files / str(folder_number)
        folder.mkdir(parents=True)
        for file_number in range(1000):
            (folder / f"image-{folder_number:04}{file_number:03}.jpg").touch()
    encode_trivially(files, store, DIMENSION)

    programs = {
        "os.walk and os.stat": lambda: measure("-c", STAT_SCRIPT, files),
        "embedstore": lambda: measure_command("encode-images", files, "--out", store),
    }
    compare("1,000,000 unchanged files", programs, rounds)


def measure_placeholders(work: Path, _rounds: int) -> None:
    """Prints the cost of `encode-images` when the same bytes turn up again and again."""
    runs = {}
    for rows in (10**5, 10**6):
        runs[f"{rows:,} rows"] = encode_trivially(work, work / str(rows), DIMENSION, rows, 1000)
    print_costs(["One image in 1,000 is the same", "encode-images"], runs)


PARTS = {
    "tenfold": measure_tenfold,
    "rerun": measure_rerun,
    "ten-million": measure_ten_million,
    "placeholders": measure_placeholders,
    "learning": measure_learning,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", type=Path, default=Path("build/scale"))
    parser.add_argument("--keep", action="store_true", help="leave the stores in place afterwards")
    options = parser.parse_args()

    print(machine())
    for part in options.only or PARTS:
        folder = options.work.resolve() / part
        folder.mkdir(parents=True)
        try:
            PARTS[part](folder, options.rounds)
        finally:
            if not options.keep:
                shutil.rmtree(folder)


if __name__ == "__main__":
    main()
