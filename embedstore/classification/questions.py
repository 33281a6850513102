"""Classifying by several indexes in one pass over the vectors."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.classification.batch import batches, columns_for
from embedstore.classification.ranker import Ranker
from embedstore.formats import questions
from embedstore.formats.index import Index
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.store.labels import LABEL, Origin, is_users, origin_column
from embedstore.formats.store.reader import Store
from embedstore.formats.store.rows import nfc_column
from embedstore.formats.store.value_types import converted
from embedstore.vectors import with_columns

INTERNAL = ["origin", "content_hash", "content_hashes"]


class Questions:
    def __init__(
        self, store: Store, indexes: Sequence[Index], min_probability: float | None, group_by: str | None
    ) -> None:
        self._indexes = indexes
        self._rankers = [Ranker(index, 1, min_probability) for index in indexes]
        self._group_by = group_by
        asking = [store.asking(index.question) for index in indexes]
        self._label_columns = [each.question for each in asking]
        self._matchers = [
            ClassMatcher(index.all_names, each.labels) for index, each in zip(indexes, asking, strict=True)
        ]
        usual = columns_for(store, group_by)
        extra = [
            name for column in self._label_columns for name in (column, origin_column(column)) if name not in usual
        ]
        self.columns = usual + extra  # to read from the store
        self._extra = extra

    def answered(self, parts: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Rows with `columns` -> rows as the file has them."""
        footer = questions.footer_for(self._indexes, self._group_by)
        fitted = pa.concat_arrays([ranker.fitted for ranker in self._rankers])
        for rows, vectors, starts in batches(map(self._with_user_labels, parts), self._group_by, fitted):
            by_user = np.full(len(rows), Origin.FILE, np.int8)
            answers = {}
            for ranker, classes in zip(self._rankers, self._matchers, strict=True):
                question = ranker.index.question
                stored = with_columns(rows, label=rows[f"{question}_user_label"], origin=by_user)
                table = ranker.rows(stored, vectors, starts)
                answers[question] = with_columns(table, user_label=classes.column(table["user_label"]))
            images = rows.drop_columns([name for name in INTERNAL if name in rows.column_names])
            yield questions.joined(images, answers).replace_schema_metadata(footer)

    def _with_user_labels(self, rows: pa.Table) -> pa.Table:
        own = {}
        for index, column in zip(self._indexes, self._label_columns, strict=True):
            labels = nfc_column(converted(rows[column], pa.string()))
            own[f"{index.question}_user_label"] = pc.if_else(is_users(rows[origin_column(column)]), labels, None)
        return with_columns(rows.drop_columns([*self._extra, *([] if self._group_by == LABEL else [LABEL])]), **own)
