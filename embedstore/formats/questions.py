"""The answers to several questions, as one table with a row for each image.

For each question Q, the Parquet file has the model's answer in `Q` and `Q_probability`, then `Q_accepted`, and
`Q_user_label` for a label that the user has set. A CSV has only the first two, as `export` gives them for one question.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError
from embedstore.formats.answers import PREDICTIONS, SEVERAL_QUESTIONS
from embedstore.formats.footer import read_footer, write_footer
from embedstore.formats.index import Index
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.store.metadata import RECORDED
from embedstore.tables.parquet import open_parquet, read_parquet

SUFFIXES = {"prediction": "", "probability": "_probability", "accepted": "_accepted", "user_label": "_user_label"}


def joined(images: pa.Table, answers: Mapping[str, pa.Table]) -> pa.Table:
    """The images' `uri` and `path`, each question's columns, and then those of the images' that have another name."""
    columns = {name: images[name] for name in ("uri", "path")}
    for question, table in answers.items():
        columns |= {question + suffix: table[name] for name, suffix in SUFFIXES.items() if name in table.column_names}
    taken = {name.lower() for name in columns}
    return pa.table(columns | {name: images[name] for name in images.column_names if name.lower() not in taken})


def footer_for(indexes: Sequence[Index], group_by: str | None) -> dict[str, str]:
    questions = json.dumps({index.question: index.all_names for index in indexes})
    return write_footer(SEVERAL_QUESTIONS, indexes[0].space, questions=questions, group_by=group_by or "")


def delivered(rows: pa.Table, *, user_labels: bool = True, asked: Sequence[str] = ()) -> pa.Table:
    """As `Kind.delivered` does for one question."""
    footer = rows.schema.metadata
    columns = {"path": rows["path"]}
    hidden = {"source", "uris", "paths", *RECORDED.names}.difference([*asked, footer[b"group_by"].decode()])
    for question, classes in json.loads(footer[b"questions"]).items():
        one = {name: rows[question + suffix] for name, suffix in SUFFIXES.items()}
        table = pa.table(one | {"uri": rows["uri"], "path": rows["path"]}, metadata={"group_by": ""})
        answers = PREDICTIONS.delivered(table, ClassMatcher(classes), user_labels=user_labels)
        columns |= {question: answers["prediction"], f"{question}_probability": answers["probability"]}
        hidden.update(question + suffix for suffix in SUFFIXES.values())
    return pa.table(columns | {name: rows[name] for name in rows.column_names if name not in hidden})


def all_accepted(rows: pa.Table) -> int:
    """The number of rows that have an accepted answer to every question."""
    accepted = pa.scalar(True)
    for question in questions_of(rows):
        accepted = pc.and_(accepted, rows[f"{question}_accepted"])
    return int(pc.sum(accepted, min_count=0).as_py())


def questions_of(rows: pa.Table) -> list[str]:
    return list(json.loads(rows.schema.metadata[b"questions"]))


def has_several(file: str) -> bool:
    with suppress(EmbedstoreError):
        return bool(read_footer(read_parquet(file, []).schema, SEVERAL_QUESTIONS, file))
    return False


def scan(file: str) -> Iterator[pa.Table]:
    with open_parquet(file) as opened:
        for batch in opened.iter_batches(16_384):
            yield pa.table(batch).replace_schema_metadata(opened.schema_arrow.metadata)
