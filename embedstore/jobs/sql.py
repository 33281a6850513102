"""sql: any query over a store and its predictions."""

import logging
import re
from functools import partial

import pyarrow as pa

from embedstore.analysis.classes import ClassScoring
from embedstore.analysis.views import add_store, open_scoring
from embedstore.errors import EmbedstoreError
from embedstore.formats.store.reader import Store
from embedstore.formats.store.writer import FOLDERS
from embedstore.sources.columns import ColumnNames
from embedstore.sources.labels import open_labels
from embedstore.storage.locations import Location, absolute, storage_for
from embedstore.tables.database import Database

log = logging.getLogger(__name__)

ATTEMPTS = 8
NEEDS = {
    **dict.fromkeys(["embeddings", "failures"], "--store"),
    **dict.fromkeys(["predictions", "class_accuracy"], "--predictions"),
    "confusion": "--predictions, with a file from classify",
}


def sql(
    query: str,
    *,
    store: Location | None = None,
    predictions: Location | None = None,
    labels: Location | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
) -> pa.Table:
    """Run a DuckDB query. `store` gives it the views `embeddings` and `failures`; `predictions` gives it
    `predictions`, `class_accuracy` and `confusion`. `labels` takes the place of the stored labels in all of them."""
    if labels and not (store or predictions):
        raise EmbedstoreError("--truth needs --store or --predictions, whose images it labels.")
    run = partial(_run, query, store, predictions, labels, ColumnNames(path_column, label_column))
    if not query.strip("; \n\t"):
        raise EmbedstoreError("The query is empty.")
    # A part that is replaced under DuckDB fails the query, which then runs again.
    for _ in range(ATTEMPTS - 1):
        before = _versions(store)
        try:
            return run()
        except EmbedstoreError:
            if _versions(store) == before:
                raise
    return run()


def _versions(store: Location | None) -> object:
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
    try:
        with Database() as db:
            if scoring := open_scoring(db, predictions, labels, columns) if predictions else None:
                scoring.add_accuracy(0)
                db.query("CREATE VIEW predictions AS FROM run0")
                if re.search(r"(?i)\b(confusion|class_accuracy)\b", query) and "scored" not in scoring.tally():
                    log.warning("No image can be scored, because none has a label among the classes. Try --truth.")
            if store:  # the true tags of a tags file are no labels
                are_labels = not scoring or isinstance(scoring, ClassScoring)
                opened = Store.open(store)
                add_store(db, opened, open_labels(labels, columns) if are_labels else None, query, pinned=pinned)
            result = db.query(query)
        if store and not pinned and opened.log.later():  # DuckDB may have seen a part of that change
            return _run(query, store, predictions, labels, columns, pinned=True)
        return result
    except EmbedstoreError as error:
        if (missing := re.search(r"Table with name \"?(\w+)\"? does not exist", str(error))) and missing[1] in NEEDS:
            raise EmbedstoreError(f"The view {missing[1]} needs {NEEDS[missing[1]]}.") from None
        raise
