"""Measures the browsing page and the server's limits, on a million rows with ten columns drawn around a real STORE.

The page runs in Chromium. Each time runs from the user's action until the page shows the result.
"""

import argparse
import json
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import psutil
from playwright.sync_api import Browser, Page, sync_playwright

import embedstore
from embedstore.formats.store.reader import Snapshot
from pipelines.bench.server_limits import largest_uploads, measure_health, measure_uploads
from pipelines.bench.serving import running_server, write_store, write_tables
from pipelines.report import machine, print_table

ROUNDS = 5
POLL_MILLISECONDS = 20

# JavaScript that tells whether the pictures in the window have loaded, and whether the sidebar's counts have.
IS_PAINTED = """() => {
    const images = [...document.querySelectorAll('.card img')];
    const inWindow = images.filter(image => image.getBoundingClientRect().top < innerHeight);
    return inWindow.length > 0 && inWindow.every(image => image.naturalWidth);
}"""
IS_COUNTED = """() => {
    const sections = [...document.querySelectorAll('#facets details[open]')];
    return sections.length > 0 && sections.every(section => section.ariaBusy === 'false');
}"""
IS_SAVED = "name => document.querySelector('#toasts').textContent.includes(`images “${name}”`)"

# Filters that leave about 1,000 rows.
SELECTIONS = {
    "Labelling 1,000 images that lie together": [("c6", ">=", 5000), ("c6", "<=", 5999)],
    "Labelling 1,109 images from every part": [("price", "<=", 0.5), ("c8", "in", ["b0"])],
}

seconds_by_action: dict[str, list[float]] = defaultdict(list)


@contextmanager
def timed(action: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    seconds_by_action[action].append(time.perf_counter() - started)


def wait(page: Page, condition: str, argument: str | None = None) -> None:
    page.wait_for_function(condition, arg=argument, polling=POLL_MILLISECONDS)


def prepare(real: Snapshot, work: Path) -> None:
    """Writes the large store, with its columns and its search index."""
    write_store(real, work / "store")
    write_tables(work / "labels.csv", work / "table.csv")
    embedstore.attach(work / "store", work / "table.csv")
    embedstore.build_search(work / "store")


def measure_first_screen(browser: Browser, address: str) -> Page:
    """Opens the page with an empty cache."""
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    with timed("The first screen, with its counts"):
        with timed("The first screen of pictures"):
            page.goto(address)
            wait(page, IS_PAINTED)
        wait(page, IS_COUNTED)
    return page


def measure_counts(page: Page, action: str) -> None:
    """Ticks classes one after another, which leaves ever more rows to count."""
    for position in range(ROUNDS):
        box = page.locator("[data-column=prediction] [type=checkbox]").nth(position)
        box.wait_for()
        with timed(action):
            box.dispatch_event("click")
            wait(page, IS_COUNTED)


def measure_labelling(page: Page, address: str, action: str) -> None:
    """Selects all the images that pass the action's filters, and gives them one class after another."""
    filters = [{"column": column, "op": op, "value": value} for column, op, value in SELECTIONS[action]]
    page.goto(f"{address}?{urlencode({'filters': json.dumps(filters)})}")
    for position in range(ROUNDS):
        wait(page, IS_COUNTED)
        page.click("#select-all")
        page.click("#label-selected")
        button = page.locator("#label-dialog .choices button").nth(position)
        name = button.text_content()
        with timed(action):
            button.dispatch_event("click")
            wait(page, IS_SAVED, name)


def measure_page(address: str) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(ROUNDS - 1):
            measure_first_screen(browser, address).close()
        page = measure_first_screen(browser, address)
        measure_counts(page, "The counts after a filter")
        for action in SELECTIONS:
            measure_labelling(page, address, action)

        page.goto(address)
        page.wait_for_timeout(6000)  # After a pause, the server folds the labels into the parts.
        measure_counts(page, "The counts while those parts are rewritten")


def print_times() -> None:
    rows = [[action, f"{np.median(times):.2f}", f"{max(times):.2f}"] for action, times in seconds_by_action.items()]
    print_table(["Action", "Median, s", "Slowest, s"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("index", help="with at least five classes")
    parser.add_argument("--work", type=Path, default=Path("build/browsing"))
    parser.add_argument("--only", choices=["inputs", "page", "limits"])
    options = parser.parse_args()
    work = options.work.resolve()
    if not (work / "store").exists():
        prepare(Snapshot.open(options.store), work)
    uploads = largest_uploads(work / "uploads")
    if options.only == "inputs":
        return

    print(machine())
    started = time.perf_counter()
    with running_server(work / "store", options.index) as (address, server_pid):
        print(f"The server started in {time.perf_counter() - started:.0f} s")
        if options.only in (None, "limits"):
            measure_health(address)
            measure_uploads(address, server_pid, uploads)
        if options.only in (None, "page"):
            measure_page(address)
            print_times()
            print(f"The server's memory: {psutil.Process(server_pid).memory_info().rss / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
