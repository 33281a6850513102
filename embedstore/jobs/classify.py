"""classify: turns a store and an index into predictions, one part at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.classification.batch import Answers, answer_matching_rows, answer_store, write_answers
from embedstore.classification.questions import Questions
from embedstore.classification.ranker import Ranker
from embedstore.formats import questions
from embedstore.formats.answers import recorded_columns
from embedstore.formats.index import Index, read_indexes
from embedstore.formats.outputs import Output
from embedstore.formats.store.reader import Progress, Snapshot
from embedstore.storage.locations import Location


@dataclass(frozen=True)
class ClassifySummary:
    """What `classify` wrote."""

    images: int
    classes: int
    accepted: int
    """With several indexes, the images whose every answer is accepted. `classes` are those of all the indexes."""


def classify(
    store: Location,
    *,
    index: Location | Sequence[Location],
    out: Location,
    top_k: int = 5,
    min_probability: float | None = None,
    where: str | None = None,
    group_by: str | None = None,
    column: Sequence[str] = (),
    overwrite: bool = False,
    progress: Progress | None = None,
) -> ClassifySummary:
    """Write each image's `top_k` nearest classes to the Parquet file `out`.

    An answer below `min_probability`, by default the index's own threshold, is not `accepted`. `where` is an SQL
    condition on the store's columns. `progress(done, total)` counts the store's parts. With `group_by`, there is one
    answer for each value of that column, from all of its images.

    Latitude and longitude are written only if `column` names them. In a .csv or .jsonl, so are added, updated, taken
    and camera.

    With several indexes, there are the columns QUESTION and QUESTION_probability for each, and no `top_k`.
    """
    asked = recorded_columns(column)
    opened = Snapshot.open(store)
    indexes = read_indexes(index, opened)
    output = Output.claim(out, overwrite)
    answers = classify_store(
        opened,
        indexes,
        top_k=top_k,
        min_probability=min_probability,
        where=where,
        group_by=group_by,
        asked=asked,
        progress=progress,
    )
    images, accepted = write_answers(output, answers, _count_accepted if len(indexes) == 1 else _count_all_accepted)
    class_count = sum(len(question_index.class_ids) for question_index in indexes)
    return ClassifySummary(images, class_count, accepted)


def classify_store(
    store: Snapshot,
    indexes: Sequence[Index],
    *,
    top_k: int,
    min_probability: float | None,
    where: str | None,
    group_by: str | None,
    asked: Sequence[str] = (),
    progress: Progress | None = None,
) -> Answers:
    """Returns the answers that `classify` writes."""
    if len(indexes) == 1:
        ranker = Ranker(indexes[0], top_k, min_probability)
        question_store = store.asking(ranker.index.question)
        return answer_store(question_store, ranker, where=where, group_by=group_by, progress=progress, asked=asked)
    group_column = store.column(group_by) if group_by else None
    all_questions = Questions(store, indexes, min_probability, group_column, asked)
    tables = answer_matching_rows(store, all_questions.columns, where, all_questions.answered, progress)
    return Answers(tables, partial(questions.delivered, asked=asked))


def _count_accepted(rows: pa.Table) -> list[int]:
    return [pc.sum(rows["accepted"], min_count=0).as_py()]


def _count_all_accepted(rows: pa.Table) -> list[int]:
    return [questions.all_accepted(rows)]
