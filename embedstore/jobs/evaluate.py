"""Scores each class, in one run or in several side by side."""

from collections.abc import Sequence

from embedstore.analysis.scoring import Evaluation
from embedstore.analysis.views import open_scoring
from embedstore.sources.columns import ColumnNames
from embedstore.tables.database import Database
from embedstore.tables.in_memory import TableInput, as_file, as_files

MEMORY_LIMIT = "400MB"  # DuckDB spills to disk beyond this


def evaluate(
    predictions: TableInput | Sequence[TableInput],
    *,
    labels: TableInput | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    by: str | None = None,
) -> Evaluation:
    """Scores one or more prediction files on the labelled images that all of them have.

    For several files, `comparison` says which answers changed. That needs no labels.

    `labels`, "folders" or a table, takes the place of the stored label for the images that it names. For tags it is
    a table with several rows or a list for an image, a table of 0 and 1, or COCO, YOLO or Pascal VOC files.
    `by` names a column, and each of its values is then scored separately.
    """
    predictions = as_files(predictions)
    labels = as_file(labels)
    with Database(memory_limit=MEMORY_LIMIT) as db:
        scoring = open_scoring(db, predictions, labels, ColumnNames(path_column, label_column))
        return scoring.evaluate(by)
