"""evaluate: how each class did, in one run or in several side by side."""

from collections.abc import Sequence

from embedstore.analysis.comparison import Comparison
from embedstore.analysis.database import Database, connect
from embedstore.analysis.runs import Evaluation, Runs
from embedstore.analysis.tags import TagComparison
from embedstore.files.locations import Location
from embedstore.sources.columns import USUAL, Columns
from embedstore.sources.labels import open_labels
from embedstore.sources.truth import Truth


def evaluate(
    predictions: Location | Sequence[Location],
    *,
    labels: Location | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
) -> Evaluation:
    """Score one or more prediction files on the labelled images that all of them have.

    `labels`, "folders" or a table, takes the place of the stored label for the images that it names. For tags it is
    a table with several rows or a list for an image, COCO JSON, or YOLO's .yaml or folder of label files.
    """
    with connect(memory_limit="400MB") as db:
        return compare(db, Runs(predictions), labels, Columns(path_column, label_column)).evaluate()


def compare(db: Database, runs: Runs, labels: Location | None, columns: Columns = USUAL) -> Comparison | TagComparison:
    if runs[0].is_tags:
        return TagComparison(db, runs, Truth(labels, runs[0].classes, columns) if labels else None)
    return Comparison(db, runs, open_labels(labels, columns))
