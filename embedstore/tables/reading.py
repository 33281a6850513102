"""Reads the lists and tables that users write: classes, labels, manifests and captions. Every cell is text."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import chain, islice, tee

import pyarrow as pa

from embedstore.errors import EmbedstoreError, a_few, first_line
from embedstore.storage.interface import A
from embedstore.storage.locations import storage_for
from embedstore.tables.parquet import open_parquet
from embedstore.tables.spreadsheet import unescape_formula
from embedstore.tables.workbook import read_sheets

Column = tuple[str, ...]  # the names that a column goes by, the preferred one first

MAX_HEADER_LINE = 20  # how far down a CSV file its header may be
MAX_HEADER_BREAKS = 1000  # how many line breaks its headings may hold
MAX_CELL_LENGTH = 2**31 - 1  # in place of the csv module's 131,072 characters
LINE_BREAK = re.compile(r"\s*[\r\n]\s*")
JSON_HEADER_RECORDS = 1000  # how many records of a JSON Lines file are searched for its keys
DELIMITERS = ",;\t|"  # in the order in which they are tried


class NoHeader(EmbedstoreError):
    """The file could be read, and is not a table with the required columns."""


def read_lines(uri: str) -> Iterator[str]:
    """Yields the lines that are not blank, stripped."""
    return filter(None, map(str.strip, _raw_lines(uri)))


def read_rows(uri: str, required: Sequence[Column], optional: Sequence[Column] = ()) -> Iterator[list[str]]:
    """Yields the stripped cells of those columns, with "" for a missing cell. Empty rows are skipped."""
    return read_table(uri, required, optional)[1]


def read_table(
    uri: str, required: Sequence[Column], optional: Sequence[Column] = ()
) -> tuple[list[str], Iterator[list[str]]]:
    """Returns the name that each of those columns has in the file, in lower case, and the rows as in `read_rows`."""
    if is_parquet(uri):
        rows = _parquet_rows(uri, required, optional)
    elif is_json_lines(uri):
        rows = _json_rows(uri, required, optional)
    elif is_workbook(uri):
        rows = _workbook_rows(uri, required, optional)
    else:
        rows = _csv_rows(uri, required, optional)
    header = [_one_line(name).lower() for name in next(rows)]
    return header, (row for row in rows if any(row))


def read_all(uri: str, required: Sequence[Column]) -> tuple[list[str], Iterator[list[str]], bool]:
    """Reads every column of a CSV, Excel or JSON Lines file, with the required ones first.

    Returns the header as written, the rows, and whether the delimiter is ";", so that a comma may be a decimal mark.
    """
    if is_json_lines(uri):
        rows = _json_rows(uri, required, None)
        has_semicolons = False
    elif is_workbook(uri):
        rows = _workbook_rows(uri, required, None)
        has_semicolons = False
    else:
        rows = _csv_rows(uri, required, None)
        _, _, delimiter, _ = _find_header(uri, _raw_lines(uri), required)
        has_semicolons = delimiter == ";"
    header = [_one_line(name) for name in next(rows)]
    return header, (row for row in rows if any(row)), has_semicolons


def is_parquet(uri: str) -> bool:
    return _suffix(uri) in ("parquet", "pq")


def is_json_lines(uri: str) -> bool:
    return _suffix(uri) in ("jsonl", "ndjson")


def is_workbook(uri: str) -> bool:
    return _suffix(uri) in ("xlsx", "xlsm")


def _one_line(heading: str) -> str:
    """Returns a heading stripped, and with a space for each line break."""
    return LINE_BREAK.sub(" ", heading.strip())


def _suffix(uri: str) -> str:
    """Returns what follows the last dot, in lower case. A URL's query string is ignored."""
    path = uri.partition("?")[0] if "://" in uri else uri
    return path.lower().rpartition(".")[2]


def nfc(text: str) -> str:
    """Returns the text in Unicode's composed form, in which names, labels and ids are compared.

    macOS writes é as two characters, and keyboards write it as one.
    """
    return unicodedata.normalize("NFC", text)


