"""Columns, `search --all`, `discover` and `serve` on a million rows, drawn around the rows of a real STORE."""

import argparse
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import urllib3
from playwright.sync_api import sync_playwright

import embedstore
from embedstore.formats.index import read_index, write_index
from embedstore.formats.store.reader import Store
from embedstore.formats.store.rows import to_rows, to_table
from embedstore.formats.store.writer import Writer, lock_store
from embedstore.vectors import unit
from embedstore.web.collection import Collection
from embedstore.web.labels import Change, Labels
from pipelines.bench.scale import command, compare
from pipelines.report import machine

GROUP = 200_000
ROWS, TOKEN = 10**6, "a-token-for-the-benchmark"
PAINTED = (
    "() => (x => x.length && x.every(y => y.naturalWidth))([...document.querySelectorAll('.card img')].slice(0, 28))"
)


def fill(real: Store, root: Path) -> None:
    """The first rows are the real ones, so that the first screen has pictures."""
    rows, random = (
        to_rows(real.read(real.parts[0], ["uri", "source", "path", "size", "content_hash", "embedding"])),
        np.random.default_rng(0),
    )
    with lock_store(str(root)) as lock, Writer(str(root), real.space, lock) as writer:
        writer.append(to_table(rows, writer.schema))
        vectors = np.stack([row["embedding"] for row in rows])
        for numbers in np.array_split(np.arange(len(rows), ROWS), 80):
            drawn = unit(vectors[numbers % len(rows)] + 0.01 * random.standard_normal((len(numbers), 768), np.float32))
            made = (
                {
                    "uri": f"/x/{n}.jpg",
                    "source": "/x",
                    "path": f"{n}.jpg",
                    "content_hash": f"{n:016x}" * 4,
                    "size": n % 100,
                }
                for n in numbers.tolist()
            )
            writer.append(to_table([row | {"embedding": x} for row, x in zip(made, drawn, strict=True)], writer.schema))


def commands(store: Path, index: Path, work: Path) -> None:
    numbers = range(2000, ROWS)
    (work / "labels.csv").write_text("path,label\n" + "".join(f"{n}.jpg,c{n % 10}\n" for n in numbers))
    lines = (
        f"{n}.jpg,S{n // 3},maker {n % 50},{n % 100}.5,{n % 7},2025-03-{n % 28 + 1:02},{n},a,b{n % 9},true,{n % 13}\n"
        for n in numbers
    )
    (work / "table.csv").write_text("path,sku,supplier,price,stock,day,c6,c7,c8,c9,c10\n" + "".join(lines))
    classify = ["classify", store, "--index", index, "--out", work / "p.parquet"]

    def asking(column: str) -> dict:
        search = ["search", store, "a church", "--where", f"{column} < 10"]
        return {"classify": lambda: command(*classify), f"search --where {column}": lambda: command(*search)}

    command("search", store, "a church", "--all", "--out", work / "all.parquet")
    others = {
        f"search --all {text}": lambda text=text: command("search", store, text, "--all", "--out", work / "all.parquet")
        for text in ("a church", "a zebra")
    }
    compare("Without columns", asking("size") | others, 3)
    programs = {
        "discover": lambda: command("discover", store, "--out", work / "groups"),
        "tag": lambda: command("tag", *classify[1:-1], work / "tags.parquet"),
        "label": lambda: command("label", store, work / "labels.csv"),
        "undo of label": lambda: command("undo", store),
        "attach": lambda: command("attach", store, work / "table.csv"),
        "undo of attach": lambda: command("undo", store),
        "attach again": lambda: command("attach", store, work / "table.csv"),
    }
    compare("Once each", programs, 1)
    compare("With ten columns", asking("price"), 3)


def questions(store: Path, index: Path, work: Path) -> None:
    """Three questions in one pass, and one large group."""
    asked = []
    for name in ("category", "colour", "background"):
        write_index(replace(read_index(index), question=name), work / name)
        asked += ["--index", work / name]
    (work / "group.csv").write_text("path,batch\n" + "".join(f"{n}.jpg,large\n" for n in range(5000, 5000 + GROUP)))
    command("attach", store, work / "group.csv")
    classify = ["classify", store, "--out", work / "q.parquet"]
    of_group = [*classify, *asked[:2], "--where", "batch = 'large'"]
    programs = {
        "one question": lambda: command(*classify, *asked[:2]),
        "three questions": lambda: command(*classify, *asked),
        f"{GROUP:,} images": lambda: command(*of_group),
        "the same as one group": lambda: command(*of_group, "--group-by", "batch"),
    }
    compare("Questions and groups", programs, 3)


