"""The answers to several questions, as one table with a row for each image.

For each question Q, the Parquet file has the model's answer in `Q` and `Q_probability`, then `Q_accepted`, and
`Q_user_label` for a label that the user has set. A CSV has only the first two, as `export` gives them for one question.
"""

import json
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError
from embedstore.formats.answers import BATCH_ROWS, PREDICTIONS, SEVERAL_QUESTIONS
from embedstore.formats.footer import read_footer, write_footer
from embedstore.formats.index import Index
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.store.metadata import RECORDED
from embedstore.tables.parquet import open_parquet, read_parquet

# A column of one question's predictions -> what follows the question's name in the joined table.
SUFFIXES = {"prediction": "", "probability": "_probability", "accepted": "_accepted", "user_label": "_user_label"}


def joined(images: pa.Table, answers: Mapping[str, pa.Table]) -> pa.Table:
    """Joins the answers to several questions into one table.

    It has `uri` and `path`, then each question's columns, then every column of `images` whose name is still free.
    """
    columns = {"uri": images["uri"], "path": images["path"]}
    for question, predictions in answers.items():
        for name, suffix in SUFFIXES.items():
            if name in predictions.column_names:
                columns[question + suffix] = predictions[name]
    taken = {name.lower() for name in columns}
    image_columns = {name: images[name] for name in images.column_names if name.lower() not in taken}
    return pa.table(columns | image_columns)


def footer_for(indexes: Sequence[Index], group_by: str | None) -> dict[str, str]:
    """Returns the footer of a joined table, which lists the classes of each question."""
    questions = json.dumps({index.question: index.all_names for index in indexes})
    return write_footer(SEVERAL_QUESTIONS, indexes[0].space, questions=questions, group_by=group_by or "")


def delivered(rows: pa.Table, *, user_labels: bool = True, asked: Sequence[str] = ()) -> pa.Table:
    """Returns the rows as they are exported, as `AnswerKind.delivered` does for one question."""
    footer = rows.schema.metadata
    hidden = {"source", "content_hash", "uris", "paths", *RECORDED.names}
    hidden -= {*asked, footer[b"group_by"].decode()}

    columns = {"path": rows["path"]}
    for question, classes in json.loads(footer[b"questions"]).items():
        predictions = _predictions_for(rows, question)
        answers = PREDICTIONS.delivered(predictions, ClassMatcher(classes), user_labels=user_labels)
        columns[question] = answers["prediction"]
        columns[f"{question}_probability"] = answers["probability"]
        hidden.update(question + suffix for suffix in SUFFIXES.values())
    other_columns = {name: rows[name] for name in rows.column_names if name not in hidden}
    return pa.table(columns | other_columns)


def _predictions_for(rows: pa.Table, question: str) -> pa.Table:
    """Takes one question's columns out of a joined table, under the names that a predictions file uses."""
    columns = {name: rows[question + suffix] for name, suffix in SUFFIXES.items()}
    columns |= {"uri": rows["uri"], "path": rows["path"]}
    return pa.table(columns, metadata={"group_by": ""})


def all_accepted(rows: pa.Table) -> int:
    """Counts the rows that have an accepted answer to every question."""
    accepted = pa.scalar(True)
    for question in questions_of(rows):
        accepted = pc.and_(accepted, rows[f"{question}_accepted"])
    return int(pc.sum(accepted, min_count=0).as_py())


def questions_of(rows: pa.Table) -> list[str]:
    """Returns the names of the questions that a joined table answers."""
    return list(json.loads(rows.schema.metadata[b"questions"]))


def has_several(file: str) -> bool:
    """Returns whether the file is readable and answers several questions."""
    try:
        read_footer(read_parquet(file, []).schema, SEVERAL_QUESTIONS, file)
    except EmbedstoreError:
        return False
    return True


def scan(file: str) -> Iterator[pa.Table]:
    """Yields the file's rows in batches, each with the file's footer. An empty file yields one empty batch."""
    with open_parquet(file) as parquet:
        if not parquet.metadata.num_rows:
            yield parquet.schema_arrow.empty_table()
        for batch in parquet.iter_batches(BATCH_ROWS):
            yield pa.table(batch).replace_schema_metadata(parquet.schema_arrow.metadata)