def valid_text(text: str) -> str:
    """Replaces lone surrogates with question marks. JSON can hold half of an emoji, but UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def normalise_typed_path(cell: str) -> str:
    """Returns a path that a user typed in a table, as the store would spell it."""
    return cell.removeprefix("file://").replace("\\", "/").removeprefix("./")


def in_chunks(rows: Iterator[A], size: int) -> Iterator[list[A]]:
    """Yields the rows in lists of `size`. The last list may be shorter."""
    while chunk := list(islice(rows, size)):
        yield chunk


def _raw_lines(uri: str) -> Iterator[str]:
    """Yields the lines of a UTF-8 file with their line endings, and without a byte order mark."""
    try:
        with io.TextIOWrapper(storage_for(uri).open(uri), encoding="utf-8-sig", newline="") as text:
            yield from text
    except UnicodeDecodeError:
        raise EmbedstoreError(f"{uri} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8).") from None
    except OSError as error:
        raise EmbedstoreError(f"Cannot read {uri}: {first_line(error)}.") from error


def _positions(header: Sequence[str], columns: Sequence[Column]) -> list[int | None]:
    """Returns each column's position in the header, or None if it is missing. Letter case is ignored."""
    headings = [_one_line(heading).lower() for heading in header]
    positions = []
    for names in columns:
        matches = [headings.index(name) for name in map(str.lower, names) if name in headings]
        positions.append(matches[0] if matches else None)
    return positions


def _positions_to_read(
    header: Sequence[str], required: Sequence[Column], optional: Sequence[Column] | None
) -> list[int | None]:
    """Returns the positions of the required columns, then of the optional ones. None stands for all the others."""
    if optional is not None:
        return _positions(header, [*required, *optional])
    positions = _positions(header, required)
    return positions + [position for position in range(len(header)) if position not in positions]


def _headings_at(header: Sequence[str], positions: Sequence[int | None]) -> list[str]:
    """Returns the heading at each position, and "" for a missing column."""
    return ["" if position is None else header[position] for position in positions]


def _no_header(uri: str, headings: Sequence[str], required: Sequence[Column]) -> NoHeader:
    """Returns the error for a file that has `headings` where the required columns should be."""
    descriptions = [f"{name} (or {', '.join(aliases)})" if aliases else name for name, *aliases in required]
    expected = " and ".join(descriptions)
    return NoHeader(f"{uri} has {a_few(headings, 6) or 'nothing'} where a header with {expected} was expected.")


def _csv_rows(uri: str, required: Sequence[Column], optional: Sequence[Column] | None) -> Iterator[list[str]]:
    """Yields the headings of those columns of a CSV file, and then the rows."""
    header_line, header, delimiter, lines = _find_header(uri, _raw_lines(uri), required)
    positions = _positions_to_read(header, required, optional)
    yield _headings_at(header, positions)

    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    width = len(header)
    # Each row is padded with an empty cell at `width`, from which the missing columns are read.
    places = [width if position is None else position for position in positions]
    try:
        for cells in reader:
            if cells == header:  # the header comes again where two files were joined
                continue
            if len(cells) > width and any(map(str.strip, cells[width:])):
                raise csv.Error(f"{len(cells)} cells under {width} headings. Quote a value with {delimiter!r}")
            cells.extend([""] * (width + 1 - len(cells)))
            row = [cells[place].strip() for place in places]
            yield list(map(unescape_formula, row)) if "'" in "".join(row) else row
    except csv.Error as error:
        raise EmbedstoreError(f"{uri}, line {header_line + reader.line_num}: {error}.") from None


def _find_header(
    uri: str, lines: Iterator[str], required: Sequence[Column]
) -> tuple[int, list[str], str, Iterator[str]]:
    """Finds the first row that some delimiter splits into the required names. A quoted heading may span lines.

    Returns the number of its last line, its cells, that delimiter, and the lines after it.
    """
    csv.field_size_limit(MAX_CELL_LENGTH)
    first_text = ""
    for lines_above in range(MAX_HEADER_LINE):
        for delimiter in DELIMITERS:
            lines, lookahead = tee(lines)
            reader = csv.reader(islice(lookahead, MAX_HEADER_BREAKS), delimiter=delimiter, skipinitialspace=True)
            header = next(reader, [])
            if None not in _positions(header, required):
                header_lines = list(islice(lines, reader.line_num))
                _check_quotes(uri, header_lines, delimiter)
                return lines_above + len(header_lines), header, delimiter, lines
        line = next(lines, "")
        first_text = first_text or line.strip()[:80]
    raise _no_header(uri, [first_text] if first_text else [], required)


