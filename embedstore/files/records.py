"""Tables written for people and other programs: CSV and JSON Lines."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

import pyarrow as pa

from embedstore.errors import EmbedstoreError
from embedstore.files.locations import Location, absolute, storage_for
from embedstore.files.spreadsheet import as_text
from embedstore.files.tables import NoHeader, read_rows

RECORD_SUFFIXES = (".csv", ".jsonl")
IMAGES = ("path", "uri", "file_name", "filename", "url", "image", "id")  # a heading beside `label`


def check_records_name(out: Location) -> str:
    """Also refuses to replace a table of labels, which may be someone's only copy of hours of work."""
    if not (file := absolute(out)).lower().endswith(RECORD_SUFFIXES):
        raise EmbedstoreError(f"Cannot tell which format {out} should have. End its name in .csv or .jsonl.")
    try:
        has_labels = storage_for(file).exists(file) and any(row[0] for row in read_rows(file, [("label",), IMAGES]))
    except NoHeader:
        return file
    except EmbedstoreError as error:
        raise EmbedstoreError(f"{out} is not replaced, since it may hold labels: {error}") from error
    if has_labels:
        raise EmbedstoreError(f"{out} holds labels, which would be lost. Write to a new file.")
    return file


def write_records(file: str, tables: Iterable[pa.Table]) -> None:
    """In the format that the suffix names. In a CSV, the items of a list are joined by |."""
    with storage_for(file).writing(file) as stream:
        for n, table in enumerate(tables):
            text, rows = io.StringIO(), table.to_pylist()
            if file.lower().endswith(".csv"):
                write_csv(text, [table.column_names] * (n == 0) + [list(map(_joined, row.values())) for row in rows])
            else:
                text.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            stream.write(text.getvalue().encode())


def write_csv(stream: TextIO, rows: Iterable[Sequence[Any]]) -> None:
    usual, quoted = (csv.writer(stream, lineterminator="\n", quoting=q) for q in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL))
    for row in rows:
        cells = [as_text(value) if isinstance(value, str) else value for value in row]
        (quoted if any("\r" in str(cell) for cell in cells) else usual).writerow(cells)  # csv would leave it bare


def _joined(value: object) -> object:
    return "|".join(map(str, value)) if isinstance(value, list) else value
