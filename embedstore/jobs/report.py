"""Writes one self-contained HTML page about one or more runs."""

from collections.abc import Sequence

from embedstore.analysis.report import write_report
from embedstore.analysis.views import open_scoring
from embedstore.formats.outputs import PAGES, Output
from embedstore.sources.columns import ColumnNames
from embedstore.storage.locations import Location
from embedstore.tables.database import Database
from embedstore.tables.in_memory import TableInput, as_file, as_files

MEMORY_LIMIT = "1GB"  # DuckDB spills to disk beyond this


def report(
    predictions: TableInput | Sequence[TableInput],
    *,
    out: Location,
    labels: TableInput | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    by: str | None = None,
    overwrite: bool = False,
) -> None:
    """Writes the report `out`. Labels are optional. With several files, the pictures are those of the last."""
    predictions = as_files(predictions)
    labels = as_file(labels)
    page = Output.claim(out, overwrite, PAGES)
    with Database(memory_limit=MEMORY_LIMIT) as db:
        scoring = open_scoring(db, predictions, labels, ColumnNames(path_column, label_column))
        write_report(scoring, page, by)
