"""Reads the table that names the image of each vector, and that may have a label and other columns for it."""

import logging
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.encoding.importing.matrices import BATCH_ROWS
from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.store.value_types import converted
from embedstore.sources.attachments import (
    BUILT_IN_COLUMNS,
    WHOLE_ROW_COLUMNS,
    read_text_columns,
    refuse_repeated_headings,
    storable,
    value_columns,
)
from embedstore.sources.cells import infer_type, warn_of_unread_values
from embedstore.sources.choices import one_label
from embedstore.sources.columns import ColumnNames
from embedstore.sources.datasets import holds_bytes
from embedstore.sources.items import suffix
from embedstore.tables.in_memory import UNNAMED_INDEX
from embedstore.tables.parquet import open_parquet, stream_parquet
from embedstore.tables.reading import NoHeader, is_parquet, read_lines, read_table

log = logging.getLogger(__name__)


class PathTable:
    """A table with a row for each vector. Parquet is read a batch at a time.

    A text table is held in memory, because only all of a column's values decide its type.
    """

    def __init__(self, file: str, columns: ColumnNames, without: Sequence[str] = ()) -> None:
        """Opens the table. `without` are the columns of a Parquet file that hold vectors."""
        self.file = file
        self._text_rows: pa.Table | None = None
        try:
            if is_parquet(file):
                headings, self.count = _parquet_headings(file, columns, without)
            else:
                self._text_rows = _read_text(file, columns)
                headings = self._text_rows.column_names
                self.count = len(self._text_rows)
        except NoHeader as error:
            raise NoHeader(f"{error} Name another column with --path-column.") from None

        self.path_heading, *others = headings
        label_name = (columns.label or "label").lower()
        self.label_heading = next((heading for heading in others if heading.lower() == label_name), None)
        if columns.label and not self.label_heading:
            raise EmbedstoreError(f"{file} has no column {columns.label!r}. It has {a_few(headings, 6)}.")
        if WHOLE_ROW_COLUMNS.issubset(headings):  # rows of another store, whose own columns are not the user's
            others = [heading for heading in others if heading not in BUILT_IN_COLUMNS]
        self.other_headings = [heading for heading in others if heading != self.label_heading]

    def batches(self, *, only_paths: bool) -> Iterator[pa.Table]:
        """Yields the rows in order, in the types that a store holds. The paths and the labels are text."""
        headings = [self.path_heading]
        if not only_paths:
            headings += filter(None, [self.label_heading, *self.other_headings])
        if self._text_rows is not None:
            yield self._text_rows.select(headings)
            return
        for batch in stream_parquet(self.file, headings, BATCH_ROWS):
            columns = {heading: storable(batch[heading]) for heading in headings}
            for heading in columns.keys() - self.other_headings:
                columns[heading] = converted(columns[heading].combine_chunks(), pa.string())
            yield pa.table(columns)

    def labels_of(self, rows: pa.Table) -> pa.Array:
        """Returns the label of each of these rows, or null."""
        if not self.label_heading:
            return pa.nulls(len(rows), pa.string())
        cells = rows[self.label_heading].combine_chunks()
        distinct = cells.unique().drop_null()
        labels = [one_label(cell.strip(), self.file, "an image") for cell in distinct.to_pylist()]
        return pa.array(labels, pa.string()).take(pc.index_in(cells, distinct))


def _parquet_headings(file: str, columns: ColumnNames, without: Sequence[str]) -> tuple[list[str], int]:
    """Returns the columns of a Parquet file that can be stored, with the paths first, and its number of rows."""
    (path_name,), _ = read_table(file, [columns.names])
    with open_parquet(file) as parquet:
        schema = parquet.schema_arrow
        count = parquet.metadata.num_rows
    refuse_repeated_headings(file, schema.names)
    binary_names = [field.name for field in schema if holds_bytes(field.type)]
    headings = sorted(schema.names, key=lambda name: name.strip().lower() != path_name)
    if headings[0] in binary_names:
        raise NoHeader(f"The column {headings[0]!r} of {file} holds bytes, where paths were expected.")
    if left_out := [*binary_names, *without[1:]]:
        log.warning("The columns of %s that hold bytes or other vectors are left out: %s.", file, a_few(left_out))
    unwanted = {*binary_names, *without}
    return [name for name in headings if name not in unwanted and not UNNAMED_INDEX.fullmatch(name)], count


def _read_text(file: str, columns: ColumnNames) -> pa.Table:
    """Reads a list of paths, or a CSV, JSON Lines or Excel table, with the paths first."""
    if suffix(file) == "txt":
        return pa.table({"path": pa.array(read_lines(file), pa.string())})
    headings, cells, has_semicolons = read_text_columns(file, columns.names)
    refuse_repeated_headings(file, headings)
    label_name = (columns.label or "label").lower()
    typed = {headings[0]: cells[0]}
    for heading, column in value_columns(headings, cells, without=()).items():
        values = column.combine_chunks()
        if heading.lower() == label_name:
            values = converted(values, pa.string())
        elif values.type == pa.string():
            values = infer_type(values, has_semicolons=has_semicolons)
            if values.type == pa.string():
                warn_of_unread_values(values, heading)
        typed[heading] = values
    return pa.table(typed)
