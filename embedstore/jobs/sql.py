"""sql: any query over a store and its predictions."""

import logging
import re
from functools import partial

import pyarrow as pa

from embedstore.analysis.database import Database, connect
from embedstore.analysis.tags import add_tag_accuracy, add_tags
from embedstore.analysis.views import add_accuracy, add_labelled, add_run
from embedstore.errors import EmbedstoreError
from embedstore.files.locations import Location, absolute, storage_for
from embedstore.formats.predictions import Predictions
from embedstore.formats.store.corrections import Inbox
from embedstore.formats.store.reader import Store, parquet_files
from embedstore.sources.columns import Columns
from embedstore.sources.labels import open_labels
from embedstore.sources.truth import Truth

log = logging.getLogger(__name__)

ATTEMPTS = 8
NEEDS = {
    **dict.fromkeys(["embeddings", "failures"], "--store"),
    **dict.fromkeys(["predictions", "class_accuracy"], "--predictions"),
    "confusion": "--predictions, with a file from classify",
}

# Labels from `review` that have yet to join the parts.
WITH_INBOX = """
SELECT stored.* REPLACE (if(inbox.uri IS NULL, label, given) AS label) FROM stored LEFT JOIN inbox USING (uri)
"""

SCORED = """(
    SELECT label, prediction, 1 AS count FROM predictions WHERE NOT used_for_fit AND label IN (SELECT id FROM classes)
)"""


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
        raise EmbedstoreError("--labels needs --store or --predictions, whose images it labels.")
    run = partial(_run, query, store, predictions, labels, Columns(path_column, label_column))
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
    folders = [f"{absolute(store)}/{name}" for name in ("embeddings", "failures")] if store else []
    return [storage_for(folder).files_in(folder) for folder in folders]


def _run(
    query: str, store: Location | None, predictions: Location | None, labels: Location | None, columns: Columns
) -> pa.Table:
    run = Predictions.open(predictions) if predictions else None
    try:
        with connect() as db:
            if store:
                opened = Store.open(store)
                waiting = Inbox(opened.root).labels
                add_labelled(db, "stored", opened.parts, None if run and run.is_tags else open_labels(labels, columns))
                db.add_texts("inbox", uri=list(waiting), given=list(waiting.values()))
                db.query(f"CREATE VIEW embeddings AS {WITH_INBOX if waiting and not labels else 'FROM stored'}")
                if failures := parquet_files(f"{opened.root}/failures"):
                    db.add_parquet("failures", failures)
            if run:
                scored = _add_answers(db, run, labels, columns)
                if re.search(r"(?i)\b(confusion|class_accuracy)\b", query) and not db.query(f"FROM {scored} LIMIT 1"):
                    log.warning("No image can be scored, because none has a label among the classes. Try --labels.")
            return db.query(query)
    except EmbedstoreError as error:
        if (missing := re.search(r"Table with name \"?(\w+)\"? does not exist", str(error))) and missing[1] in NEEDS:
            raise EmbedstoreError(f"The view {missing[1]} needs {NEEDS[missing[1]]}.") from None
        raise


def _add_answers(db: Database, run: Predictions, labels: Location | None, columns: Columns) -> str:
    """Gives the rows that are scored."""
    db.add_texts("classes", id=list(run.classes), name=list(run.classes.values()))
    if run.is_tags:
        add_tags(db, "predictions", run, Truth(labels, run.classes, columns) if labels else None)
        add_tag_accuracy(db, "FROM predictions WHERE NOT used_for_fit AND truth IS NOT NULL")
        return "scored"
    add_run(db, "predictions", run, open_labels(labels, columns))
    add_accuracy(db, SCORED)
    return SCORED
