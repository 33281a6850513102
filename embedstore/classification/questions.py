"""Classifying by several indexes in one pass over the vectors."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.classification.batch import batches, columns_for, without_internal_columns
from embedstore.classification.ranker import Ranker
from embedstore.formats import questions
from embedstore.formats.index import Index
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.store.labels import LABEL, Origin, is_set_by_user, origin_column
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.rows import nfc_column
from embedstore.formats.store.value_types import converted
from embedstore.vectors import with_columns


class Questions:
    """Answers one question for each index. `columns` are the store's columns that this needs."""

    def __init__(
        self,
        store: Snapshot,
        indexes: Sequence[Index],
        min_probability: float | None,
        group_by: str | None,
        asked: Sequence[str] = (),
    ) -> None:
        self._indexes = indexes
        self._rankers = [Ranker(index, 1, min_probability) for index in indexes]
        self._group_by = group_by

        self._label_columns: list[str] = []
        self._matchers: list[ClassMatcher] = []
        for index in indexes:
            question_store = store.asking(index.question)
            self._label_columns.append(question_store.question)
            self._matchers.append(ClassMatcher(index.all_names, question_store.labels))

        usual_columns = columns_for(store, group_by, asked)
        self._extra_columns: list[str] = []
        for column in self._label_columns:
            self._extra_columns += [name for name in (column, origin_column(column)) if name not in usual_columns]
        self._layer_columns = list({name for ranker in self._rankers for name in ranker.layer_columns})
        self.columns = usual_columns + self._extra_columns + self._layer_columns

    def answered(self, parts: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Turns rows with `columns` into rows of the output file."""
        footer = questions.footer_for(self._indexes, self._group_by)
        fitted = pa.concat_arrays([ranker.fitted for ranker in self._rankers])
        labelled_parts = map(self._with_user_labels, parts)
        for rows, vectors, starts in batches(labelled_parts, self._group_by, fitted):
            origins = np.full(len(rows), Origin.FILE, np.int8)  # only the user's labels are left
            answers = {}
            for ranker, matcher in zip(self._rankers, self._matchers, strict=True):
                question = ranker.index.question
                stored = with_columns(rows, label=rows[f"{question}_user_label"], origin=origins)
                table = ranker.rows(stored, vectors, starts)
                answers[question] = with_columns(table, user_label=matcher.column(table["user_label"]))
            images = without_internal_columns(rows.drop_columns(self._layer_columns))
            yield questions.joined(images, answers).replace_schema_metadata(footer)

    def _with_user_labels(self, rows: pa.Table) -> pa.Table:
        """Adds QUESTION_user_label for each question, and drops the columns that were read only to make those."""
        user_labels = {}
        for index, column in zip(self._indexes, self._label_columns, strict=True):
            labels = nfc_column(converted(rows[column], pa.string()))
            is_by_user = is_set_by_user(rows[origin_column(column)])
            user_labels[f"{index.question}_user_label"] = pc.if_else(is_by_user, labels, None)

        dropped = list(self._extra_columns)
        if self._group_by != LABEL:
            dropped.append(LABEL)
        return with_columns(rows.drop_columns(dropped), **user_labels)
