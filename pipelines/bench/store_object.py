"""Measures `embedstore.Store`: opening a store, and `vectors()` against reading the same column with pyarrow.

Each contender is a new process. The store is made of random vectors if it does not exist.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import numpy as np

from embedstore.formats.footer import Space
from embedstore.formats.store.rows import to_table
from embedstore.formats.store.writer import PART_ROWS, Writer, lock_store
from embedstore.vectors import unit
from pipelines.bench.processes import measure
from pipelines.bench.rounds import median_ratio, run_interleaved
from pipelines.bench.search import made_up_row
from pipelines.report import machine, print_table, spread

DIMENSION = 768

# Prints the seconds that the statement takes, and by how many bytes it raises the process's peak memory.
SCRIPT = """
import json, re, sys, time
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
root = sys.argv[1]
{set_up}
peak_before = peak()
started = time.perf_counter()
{statement}
print(json.dumps([time.perf_counter() - started, peak() - peak_before]))
"""
BASELINE = "pyarrow's read_table of the column"
CONTENDERS = {
    BASELINE: (
        "import pyarrow.dataset, pyarrow.parquet as pq",
        "pq.read_table(root + '/embeddings', columns=['embedding'])",
    ),
    "Store.vectors()": ("import embedstore; store = embedstore.Store(root)", "store.vectors()"),
    "import embedstore, and open the store": ("", "import embedstore; embedstore.Store(root)"),
}


def write_random_store(root: Path, rows: int) -> None:
    """Writes a store in which every part holds the same random unit vectors."""
    vectors = unit(np.random.default_rng(0).standard_normal((PART_ROWS, DIMENSION), np.float32))
    with lock_store(str(root)) as lock, Writer(str(root), Space("random", "none", None, DIMENSION), lock) as writer:
        for start in range(0, rows, PART_ROWS):
            numbered = enumerate(vectors[: rows - start], start)
            writer.append(to_table([made_up_row(number, vector) for number, vector in numbered], writer.schema))


def run_contender(name: str, store: Path) -> tuple[float, int]:
    """Returns the seconds and the added bytes of one run."""
    set_up, statement = CONTENDERS[name]
    seconds, added_bytes = json.loads(measure("-c", SCRIPT.format(set_up=set_up, statement=statement), store).output)
    return seconds, added_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3, help="0 only makes the store")
    options = parser.parse_args()
    if not options.store.exists():
        write_random_store(options.store.absolute(), options.rows)
    if not options.rounds:
        return
    print(machine())

    programs = {name: partial(run_contender, name, options.store) for name in CONTENDERS}
    programs[BASELINE]()  # brings the files into the page cache
    results = run_interleaved(programs, options.rounds)
    baseline_seconds = [seconds for seconds, _ in results[BASELINE]]
    rows = []
    for name, runs in results.items():
        times = [seconds for seconds, _ in runs]
        megabytes = max(added_bytes for _, added_bytes in runs) / 1e6
        rows.append([name, spread(times, 2), f"{median_ratio(times, baseline_seconds):.2f}", f"{megabytes:,.0f}"])
    print_table(["Step", "Seconds", "Against pyarrow", "Added MB"], rows)


if __name__ == "__main__":
    main()
