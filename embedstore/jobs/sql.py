"""Runs any SQL query over a store and its predictions."""

import logging
import re
from functools import partial

import pyarrow as pa

from embedstore.analysis.classes import ClassScoring
from embedstore.analysis.scoring import Scoring
from embedstore.analysis.views import add_store, open_scoring
from embedstore.errors import EmbedstoreError
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.writer import FOLDERS
from embedstore.sources.columns import ColumnNames
from embedstore.sources.labels import open_labels
from embedstore.storage.locations import Location, absolute, storage_for
from embedstore.tables.database import Database
from embedstore.tables.in_memory import TableInput, as_file

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 8  # how often a query is run while a writer keeps replacing the store's files
OPTION_FOR_VIEW = {
    "embeddings": "--store",
    "failures": "--store",
    "predictions": "--predictions",
    "class_accuracy": "--predictions",
    "confusion": "--predictions, with a file from classify",
}


def sql(
    query: str,
    *,
    store: Location | None = None,
    predictions: TableInput | None = None,
    labels: TableInput | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
) -> pa.Table:
    """Runs a DuckDB query, and returns its result.

    `store` gives it the views `embeddings` and `failures`. `predictions` gives it `predictions`, `class_accuracy`
    and `confusion`. `labels` takes the place of the stored labels in all of them.
    """
    predictions = as_file(predictions)
    labels = as_file(labels)
    if labels and not (store or predictions):
        raise EmbedstoreError("--truth needs --store or --predictions, whose images it labels.")
    run = partial(_run, query, store, predictions, labels, ColumnNames(path_column, label_column))
    if not query.strip("; \n\t"):
        raise EmbedstoreError("The query is empty.")
    # A part that is replaced under DuckDB fails the query, which then runs again.
    for _ in range(MAX_ATTEMPTS - 1):
        before = _list_files(store)
        try:
            return run()
        except EmbedstoreError:
            if _list_files(store) == before:
                raise
    return run()


def _list_files(store: Location | None) -> object:
    """Returns a listing of the store's files, which changes whenever one of them is replaced."""
    folders = [f"{absolute(store)}/{name}" for name in FOLDERS] if store else []
    return [storage_for(folder).files_in(folder) for folder in folders]


def _run(
    query: str,
    store: Location | None,
    predictions: Location | None,
    labels: Location | None,
    columns: ColumnNames,
    *,
    pinned: bool = False,
) -> pa.Table:
    """Runs the query in a new database. `pinned` is as for `add_store`."""
    try:
        with Database() as db:
            labels_are_tags = False
            if predictions:
                scoring = open_scoring(db, predictions, labels, columns)
                _add_prediction_views(scoring, query)
                labels_are_tags = not isinstance(scoring, ClassScoring)
            if store:
                opened = Snapshot.open(store)
                store_labels = None if labels_are_tags else open_labels(labels, columns)
                add_store(db, opened, store_labels, query, pinned=pinned)
            result = db.query(query)
        # If a change was committed meanwhile, DuckDB may have seen a part of it.
        if store and not pinned and opened.log.later():
            return _run(query, store, predictions, labels, columns, pinned=True)
        return result
    except EmbedstoreError as error:
        missing = re.search(r"Table with name \"?(\w+)\"? does not exist", str(error))
        if missing and missing[1] in OPTION_FOR_VIEW:
            view = missing[1]
            raise EmbedstoreError(f"The view {view} needs {OPTION_FOR_VIEW[view]}.") from None
        raise


def _add_prediction_views(scoring: Scoring, query: str) -> None:
    """Creates the views over a predictions or tags file, and warns if the query asks for scores that do not exist."""
    scoring.add_accuracy(0)
    scoring.db.query("CREATE VIEW predictions AS FROM run0")
    uses_scores = re.search(r"(?i)\b(confusion|class_accuracy)\b", query)
    if uses_scores and "scored" not in scoring.tally():
        log.warning("No image can be scored, because none has a label among the classes. Try --truth.")
