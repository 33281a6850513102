"""sql: any query over a store and its predictions."""

import re

import pyarrow as pa

from embedstore.database import CLASS_ACCURACY, connect
from embedstore.errors import EmbedstoreError
from embedstore.predictions import Predictions
from embedstore.storage import Location, absolute, storage_for
from embedstore.store.reader import Store, parquet_files

ATTEMPTS = 8
NEEDS = {
    **dict.fromkeys(["embeddings", "failures"], "--store"),
    **dict.fromkeys(["predictions", "class_accuracy", "confusion"], "--predictions"),
}

CONFUSION = """
SELECT label, prediction, count(*) AS count
FROM predictions
WHERE NOT used_for_fit AND label IN (SELECT id FROM classes)
GROUP BY ALL ORDER BY count DESC, label, prediction
"""


def sql(query: str, *, store: Location | None = None, predictions: Location | None = None) -> pa.Table:
    """Run a DuckDB query. `store` gives it the views `embeddings` and `failures`; `predictions` gives it
    `predictions`, `class_accuracy` and `confusion`."""
    if not query.strip("; \n\t"):
        raise EmbedstoreError("The query is empty.")
    # A part that is replaced under DuckDB fails the query, which then runs again.
    for _ in range(ATTEMPTS - 1):
        before = _versions(store)
        try:
            return _run(query, store, predictions)
        except EmbedstoreError:
            if _versions(store) == before:
                raise
    return _run(query, store, predictions)


def _versions(store: Location | None) -> object:
    folders = [f"{absolute(store)}/{name}" for name in ("embeddings", "failures")] if store else []
    return [storage_for(folder).files_in(folder) for folder in folders]


def _run(query: str, store: Location | None, predictions: Location | None) -> pa.Table:
    try:
        with connect() as db:
            if store:
                opened = Store.open(store)
                db.add_parquet("embeddings", opened.parts)
                if failures := parquet_files(f"{opened.root}/failures"):
                    db.add_parquet("failures", failures)
            if predictions:
                run = Predictions.open(predictions)
                db.add_parquet("predictions", [run.file])
                db.add_texts("classes", id=list(run.classes), name=list(run.classes.values()))
                db.query(f"CREATE VIEW confusion AS {CONFUSION}; CREATE VIEW class_accuracy AS {CLASS_ACCURACY}")
            return db.query(query)
    except EmbedstoreError as error:
        if (missing := re.search(r"Table with name \"?(\w+)\"? does not exist", str(error))) and missing[1] in NEEDS:
            raise EmbedstoreError(f"The view {missing[1]} needs {NEEDS[missing[1]]}.") from None
        raise
