"""Results as tables, CSV or JSON on stdout; progress and warnings on stderr."""

import itertools
import json
import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import click
from tabulate import tabulate
from tqdm import tqdm

from embedstore.storage.credentials import redacted
from embedstore.tables.writing import jsonable, write_csv

LOG_EVERY = 30  # seconds

Result = TypeVar("Result")
Rows = Iterable[Sequence[Any]]


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + one_line(record.getMessage()), file=sys.stderr)


def with_progress(unit: str, job: Callable[..., Result], options: Mapping[str, Any]) -> Result:
    """A bar in a terminal. In a log file, a line now and then."""
    bar = tqdm(unit=f" {unit}", miniters=1, delay=1, leave=False, smoothing=0.1, disable=not sys.stderr.isatty())
    due = time.monotonic() + LOG_EVERY

    def report(done: int, total: int | None) -> None:
        nonlocal due
        if not bar.disable:
            if done < bar.n:  # a new stage
                bar.reset(total)
            bar.total = total
            bar.update(done - bar.n)
        elif time.monotonic() > due:
            due = time.monotonic() + LOG_EVERY
            click.echo(f"{done:,}{f' of {total:,}' if total else ''} {unit} done", err=True)

    with bar:
        return job(**options, progress=report)


def one_line(text: str) -> str:
    """A file's name may hold a line break or a terminal's escape code, and a link may hold a password."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in redacted(text))


def show(table: Any, style: str) -> None:
    """Any Arrow table, made into Python values a few rows at a time: a vector takes 25 kB as a list."""
    header = table.column_names
    batches = ([column.to_pylist() for column in batch.columns] for batch in table.to_batches(256))
    rows = (row for columns in batches for row in zip(*columns, strict=True))
    if style == "json":
        keys = [f"{name}_{count}" if (count := header[:n].count(name)) else name for n, name in enumerate(header)]
        show_json([dict(zip(keys, row, strict=True)) for row in rows])
    elif header:
        (show_csv if style == "csv" else show_table)(header, rows)


def show_table(header: Sequence[str], rows: Rows) -> None:
    cells = [[_cell(value) for value in row] for row in rows]
    numeric = [all(re.fullmatch(r"[-+<\d.,e% ]*", row[n]) for row in cells) for n in range(len(header))]
    aligned = ["right" if each else "left" for each in numeric] if cells else None
    click.echo(tabulate(cells, [one_line(name) for name in header], disable_numparse=True, colalign=aligned))


def show_csv(header: Sequence[str], rows: Rows) -> None:
    write_csv(sys.stdout, itertools.chain([header], ([_csv_cell(value) for value in row] for row in rows)))


def show_json(value: object) -> None:
    click.echo(json.dumps(jsonable(value), indent=2, ensure_ascii=False))


def percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.1f}%"


def points(difference: float | None) -> str:
    return "" if difference is None else f"{100 * difference:+.1f}"


def interval(row: Mapping[str, Any], prefix: str = "") -> str:
    low, high = row[f"{prefix}low"], row[f"{prefix}high"]
    return "" if low is None else f"{100 * low:.1f}-{100 * high:.1f}"


def _cell(value: object) -> str:
    if isinstance(value, list | dict):
        text = json.dumps(jsonable(value[:50] if isinstance(value, list) else value), ensure_ascii=False)
        return one_line(text if len(text) <= 100 else f"{text[:97]}...")
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else one_line(str(value))


def _csv_cell(value: object) -> object:
    return json.dumps(jsonable(value), ensure_ascii=False) if isinstance(value, list | dict) else value
