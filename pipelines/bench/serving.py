"""Measures columns, `search --all`, `discover` and `serve` on a million rows, drawn around the rows of a real STORE."""

import argparse
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import urllib3

import embedstore
from embedstore.formats.index import read_index, write_index
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.rows import to_rows, to_table
from embedstore.formats.store.writer import Writer, lock_store
from embedstore.vectors import unit
from embedstore.web.collection import Collection
from embedstore.web.labels import Change, Labels
from pipelines.bench.processes import compare, measure_command
from pipelines.report import machine

# The rows of the store.
ROWS = 10**6

# The images in the one large group.
GROUP_SIZE = 200_000

# The clients that send images to the server at once.
CLIENTS = 16

# The time of classifying is reported in this many equal periods.
PERIODS = 5

TOKEN = "a-token-for-the-benchmark"


def made_up_row(number: int, vector: np.ndarray) -> dict:
    return {
        "uri": f"/x/{number}.jpg",
        "source": "/x",
        "path": f"{number}.jpg",
        "content_hash": f"{number:016x}" * 4,
        "size": number % 100,
        "embedding": vector,
    }


def write_store(real: Snapshot, store: Path) -> None:
    """Writes a store of ROWS rows. The first are real ones, so that the first screen has pictures."""
    real_rows = to_rows(real.read(real.parts[0], ["uri", "source", "path", "size", "content_hash", "embedding"]))
    real_vectors = np.stack([row["embedding"] for row in real_rows])
    random = np.random.default_rng(0)
    with lock_store(str(store)) as lock, Writer(str(store), real.space, lock) as writer:
        writer.append(to_table(real_rows, writer.schema))
        for numbers in np.array_split(np.arange(len(real_rows), ROWS), 80):
            noise = random.standard_normal((len(numbers), 768), np.float32)
            vectors = unit(real_vectors[numbers % len(real_rows)] + 0.01 * noise)
            rows = [made_up_row(number, vector) for number, vector in zip(numbers.tolist(), vectors, strict=True)]
            writer.append(to_table(rows, writer.schema))


def write_tables(labels_file: Path, columns_file: Path) -> None:
    """Writes a table of labels, and a table of ten columns of various types, for nearly all the made-up rows."""
    with labels_file.open("w") as labels, columns_file.open("w") as columns:
        labels.write("path,label\n")
        columns.write("path,sku,supplier,price,stock,day,c6,c7,c8,c9,c10\n")
        for row in range(2000, ROWS):
            labels.write(f"{row}.jpg,c{row % 10}\n")
            product = f"S{row // 3},maker {row % 50},{row % 100}.5,{row % 7},2025-03-{row % 28 + 1:02}"
            filler = f"{row},a,b{row % 9},true,{row % 13}"
            columns.write(f"{row}.jpg,{product},{filler}\n")


def measure_commands(store: Path, index: Path, work: Path) -> None:
    """Prints the cost of the commands that change labels and columns, and of reading before and after them."""
    labels_file = work / "labels.csv"
    columns_file = work / "table.csv"
    write_tables(labels_file, columns_file)

    classify = partial(measure_command, "classify", store, "--index", index, "--out", work / "p.parquet")
    search = partial(measure_command, "search", store)
    attach = partial(measure_command, "attach", store, columns_file)
    undo = partial(measure_command, "undo", store)
    all_matches = ["--all", "--out", work / "all.parquet"]

    search("a church", *all_matches)  # the warm-up
    without_columns = {
        "classify": classify,
        "search --where size": partial(search, "a church", "--where", "size < 10"),
        "search --all a church": partial(search, "a church", *all_matches),
        "search --all a zebra": partial(search, "a zebra", *all_matches),
    }
    compare("Without columns", without_columns, rounds=3)

    once_each = {
        "discover": partial(measure_command, "discover", store, "--out", work / "groups"),
        "tag": partial(measure_command, "tag", store, "--index", index, "--out", work / "tags.parquet"),
        "label": partial(measure_command, "label", store, labels_file),
        "undo of label": undo,
        "attach": attach,
        "undo of attach": undo,
        "attach again": attach,
    }
    compare("Once each", once_each, rounds=1)

    with_columns = {"classify": classify, "search --where price": partial(search, "a church", "--where", "price < 10")}
    compare("With ten columns", with_columns, rounds=3)


def measure_questions(store: Path, index: Path, work: Path) -> None:
    """Prints the cost of three questions in one pass, and of one large group."""
    three_indexes = []
    for question in ("category", "colour", "background"):
        write_index(replace(read_index(index), question=question), work / question)
        three_indexes.extend(["--index", work / question])
    one_index = ["--index", work / "category"]

    group_rows = range(5000, 5000 + GROUP_SIZE)
    (work / "group.csv").write_text("path,batch\n" + "".join(f"{row}.jpg,large\n" for row in group_rows))
    measure_command("attach", store, work / "group.csv")

    classify = partial(measure_command, "classify", store, "--out", work / "q.parquet")
    classify_group = partial(classify, *one_index, "--where", "batch = 'large'")
    programs = {
        "one question": partial(classify, *one_index),
        "three questions": partial(classify, *three_indexes),
        f"{GROUP_SIZE:,} images": classify_group,
        "the same as one group": partial(classify_group, "--group-by", "batch"),
    }
    compare("Questions and groups", programs, rounds=3)


