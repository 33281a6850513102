"""The views that `evaluate`, `report` and `sql` work on."""

import re
from collections.abc import Sequence

import pyarrow.compute as pc

from embedstore.analysis.classes import ClassScoring
from embedstore.analysis.scoring import Scoring
from embedstore.analysis.tags import TagScoring
from embedstore.errors import EmbedstoreError
from embedstore.formats.answers import AnswersFile
from embedstore.formats.store.reader import Store, parquet_files
from embedstore.sources.columns import ColumnNames
from embedstore.sources.labels import Labels
from embedstore.storage.locations import Location, listed
from embedstore.tables.database import Database, mentioned, quoted
from embedstore.vectors import with_columns

SCORINGS: dict[str, type[Scoring]] = {"predictions": ClassScoring, "tags": TagScoring}


def open_scoring(
    db: Database, files: Location | Sequence[Location], labels: Location | None, columns: ColumnNames
) -> Scoring:
    if not (runs := list(map(AnswersFile.open, listed(files)))):
        raise EmbedstoreError("No predictions are given.")
    if len({run.kind.name for run in runs}) > 1:
        raise EmbedstoreError("Some of the files are from classify and some from tag. Give one kind at a time.")
    return SCORINGS[runs[0].kind.name](db, runs, labels, columns)


def add_store(db: Database, store: Store, labels: Labels | None, query: str, *, pinned: bool = False) -> None:
    """`embeddings` and `failures`. DuckDB reads the parts itself, and the store's reader supplies what they lack.

    If `pinned`, the labels come from the reader too, and so are those of the snapshot whatever a writer does.
    """
    db.read_parquet(store.parts).create_view("stored")
    view, others = (
        "SELECT * REPLACE (nfc_normalize(label) AS label) FROM stored",
        store.columns[store.columns.index("added") :],
    )
    # Joining them takes a pass over the store, which a query that cannot see them is spared.
    sees_all = re.search(r"(?i)(?<!count\()\*|^\W*(?!select)\w|\(\s*from|\b(summarize|describe|natural|pivot)\b", query)
    if (
        (others := others if sees_all else mentioned(others, query))
        or store.inbox.files
        or store.log.pending
        or labels
        or pinned
    ):
        parts = (store.read(part, ["uri", "path", "label", *others]) for part in store.parts)
        given = (
            with_columns(rows, label=pc.coalesce(labels.of(rows), rows["label"])) if labels else rows for rows in parts
        )
        db.add_rows("now", (rows.drop_columns("path") for rows in given))
        added = "".join(f", now.{quoted(name)}" for name in others)
        view = f"SELECT stored.* REPLACE (now.label AS label) {added} FROM stored JOIN now USING (uri)"
    db.query(f"CREATE VIEW embeddings AS {view}")
    if labels:
        labels.report()
    if failures := parquet_files(f"{store.root}/failures"):
        db.read_parquet(failures).create_view("failures")
