"""evaluate: how each class did, in one run or in several side by side."""

from collections.abc import Sequence

from embedstore.comparison import Comparison, Evaluation
from embedstore.database import connect
from embedstore.storage import Location

__all__ = ["Evaluation", "evaluate"]


def evaluate(predictions: Location | Sequence[Location], *, labels: Location | None = None) -> Evaluation:
    """Score one or more prediction files on the labelled images that all of them have.

    `labels`, "folders" or a table, takes the place of the stored label for the images that it names.
    """
    with connect(memory_limit="400MB") as db:
        return Comparison(db, predictions, labels).evaluate()
