"""Tables written for people and other programs: CSV and JSON Lines."""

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


def as_records(file: str, tables: Iterable["pa.Table"]) -> Iterator[bytes]:
    """In the format that the suffix names. In a CSV, the items of a list are joined by |."""
    for n, table in enumerate(tables):
        text, rows = io.StringIO(), with_short_floats(table).to_pylist()
        for row in rows:  # whatever gave the rows, no credential is written
            row |= {name: without_credentials(row[name]) for name in ("path", "uri") if row.get(name)}
        if file.lower().endswith(".csv"):
            write_csv(text, [table.column_names] * (n == 0) + [list(map(_joined, row.values())) for row in rows])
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
    usual, quoted = (csv.writer(stream, lineterminator="\n", quoting=q) for q in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL))
    for row in rows:
        cells = [as_text(value) if isinstance(value, str) else value for value in row]
        (quoted if any("\r" in str(cell) for cell in cells) else usual).writerow(cells)  # csv would leave it bare


def jsonable(value: object) -> object:
    """What JSON can hold."""
    if isinstance(value, dict):
        return {key: jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, decimal.Decimal):
        return int(value) if value == int(value) else float(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


def _joined(value: object) -> object:
    return "|".join(map(str, value)) if isinstance(value, list) else value
