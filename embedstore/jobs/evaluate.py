"""evaluate: how each class did, in one run or in several side by side."""

from collections.abc import Sequence

from embedstore.analysis.comparison import Comparison, Evaluation
from embedstore.analysis.database import connect
from embedstore.files.locations import Location
from embedstore.sources.columns import Columns
from embedstore.sources.labels import open_labels


def evaluate(
    predictions: Location | Sequence[Location],
    *,
    labels: Location | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
) -> Evaluation:
    """Score one or more prediction files on the labelled images that all of them have.

    `labels`, "folders" or a table, takes the place of the stored label for the images that it names.
    """
    with connect(memory_limit="400MB") as db:
        return Comparison(db, predictions, open_labels(labels, Columns(path_column, label_column))).evaluate()
