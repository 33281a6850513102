"""The lists and tables that users write: classes, labels, manifests, captions. Every cell is text."""

import csv
import io
import json
import unicodedata
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import chain, islice

import pyarrow as pa

from embedstore.errors import EmbedstoreError, a_few, first_line
from embedstore.storage.interface import A
from embedstore.storage.locations import storage_for
from embedstore.tables.parquet import open_parquet
from embedstore.tables.spreadsheet import unmarked

Column = tuple[str, ...]  # the names that a column goes by, the preferred one first

TITLE_LINES = 20  # how far down the header may be


class NoHeader(EmbedstoreError):
    """The file could be read, and is not a table with the required columns."""


def read_lines(uri: str) -> Iterator[str]:
    """The lines that are not blank, stripped."""
    return filter(None, map(str.strip, _raw_lines(uri)))


def read_rows(uri: str, required: Sequence[Column], optional: Sequence[Column] = ()) -> Iterator[list[str]]:
    """The stripped cells of those columns, "" where there is none, for each row that has any."""
    return read_table(uri, required, optional)[1]


def read_table(
    uri: str, required: Sequence[Column], optional: Sequence[Column] = ()
) -> tuple[list[str], Iterator[list[str]]]:
    """The name that each of those columns has in the file, in lower case, and then as `read_rows`."""
    reader = _parquet_rows if is_parquet(uri) else _json_rows if is_json_lines(uri) else _csv_rows
    rows = reader(uri, required, optional)
    return [name.strip().lower() for name in next(rows)], (row for row in rows if any(row))


def read_all(uri: str, required: Sequence[Column]) -> tuple[list[str], Iterator[list[str]], bool]:
    """The headings as written, the required ones first; the rows; and whether a comma may be the decimal mark."""
    is_json = is_json_lines(uri)
    rows = (_json_rows if is_json else _csv_rows)(uri, required, None)
    has_semicolons = not is_json and _find_header(uri, _raw_lines(uri), required)[2] == ";"
    return [name.strip() for name in next(rows)], (row for row in rows if any(row)), has_semicolons


def is_parquet(uri: str) -> bool:
    return _suffix(uri) in ("parquet", "pq")


def is_json_lines(uri: str) -> bool:
    return _suffix(uri) in ("jsonl", "ndjson")


def _suffix(uri: str) -> str:
    return (uri.partition("?")[0] if "://" in uri else uri).lower().rpartition(".")[2]


def nfc(text: str) -> str:
    """macOS writes é as two characters and keyboards as one. Names, labels and ids are compared in the second form."""
    return unicodedata.normalize("NFC", text)


def valid_text(text: str) -> str:
    """JSON can hold half of an emoji, and UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def typed_path(cell: str) -> str:
    """A path from a table, as the store would spell it."""
    return cell.removeprefix("file://").replace("\\", "/").removeprefix("./")


def in_chunks(rows: Iterator[A], size: int) -> Iterator[list[A]]:
    while chunk := list(islice(rows, size)):
        yield chunk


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
    return [next((names.index(name) for name in map(str.lower, column) if name in names), None) for column in columns]


def _wanted(header: Sequence[str], required: Sequence[Column], optional: Sequence[Column] | None) -> list[int | None]:
    """An `optional` of None stands for all the other columns."""
    positions = _positions(header, [*required, *(optional or ())])
    return positions + [n for n in range(len(header)) if optional is None and n not in positions]


def _no_header(uri: str, found: Sequence[str], required: Sequence[Column]) -> NoHeader:
    expected = " and ".join(f"{first} (or {', '.join(others)})" if others else first for first, *others in required)
    return NoHeader(f"{uri} has {a_few(found, 6) or 'nothing'} where a header with {expected} was expected.")


def _csv_rows(uri: str, required: Sequence[Column], optional: Sequence[Column] | None) -> Iterator[list[str]]:
    lines = _raw_lines(uri)
    above, header, delimiter = _find_header(uri, lines, required)
    positions = _wanted(header, required, optional)
    yield ["" if n is None else header[n] for n in positions]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    width = len(header)
    places = [width if position is None else position for position in positions]  # at `width` lies an empty cell
    try:
        for cells in reader:
            if cells == header:  # as it is again where two files were joined
                continue
            if len(cells) > width and any(map(str.strip, cells[width:])):
                raise csv.Error(f"{len(cells)} cells under {width} headings. Quote a value with {delimiter!r}")
            cells.extend([""] * (width + 1 - len(cells)))
            row = [cells[place].strip() for place in places]
            yield list(map(unmarked, row)) if "'" in "".join(row) else row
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


def _json_rows(uri: str, required: Sequence[Column], optional: Sequence[Column] | None) -> Iterator[list[str]]:
    """JSON Lines. A row may leave a key out, so the header is the keys of the first few."""
    records = _json_records(uri)
    first = list(islice(records, 1000))
    header = list(
        dict.fromkeys(key for record in (_json_records(uri) if optional is None else first) for key in record)
    )
    if None in _positions(header, required):
        raise _no_header(uri, header, required)
    yield (names := ["" if n is None else header[n] for n in _wanted(header, required, optional)])
    for record in chain(first, records):
        yield [_text(record.get(name)) for name in names]


def _json_records(uri: str) -> Iterator[dict[str, object]]:
    for number, line in enumerate(_raw_lines(uri), 1):
        try:
            if line.strip():
                yield dict(json.loads(line, parse_float=Decimal).items())
        except (ValueError, AttributeError):
            raise EmbedstoreError(f"{uri}, line {number}: expected one JSON object on each line.") from None


def _texts(column: pa.Array) -> list[str]:
    return list(map(_text, (column if pa.types.is_nested(column.type) else column.cast(pa.string())).to_pylist()))


def _text(value: object) -> str:
    """A list becomes JSON, which is how a CSV holds one."""
    if isinstance(value, Decimal):  # with its digits as they were written
        return str(value)
    if value is None or isinstance(value, str):
        return valid_text(value or "").strip()
    return valid_text(json.dumps(value, ensure_ascii=False, default=_plain))


def _plain(value: object) -> float | str:
    return float(value) if isinstance(value, Decimal) else str(value)


def _parquet_rows(uri: str, required: Sequence[Column], optional: Sequence[Column]) -> Iterator[list[str]]:
    try:
        with open_parquet(uri) as file:
            header = file.schema_arrow.names
            if None in _positions(header, required):
                raise _no_header(uri, header, required)
            names = [None if n is None else header[n] for n in _wanted(header, required, optional)]
            yield [name or "" for name in names]
            for batch in file.iter_batches(columns=[name for name in names if name], use_threads=False):
                columns = [_texts(batch[name]) if name else [""] * len(batch) for name in names]
                yield from map(list, zip(*columns, strict=True))
    except (OSError, pa.ArrowException) as error:
        raise EmbedstoreError(f"Cannot read {uri}: {first_line(error)}") from error
