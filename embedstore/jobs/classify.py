"""classify: a store and an index to predictions, one part at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.classification.batch import answer_store, write_answers
from embedstore.classification.questions import Questions
from embedstore.classification.ranker import Ranker
from embedstore.formats import questions
from embedstore.formats.index import read_indexes
from embedstore.formats.outputs import Output
from embedstore.formats.store.reader import Progress, Store
from embedstore.storage.locations import Location


@dataclass(frozen=True)
class ClassifySummary:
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
    overwrite: bool = False,
    progress: Progress | None = None,
) -> ClassifySummary:
    """Write each image's `top_k` nearest classes to the Parquet file `out`.

    An answer below `min_probability`, by default the index's own threshold, is not `accepted`. `where` is an SQL
    condition on the store's columns. `progress(done, total)` counts the store's parts. With `group_by`, there is one
    answer for each value of that column, from all of its images.

    With several indexes, there are the columns QUESTION and QUESTION_probability for each, and no `top_k`.
    """
    opened = Store.open(store)
    indexes = read_indexes(index, opened)
    output = Output.claim(out, overwrite)
    if len(indexes) == 1:
        ranker = Ranker(indexes[0], top_k, min_probability)
        asking = opened.asking(ranker.index.question)
        images, accepted = answer_store(
            asking, ranker, output, _accepted, where=where, group_by=group_by, progress=progress
        )
    else:
        asked = Questions(opened, indexes, min_probability, group_by and opened.column(group_by))
        tables = asked.answered(opened.scan(asked.columns, where, progress))
        images, accepted = write_answers(
            output, tables, questions.delivered, lambda rows: [questions.all_accepted(rows)], opened.no_image(where)
        )
    return ClassifySummary(images, sum(len(each.class_ids) for each in indexes), accepted)


def _accepted(rows: pa.Table) -> list[int]:
    return [pc.sum(rows["accepted"]).as_py()]