def page_labels(store: Path, index: Path) -> None:
    """From a click to the stored label, and on until it is read back, without the HTTP around it."""
    labels = Labels(collection := Collection(Store.open(store), classes := read_index(index)))
    collection.warm_up()
    seconds = []
    for uri in (f"/x/{n}.jpg" for n in np.random.default_rng(0).integers(5000, ROWS, 100)):
        shown = collection.find("uri", [uri])["label"][0].as_py()
        started = time.perf_counter()
        labels.set([Change(uri, classes.class_ids[0], shown)])
        assert collection.find("uri", [uri])["label"][0].as_py() == classes.class_ids[0]
        seconds.append(time.perf_counter() - started)
    labels.close()
    print(f"\nA label from the page: {1000 * np.median(seconds):.0f} ms, and at most {1000 * max(seconds):.0f} ms")


def median_ms(attempt) -> float:
    def once() -> float:
        started = time.perf_counter()
        attempt()
        return 1000 * (time.perf_counter() - started)

    return round(np.median([once() for _ in range(100)]), 1)


def server(store: Path, index: Path, photos: list[bytes], seconds: int) -> None:
    searcher = embedstore.Searcher(store)
    print(f"\nSearcher: {median_ms(lambda: searcher.search('a church'))} ms")
    serve = [sys.executable, "-m", "embedstore", "serve", store, "--index", index, "--port", "0"]
    with subprocess.Popen(
        serve, stdout=subprocess.PIPE, text=True, env=os.environ | {"EMBEDSTORE_TOKEN": TOKEN}
    ) as process:
        address, pool = process.stdout.readline().split()[1], urllib3.PoolManager(maxsize=16, retries=False)
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            started = time.perf_counter()
            page.goto(address)
            page.wait_for_function(PAINTED)
            print(f"The first screen: {time.perf_counter() - started:.2f} s")
        print(f"By HTTP: {median_ms(lambda: pool.request('GET', f'{address}api/search?q=a+church').json()[0])} ms")

        def client(until: float, n: int) -> list[int]:
            statuses = []
            while time.monotonic() < until:
                fields = {"image": ("a.jpg", photos[(n + 16 * len(statuses)) % len(photos)])}
                statuses.append(pool.request("POST", f"{address}api/classify", fields=fields).status)
            return statuses

        with ThreadPoolExecutor(16) as clients:
            for _ in range(5):
                until = (started := time.monotonic()) + seconds / 5
                statuses = [x for each in clients.map(client, [until] * 16, range(16)) for x in each]
                rate, memory = (
                    len(statuses) / (time.monotonic() - started),
                    psutil.Process(process.pid).memory_info().rss,
                )
                print(f"16 clients: {rate:.1f} images/s, statuses {set(statuses)}, {memory / 1e6:,.0f} MB", flush=True)
        process.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--only", choices=["commands", "questions", "page", "server"])
    parser.add_argument("--seconds", type=int, default=600, help="of classifying by HTTP")
    parser.add_argument("--work", type=Path, default=Path("build/serving"))
    options = parser.parse_args()
    print(machine())
    real, work = Store.open(options.store), options.work.resolve()
    if not (store := work / "store").exists():
        fill(real, store)
        embedstore.build_prototypes(store=real.root, out=work / "index")
        embedstore.build_search(store)
    if options.only in (None, "commands"):
        commands(store, work / "index", work)
    if options.only in (None, "questions"):
        questions(store, work / "index", work)
    if options.only in (None, "page"):
        page_labels(store, work / "index")
    if options.only in (None, "server"):
        uris = real.read(real.parts[0], ["uri"])[0].to_pylist()
        shutil.rmtree(work / "again", ignore_errors=True)
        again = command("encode-images", real.read(real.parts[0], ["source"])[0][0], "--out", work / "again")
        print(f"\nencode-images: {len(uris) / again.seconds:.1f} images/s, start-up included")
        server(store, work / "index", [Path(uri).read_bytes() for uri in uris], options.seconds)
