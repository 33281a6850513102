"""The SQL views that `evaluate`, `report` and `sql` have in common."""

from collections.abc import Callable, Sequence

import pyarrow as pa

from embedstore.analysis.database import Database
from embedstore.files.parquet import open_parquet
from embedstore.formats.predictions import Predictions
from embedstore.sources.labels import Labels, labels_for

CONFUSION = """
SELECT label, prediction, sum(count)::BIGINT AS count FROM {scored} GROUP BY ALL ORDER BY count DESC, label, prediction
"""

# low and high bound the 95% Wilson interval.
CLASS_ACCURACY = """
WITH truth AS (
    SELECT label,
           sum(count)::BIGINT AS count,
           coalesce(sum(count) FILTER (prediction = label), 0)::BIGINT AS correct,
           first(prediction ORDER BY count DESC, prediction) FILTER (prediction <> label) AS mistaken_for,
           coalesce(max(count) FILTER (prediction <> label), 0) AS mistaken_count
    FROM confusion GROUP BY label
), claimed AS (
    SELECT prediction AS label, sum(count) AS predicted FROM confusion GROUP BY prediction
)
SELECT label, count, correct,
       correct / count AS accuracy,
       wilson(correct, count, -1.959964) AS low,
       wilson(correct, count, 1.959964) AS high,
       correct / predicted AS precision,
       mistaken_for, mistaken_count
FROM truth LEFT JOIN claimed USING (label)
ORDER BY label
"""


def add_accuracy(db: Database, scored: str) -> None:
    """The views `confusion` and `class_accuracy`, over a relation with the columns label, prediction and count."""
    db.query(f"CREATE OR REPLACE VIEW confusion AS {CONFUSION.format(scored=scored)}")
    db.query(f"CREATE OR REPLACE VIEW class_accuracy AS {CLASS_ACCURACY}")


def add_run(db: Database, view: str, run: Predictions, labels: Labels | None) -> None:
    add_labelled(db, f"{view}_as_written", [run.file], labels)
    # The first release wrote accents as the disk had them.
    texts = "nfc_normalize(label) AS label, nfc_normalize(prediction) AS prediction"
    columns = "*" if all(key.isascii() for key in run.classes) else f"* REPLACE ({texts})"
    db.query(f"CREATE VIEW {view} AS SELECT {columns} FROM {view}_as_written")


def add_labelled(db: Database, view: str, files: Sequence[str], labels: Labels | None) -> None:
    """A view of Parquet files, in which `labels` takes the place of the stored label wherever it gives one."""
    if not labels:
        return db.add_parquet(view, files)
    add_given(db, view, files, lambda rows: pa.array(labels_for(rows, labels), pa.string()), "TEXT")
    labels.report()
    db.query(f"""
        CREATE VIEW {view} AS SELECT * EXCLUDE (given) REPLACE (coalesce(given, label) AS label)
        FROM {view}_as_stored LEFT JOIN {view}_given USING (uri)
    """)
    return None


def add_given(db: Database, view: str, files: Sequence[str], match: Callable[[pa.Table], pa.Array], kind: str) -> None:
    """The files as {view}_as_stored, and in {view}_given what `match` says of their images, as the SQL type `kind`."""
    db.add_parquet(f"{view}_as_stored", files)
    db.query(f"CREATE TABLE {view}_given (uri TEXT, given {kind})")
    for file in files:
        with open_parquet(file) as opened:
            for rows in opened.iter_batches(columns=["uri", "path"]):
                given = pa.table([rows["uri"], match(rows)], ["uri", "given"])
                db.connection.from_arrow(given.drop_null()).insert_into(f"{view}_given")
