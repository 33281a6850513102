"""Writes tables as CSV and JSON Lines, for people and other programs."""

import csv
import decimal
import io
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TextIO

from embedstore.storage.credentials import without_credentials
from embedstore.tables.spreadsheet import as_text

if TYPE_CHECKING:  # the command line imports this, and must tune the allocator before Arrow starts a thread
    import pyarrow as pa


def encode_records(file: str, tables: Iterable["pa.Table"]) -> Iterator[bytes]:
    """Yields each table as CSV or JSON Lines, as the file's suffix says. In a CSV, a list's items are joined by |."""
    is_csv = file.lower().endswith(".csv")
    for position, table in enumerate(tables):
        rows = with_short_floats(table).to_pylist()
        for row in rows:  # whatever gave the rows, no credential is written
            for name in ("path", "uri"):
                if row.get(name):
                    row[name] = without_credentials(row[name])

        text = io.StringIO()
        if is_csv:
            if position == 0:
                write_csv(text, [table.column_names])
            write_csv(text, (list(map(_join_list, row.values())) for row in rows))
        else:
            text.writelines(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
        yield text.getvalue().encode()


def with_short_floats(table: "pa.Table") -> "pa.Table":
    """Widens each float32 to the float64 that it is printed as, so that 19.99 does not become 19.989999771."""
    for position, field in enumerate(table.schema):
        if field.type == "float32":
            table = table.set_column(position, field.name, table[position].cast("string").cast("float64"))
    return table


def write_csv(stream: TextIO, rows: Iterable[Sequence[Any]]) -> None:
    """Writes rows as CSV, and escapes the text that a spreadsheet would take for a formula."""
    plain_writer = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_MINIMAL)
    quoting_writer = csv.writer(stream, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for row in rows:
        cells = [as_text(value) if isinstance(value, str) else value for value in row]
        if any("\r" in str(cell) for cell in cells):  # the plain writer would leave a carriage return unquoted
            quoting_writer.writerow(cells)
        else:
            plain_writer.writerow(cells)


def jsonable(value: object) -> object:
    """Converts a value to types that JSON can hold. NaN and infinity become None, and unknown types text."""
    if isinstance(value, dict):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, decimal.Decimal):
        return int(value) if value == int(value) else float(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


def _join_list(value: object) -> object:
    return "|".join(map(str, value)) if isinstance(value, list) else value
