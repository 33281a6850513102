"""Creates the DuckDB views that `evaluate`, `report` and `sql` work on."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.analysis.classes import ClassScoring
from embedstore.analysis.query_columns import visible_columns
from embedstore.analysis.scoring import Scoring
from embedstore.analysis.tags import TagScoring
from embedstore.errors import EmbedstoreError
from embedstore.formats.answers import AnswersFile
from embedstore.formats.store.reader import Snapshot, parquet_files
from embedstore.sources.columns import ColumnNames
from embedstore.sources.labels import Labels
from embedstore.storage.locations import Location, listed
from embedstore.tables.database import Database, quoted
from embedstore.vectors import with_columns

SCORINGS: dict[str, type[Scoring]] = {"predictions": ClassScoring, "tags": TagScoring}


def open_scoring(
    db: Database, files: Location | Sequence[Location], labels: Location | None, columns: ColumnNames
) -> Scoring:
    """Opens predictions files or tags files, and creates the views that score them."""
    runs = [AnswersFile.open(file) for file in listed(files)]
    if not runs:
        raise EmbedstoreError("No predictions are given.")
    if len({run.kind.name for run in runs}) > 1:
        raise EmbedstoreError("Some of the files are from classify and some from tag. Give one kind at a time.")
    scoring_class = SCORINGS[runs[0].kind.name]
    return scoring_class(db, runs, labels, columns)


def add_store(db: Database, store: Snapshot, labels: Labels | None, query: str, *, pinned: bool = False) -> None:
    """Creates the views `embeddings` and `failures`, for one query.

    DuckDB reads the parts itself, and the store's reader supplies what they lack. If `pinned`, the labels come from
    the reader too, so they are those of the snapshot whatever a writer does.
    """
    db.read_parquet(store.parts).create_view("stored")

    # Joining these columns takes a pass over the store, so those that the query cannot see are left out.
    extra_columns = store.columns[store.columns.index("added") :]
    extra_columns = visible_columns(db, query, extra_columns)

    if extra_columns or store.inbox.files or store.log.pending or labels or pinned:
        db.add_rows("now", (_current_values(store, part, extra_columns, labels) for part in store.parts))
        extra_list = "".join(f", now.{quoted(name)}" for name in extra_columns)
        view = f"SELECT stored.* REPLACE (now.label AS label) {extra_list} FROM stored JOIN now USING (uri)"
    else:
        view = "SELECT * REPLACE (nfc_normalize(label) AS label) FROM stored"
    db.query(f"CREATE VIEW embeddings AS {view}")

    if labels:
        labels.report()
    if failures := parquet_files(f"{store.root}/failures"):
        db.read_parquet(failures).create_view("failures")


def _current_values(store: Snapshot, part: str, columns: Sequence[str], labels: Labels | None) -> pa.Table:
    """Reads a part's uri, label and `columns`. A label from `labels` takes the place of the stored one."""
    rows = store.read(part, ["uri", "path", "label", *columns])
    if labels:
        rows = with_columns(rows, label=pc.coalesce(labels.of(rows), rows["label"]))
    return rows.drop_columns("path")