def measure_page_labels(store: Path, index_folder: Path) -> None:
    """Prints the time from a click until its label is stored and read back, without the HTTP around it."""
    index = read_index(index_folder)
    collection = Collection(Snapshot.open(store), [index])
    labels = Labels(collection)
    collection.warm_up(threading.Event())

    def label_of(uri: str) -> str | None:
        return collection.find("uri", [uri])["label"][0].as_py()

    new_label = index.class_ids[0]
    milliseconds = []
    for row in np.random.default_rng(0).integers(5000, ROWS, 100):
        uri = f"/x/{row}.jpg"
        shown_label = label_of(uri)
        started = time.perf_counter()
        labels.set([Change(uri, new_label, shown_label)])
        assert label_of(uri) == new_label
        milliseconds.append(1000 * (time.perf_counter() - started))
    labels.close()
    print(f"\nA label from the page: {np.median(milliseconds):.0f} ms, and at most {max(milliseconds):.0f} ms")


def median_milliseconds(call: Callable[[], object]) -> float:
    """Returns the median time of 100 calls."""
    milliseconds = []
    for _ in range(100):
        started = time.perf_counter()
        call()
        milliseconds.append(1000 * (time.perf_counter() - started))
    return round(np.median(milliseconds), 1)


def measure_load(pool: urllib3.PoolManager, address: str, server_pid: int, photos: list[bytes], seconds: int) -> None:
    """Has many clients classify photos for `seconds`. Prints the rate and the server's memory after each period."""

    def run_client(deadline: float, client_number: int) -> list[int]:
        statuses = []
        photo_number = client_number
        while time.monotonic() < deadline:
            fields = {"image": ("a.jpg", photos[photo_number % len(photos)])}
            statuses.append(pool.request("POST", f"{address}api/classify", fields=fields).status)
            photo_number += CLIENTS
        return statuses

    with ThreadPoolExecutor(CLIENTS) as clients:
        for _ in range(PERIODS):
            started = time.monotonic()
            deadline = started + seconds / PERIODS
            statuses = []
            for client_statuses in clients.map(partial(run_client, deadline), range(CLIENTS)):
                statuses.extend(client_statuses)
            rate = len(statuses) / (time.monotonic() - started)
            megabytes = psutil.Process(server_pid).memory_info().rss / 1e6
            print(f"{CLIENTS} clients: {rate:.1f} images/s, statuses {set(statuses)}, {megabytes:,.0f} MB", flush=True)


@contextmanager
def running_server(store: Path, index: Path) -> Iterator[tuple[str, int]]:
    """Runs `serve` on a free port of loopback, and yields the address that it prints and its process id."""
    command = [sys.executable, "-m", "embedstore", "serve", store, "--index", index, "--port", "0"]
    environment = os.environ | {"EMBEDSTORE_TOKEN": TOKEN}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            yield server.stdout.readline().split()[1], server.pid
        finally:
            server.terminate()


def measure_server(store: Path, index: Path, photos: list[bytes], seconds: int) -> None:
    """Prints the time of a search in this process. Then it starts `serve`, and measures its API."""
    searcher = embedstore.Searcher(store)
    search_time = median_milliseconds(lambda: searcher.search("a church"))
    print(f"\nSearcher: {search_time} ms")

    with running_server(store, index) as (address, server_pid):
        pool = urllib3.PoolManager(maxsize=CLIENTS, retries=False)
        http_time = median_milliseconds(lambda: pool.request("GET", f"{address}api/search?q=a+church").json()[0])
        print(f"By HTTP: {http_time} ms")
        measure_load(pool, address, server_pid, photos, seconds)


def measure_batch_encoding(real: Snapshot, image_count: int, out: Path) -> None:
    """Prints the rate at which `encode-images` handles the real photos, to compare the server's rate with."""
    source = real.read(real.parts[0], ["source"])["source"][0].as_py()
    shutil.rmtree(out, ignore_errors=True)
    run = measure_command("encode-images", source, "--out", out)
    print(f"\nencode-images: {image_count / run.seconds:.1f} images/s, start-up included")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--only", choices=["commands", "questions", "page", "server"])
    parser.add_argument("--seconds", type=int, default=600, help="of classifying by HTTP")
    parser.add_argument("--work", type=Path, default=Path("build/serving"))
    options = parser.parse_args()
    print(machine())

    real = Snapshot.open(options.store)
    work = options.work.resolve()
    store = work / "store"
    index = work / "index"
    if not store.exists():
        write_store(real, store)
        embedstore.build_prototypes(store=real.root, out=index)
        embedstore.build_search(store)

    if options.only in (None, "commands"):
        measure_commands(store, index, work)
    if options.only in (None, "questions"):
        measure_questions(store, index, work)
    if options.only in (None, "page"):
        measure_page_labels(store, index)
    if options.only in (None, "server"):
        uris = real.read(real.parts[0], ["uri"])["uri"].to_pylist()
        measure_batch_encoding(real, len(uris), work / "again")
        photos = [Path(uri).read_bytes() for uri in uris]
        measure_server(store, index, photos, options.seconds)


if __name__ == "__main__":
    main()