def _check_quotes(uri: str, header_lines: Sequence[str], delimiter: str) -> None:
    """Raises an error if a header spans lines only because a stray quote has swallowed the rows below it."""
    if len(header_lines) < 2:
        return
    try:
        next(csv.reader(header_lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        raise EmbedstoreError(f"The header of {uri} has a quote that is not closed. Close or remove it.") from None


def _workbook_rows(uri: str, required: Sequence[Column], optional: Sequence[Column] | None) -> Iterator[list[str]]:
    """Yields the headings of those columns of a workbook, and then the rows. Only one sheet may have them."""
    sheets = {name: [row for row in rows if any(row)] for name, rows in read_sheets(uri).items()}
    tables = {}
    for name, rows in sheets.items():
        for number, row in enumerate(rows[:MAX_HEADER_LINE]):
            if None not in _positions(row, required):
                tables[name] = rows[number:]
                break
    if not tables:
        first_row = next(chain.from_iterable(sheets.values()), [])
        raise _no_header(uri, [cell for cell in first_row if cell], required)
    filled_tables = {name: rows for name, rows in tables.items() if len(rows) > 1}
    if len(filled_tables) > 1:
        raise EmbedstoreError(f"{uri} has such a table on several sheets: {a_few(filled_tables)}. Hide all but one.")

    header, *rows = next(iter((filled_tables or tables).values()))
    positions = _positions_to_read(header, required, optional)
    yield _headings_at(header, positions)
    for cells in rows:
        if cells != header:
            yield ["" if position is None else unescape_formula(cells[position]) for position in positions]


def _json_rows(uri: str, required: Sequence[Column], optional: Sequence[Column] | None) -> Iterator[list[str]]:
    """Yields the keys of those columns of a JSON Lines file, and then the rows."""
    records = _json_records(uri)
    first_records = list(islice(records, JSON_HEADER_RECORDS))
    # A record may leave a key out. So the header comes from many records, and from all if every column is wanted.
    header_records = _json_records(uri) if optional is None else first_records
    header = list(dict.fromkeys(chain.from_iterable(header_records)))
    if None in _positions(header, required):
        raise _no_header(uri, header, required)

    names = _headings_at(header, _positions_to_read(header, required, optional))
    yield names
    for record in chain(first_records, records):
        yield [_text(record.get(name)) for name in names]


def _json_records(uri: str) -> Iterator[dict[str, object]]:
    """Yields the object on each line that is not blank. Fractions are Decimals, which keep their digits."""
    for number, line in enumerate(_raw_lines(uri), 1):
        try:
            if line.strip():
                yield dict(json.loads(line, parse_float=Decimal).items())
        except (ValueError, AttributeError):
            raise EmbedstoreError(f"{uri}, line {number}: expected one JSON object on each line.") from None


def _texts(column: pa.Array) -> list[str]:
    """Returns an Arrow column's cells as text."""
    if not pa.types.is_nested(column.type):
        column = column.cast(pa.string())
    return list(map(_text, column.to_pylist()))


def _text(value: object) -> str:
    """Returns a cell as text. A list becomes JSON, which is how a CSV holds one."""
    if isinstance(value, Decimal):  # with its digits as they were written
        return str(value)
    if value is None or isinstance(value, str):
        return valid_text(value or "").strip()
    return valid_text(json.dumps(value, ensure_ascii=False, default=_json_default))


def _json_default(value: object) -> float | str:
    return float(value) if isinstance(value, Decimal) else str(value)


def _parquet_rows(uri: str, required: Sequence[Column], optional: Sequence[Column]) -> Iterator[list[str]]:
    """Yields the names of those columns of a Parquet file, and then the rows."""
    try:
        with open_parquet(uri) as file:
            header = file.schema_arrow.names
            if None in _positions(header, required):
                raise _no_header(uri, header, required)
            names = _headings_at(header, _positions_to_read(header, required, optional))
            yield names
            for batch in file.iter_batches(columns=[name for name in names if name], use_threads=False):
                columns = [_texts(batch[name]) if name else [""] * len(batch) for name in names]
                yield from map(list, zip(*columns, strict=True))
    except (OSError, pa.ArrowException) as error:
        raise EmbedstoreError(f"Cannot read {uri}: {first_line(error)}") from error
