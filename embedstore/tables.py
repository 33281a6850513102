"""The lists and tables that users write: classes, labels, manifests, captions. Every cell is text."""

import csv
import io
from collections.abc import Iterator, Sequence
from itertools import islice

import pyarrow as pa

from embedstore.errors import EmbedstoreError, a_few, first_line
from embedstore.formulas import unmarked
from embedstore.parquet import open_parquet
from embedstore.storage import storage_for

Column = tuple[str, ...]  # the names that a column goes by, the preferred one first

TITLE_LINES = 20  # how far down the header may be


def read_lines(uri: str) -> Iterator[str]:
    """The lines that are not blank, stripped."""
    return filter(None, map(str.strip, _raw_lines(uri)))


def read_rows(uri: str, required: Sequence[Column], optional: Sequence[Column] = ()) -> Iterator[list[str]]:
    """The stripped cells of those columns, "" where there is none, for each row that has any."""
    rows = _parquet_rows if uri.lower().endswith((".parquet", ".pq")) else _csv_rows
    return (row for row in rows(uri, required, optional) if any(row))


def typed_path(cell: str) -> str:
    """A path from a table, as the store would spell it."""
    return cell.removeprefix("file://").replace("\\", "/").removeprefix("./")


def _raw_lines(uri: str) -> Iterator[str]:
    try:
        with io.TextIOWrapper(storage_for(uri).open(uri), encoding="utf-8-sig", newline="") as text:
            yield from text
    except UnicodeDecodeError:
        raise EmbedstoreError(f"{uri} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8).") from None
    except OSError as error:
        raise EmbedstoreError(f"Cannot read {uri}: {first_line(error)}.") from error


def _positions(header: Sequence[str], columns: Sequence[Column]) -> list[int | None]:
    names = [name.strip().lower() for name in header]
    return [next((names.index(name) for name in column if name in names), None) for column in columns]


def _no_header(uri: str, found: Sequence[str], required: Sequence[Column]) -> EmbedstoreError:
    expected = " and ".join(f"{first} (or {', '.join(others)})" if others else first for first, *others in required)
    return EmbedstoreError(f"{uri} has {a_few(found, 6) or 'nothing'} where a header with {expected} was expected.")


def _csv_rows(uri: str, required: Sequence[Column], optional: Sequence[Column]) -> Iterator[list[str]]:
    lines = _raw_lines(uri)
    above, header, delimiter = _find_header(uri, lines, required)
    positions = _positions(header, [*required, *optional])
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells[len(header) :])):
                raise csv.Error(f"{len(cells)} cells under {len(header)} headings. Quote a value with {delimiter!r}")
            if cells != header:  # as it is again where two files were joined
                yield [unmarked(cells[n].strip()) if n is not None and n < len(cells) else "" for n in positions]
    except csv.Error as error:
        raise EmbedstoreError(f"{uri}, line {above + reader.line_num}: {error}.") from None


def _find_header(uri: str, lines: Iterator[str], required: Sequence[Column]) -> tuple[int, list[str], str]:
    """The first line that some delimiter splits into the required names: its number, its cells, that delimiter."""
    passed = []
    for line in islice(lines, TITLE_LINES):
        passed.append(line.strip()[:80])
        for delimiter in ",;\t|":
            header = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            if None not in _positions(header, required):
                return len(passed), header, delimiter
    raise _no_header(uri, list(filter(None, passed))[:1], required)


def _parquet_rows(uri: str, required: Sequence[Column], optional: Sequence[Column]) -> Iterator[list[str]]:
    try:
        with open_parquet(uri) as file:
            header = file.schema_arrow.names
            if None in _positions(header, required):
                raise _no_header(uri, header, required)
            names = [None if n is None else header[n] for n in _positions(header, [*required, *optional])]
            for batch in file.iter_batches(columns=[name for name in names if name], use_threads=False):
                columns = [batch[name].cast(pa.string()).to_pylist() if name else [""] * len(batch) for name in names]
                yield from ([(cell or "").strip() for cell in row] for row in zip(*columns, strict=True))
    except (OSError, pa.ArrowException) as error:
        raise EmbedstoreError(f"Cannot read {uri}: {first_line(error)}") from error
