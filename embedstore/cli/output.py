"""Prints results as tables, CSV or JSON on stdout, and progress and warnings on stderr."""

import dataclasses
import itertools
import json
import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import click
from tabulate import tabulate
from tqdm import tqdm

from embedstore.cli.cells import format_cell, score_columns
from embedstore.storage.credentials import redacted
from embedstore.tables.writing import jsonable, write_csv

LOG_INTERVAL_SECONDS = 30  # between lines of progress when stderr is not a terminal
SIGNIFICANCE = 0.05  # a difference with a lower p-value is reported as more than chance
BATCH_ROWS = 256  # the rows that are made into Python values at a time: a vector takes 25 kB as a list
NUMERIC_CELL = re.compile(r"[-+<\d.,e% ]*")  # a column of these is aligned to the right

Result = TypeVar("Result")
Rows = Iterable[Sequence[Any]]


class StderrHandler(logging.Handler):
    """Prints each log message as one line, without disturbing a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + one_line(record.getMessage()), file=sys.stderr)


def with_progress(unit: str, job: Callable[..., Result], options: Mapping[str, Any]) -> Result:
    """Calls a job and shows its progress: as a bar in a terminal, and as an occasional line in a log file."""
    progress_bar = tqdm(
        unit=f" {unit}", miniters=1, delay=1, leave=False, smoothing=0.1, disable=not sys.stderr.isatty()
    )
    next_line_at = time.monotonic() + LOG_INTERVAL_SECONDS

    def report(done: int, total: int | None) -> None:
        nonlocal next_line_at
        if not progress_bar.disable:
            if done < progress_bar.n:  # a new stage
                progress_bar.reset(total)
            progress_bar.total = total
            progress_bar.update(done - progress_bar.n)
        elif time.monotonic() > next_line_at:
            next_line_at = time.monotonic() + LOG_INTERVAL_SECONDS
            amount = f"{done:,} of {total:,}" if total else f"{done:,}"
            click.echo(f"{amount} {unit} done", err=True)

    with progress_bar:
        return job(**options, progress=report)


def one_line(text: str) -> str:
    """Returns the text as one line that is safe to print.

    A file's name may hold a line break or a terminal's escape code, and a link may hold a password.
    """
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in redacted(text))


def show(table: Any, style: str, *, may_hold_user_values: bool = False) -> None:
    """Prints an Arrow table in the style "table", "csv" or "json".

    `may_hold_user_values` says that any column may hold the user's own numbers, which must not be rounded.
    """
    header = table.column_names
    if style == "json":
        keys = _unique_keys(header)
        show_json([dict(zip(keys, row, strict=True)) for row in _python_rows(table)])
    elif not header:  # a statement such as COPY has no result
        return
    elif style == "csv":
        show_csv(header, _python_rows(table))
    else:
        show_table(header, _formatted_rows(table, score_columns(table, may_hold_user_values=may_hold_user_values)))


def show_summary(summary: Any, style: str, *lines: str) -> None:
    """Prints what a command did: `lines` for reading, or else the summary's fields as one JSON object or CSV row.

    `summary` is the dataclass that the library returned, or a dict.
    """
    if style == "table":
        for line in lines:
            click.echo(one_line(line))
        return
    fields = _plain(summary)
    if style == "json":
        show_json(fields)
    else:
        show_csv(list(fields), [list(fields.values())])


def show_table(header: Sequence[str], rows: Rows) -> None:
    """Prints rows as aligned columns, for reading."""
    cells = [[one_line(format_cell(value)) for value in row] for row in rows]
    alignments = []
    for column in zip(*cells, strict=True):
        is_numeric = all(map(NUMERIC_CELL.fullmatch, column))
        alignments.append("right" if is_numeric else "left")
    headings = [one_line(name) for name in header]
    click.echo(tabulate(cells, headings, disable_numparse=True, colalign=alignments or None))


def show_csv(header: Sequence[str], rows: Rows) -> None:
    """Prints rows as CSV, with lists and structs as JSON."""
    cells = ([_csv_cell(value) for value in row] for row in rows)
    write_csv(sys.stdout, itertools.chain([header], cells))


def show_json(value: object) -> None:
    click.echo(json.dumps(jsonable(value), indent=2, ensure_ascii=False))


def percent(share: float | None) -> str:
    """Formats a share from 0 to 1 as a percentage."""
    return "" if share is None else f"{100 * share:.1f}%"


def points(difference: float | None) -> str:
    """Formats a difference between two shares as percentage points, with its sign."""
    return "" if difference is None else f"{100 * difference:+.1f}"


def interval(row: Mapping[str, Any], prefix: str = "") -> str:
    """Formats the confidence interval in a row's `low` and `high` as a range of percentages."""
    low = row[f"{prefix}low"]
    high = row[f"{prefix}high"]
    return "" if low is None else f"{100 * low:.1f}-{100 * high:.1f}"


def _plain(value: Any) -> Any:
    """Returns a value with each dataclass in it as a dict, and each Arrow table as a list of rows."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if hasattr(value, "to_pylist"):
        return value.to_pylist()
    return value


def _python_rows(table: Any) -> Iterator[tuple[Any, ...]]:
    """Yields the rows of an Arrow table as Python values."""
    for batch in table.to_batches(BATCH_ROWS):
        columns = [column.to_pylist() for column in batch.columns]
        yield from zip(*columns, strict=True)


def _formatted_rows(table: Any, are_scores: Sequence[bool]) -> Iterator[list[str]]:
    """Yields the rows of an Arrow table as text."""
    types = table.schema.types
    for row in _python_rows(table):
        cells = zip(row, types, are_scores, strict=True)
        yield [format_cell(value, arrow_type, is_score=is_score) for value, arrow_type, is_score in cells]


def _unique_keys(header: Sequence[str]) -> list[str]:
    """Numbers the names that repeat, as in n, n_1, n_2, since a JSON object holds each key once."""
    keys = []
    for position, name in enumerate(header):
        earlier_uses = header[:position].count(name)
        keys.append(f"{name}_{earlier_uses}" if earlier_uses else name)
    return keys


def _csv_cell(value: object) -> object:
    return json.dumps(jsonable(value), ensure_ascii=False) if isinstance(value, list | dict) else value
