"""Reads the store's rows as the pages need them: found by a value or filtered, and with their answers.

A row's *key* is the hash of its uri. Unlike its number in a part, it holds while the store changes.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError
from embedstore.formats.index import Index
from embedstore.formats.store.hash_index import NOTHING, HashIndex, hashes
from embedstore.formats.store.reader import Part, Snapshot
from embedstore.formats.store.value_types import stacked
from embedstore.retrieval.rows import RowReader
from embedstore.vectors import Indices, to_column
from embedstore.web.column_cache import ColumnCache
from embedstore.web.filters import ColumnFilter
from embedstore.web.questions import Question

Result = TypeVar("Result")
RowsByPart = dict[Part, Indices]

STORED_COLUMNS = ["uri", "source", "path", "label", "origin", "content_hash", "width", "height"]


class Located(NamedTuple):
    """Where the rows with some keys lie."""

    rows: RowsByPart  # Only the parts that have any.
    positions: Indices  # For each of those rows in turn, the position of its key.


class Collection:
    """A store and the questions that are asked of it. `label` is that of the first question.

    A method that takes a snapshot raises `PartChanged` if a writer interferes, so call it within `fresh`.
    """

    def __init__(self, store: Snapshot, indexes: Sequence[Index]) -> None:
        self._cache = ColumnCache()
        self._vector_reader = RowReader()
        self.questions = [Question(store, index, self._cache) for index in indexes]
        if not indexes:
            self.questions = [Question(store, None, self._cache)]
        self.store = self.questions[0].asked(store)
        self.classes = self.questions[0].classes

        # The columns of answers that can be filtered by, each with its question and its name in `Question.answers`.
        self._answer_columns: dict[str, tuple[Question, str]] = {}
        for question in self.questions:
            for name in ("prediction", "answered_by") if question.index else ("prediction",):
                self._answer_columns[self.answer_column(question, name)] = (question, name)

    def answer_column(self, question: Question, name: str = "prediction") -> str:
        """Returns what a filter calls a column of answers: `prediction`, or for a later question `prediction:NAME`."""
        return name if question is self.questions[0] else f"{name}:{question.name}"

    def filterable_columns(self, store: Snapshot) -> list[str]:
        stored = [*store.metadata.names, *store.fragment_columns, "path", "label", "width", "height", "uri"]
        return [*self._answer_columns, *stored]

    def fresh(self, read: Callable[[Snapshot], Result]) -> Result:
        """Calls `read` on the store as it is now, and again if a writer replaces a part meanwhile."""
        return self.store.now().retrying(read)

    def warm_up(self, stop: threading.Event) -> None:
        """Reads and classifies each part that is not in memory, so that no request waits for that."""

        def warm_part(position: int, store: Snapshot) -> None:
            part = store.files[position]
            if not self._cache.is_full:
                self._cache.read(store, part, [*STORED_COLUMNS, *store.metadata.names])
            for column in ("uri", "content_hash"):
                self._cache.lookup(store, part, column)
            for question in self.questions:
                question.answers(store, part)

        for position in range(len(self.store.now().files)):
            if not stop.is_set():
                self.fresh(partial(warm_part, position))

    def size(self, store: Snapshot) -> int:
        """Returns the number of rows."""
        return sum(len(self._cache.lookup(store, part, "uri").keys) for part in store.files)

    def keys(self, store: Snapshot, rows: RowsByPart, column: str = "uri") -> Indices:
        """Returns the keys of these rows, or with `column` the hashes of their `content_hash`."""
        by_part = [self._cache.lookup(store, part, column).keys[numbers] for part, numbers in rows.items()]
        return np.concatenate([NOTHING, *by_part])

    def selection(self, filters: Sequence[ColumnFilter], store: Snapshot) -> RowsByPart:
        """Returns the numbers of the rows that pass every filter, for each part."""
        selected = {}
        for part in store.files:
            passes = np.ones(len(self._cache.lookup(store, part, "uri").keys), bool)
            for column_filter in filters:
                passes &= column_filter.matches(self.part_column(store, part, column_filter.column))
            selected[part] = np.flatnonzero(passes)
        return selected

    def locate(self, store: Snapshot, keys: Indices, column: str = "uri") -> Located:
        """Finds the rows with these keys, or with these hashes of `content_hash`."""
        positions_by_key = HashIndex(keys, np.arange(len(keys)))
        rows_by_part = {}
        all_positions = [NOTHING]
        for part in store.files:
            lookup = self._cache.lookup(store, part, column)
            # Whichever side is shorter is looked up in the other.
            if len(keys) <= len(lookup.keys):
                positions, rows = lookup.rows.find(keys)
            else:
                rows, positions = positions_by_key.find(lookup.keys)
            if len(rows):
                rows_by_part[part] = rows
                all_positions.append(positions)
        return Located(rows_by_part, np.concatenate(all_positions))

    def locate_all(self, keys: Indices, store: Snapshot) -> Located:
        """Finds exactly one row for each key, or raises."""
        located = self.locate(store, keys)
        if missing := abs(len(keys) - len(located.positions)):
            raise EmbedstoreError(f"{missing:,} of these images have left the collection. Reload the page.")
        return located

    def part_column(self, store: Snapshot, part: Part, name: str) -> pa.ChunkedArray:
        """Returns a filterable column of one part."""
        if name in self._answer_columns:
            question, answer_name = self._answer_columns[name]
            return question.answers(store, part)[answer_name]
        return self._cache.read(store, part, [name])[name]

    def column(self, store: Snapshot, name: str, rows: RowsByPart | None = None) -> pa.ChunkedArray:
        """Returns a filterable column, for these rows or for all."""
        if rows is None:
            by_part = [self.part_column(store, part, name) for part in store.files]
            return pa.chunked_array([chunk for cells in by_part for chunk in cells.chunks], by_part[0].type)
        return self.gather(store, rows, lambda part: {name: self.part_column(store, part, name)})[name]

    def table(self, store: Snapshot, rows: RowsByPart, names: Sequence[str]) -> pa.Table:
        """Returns stored columns of these rows."""
        return self.gather(store, rows, lambda part: self._cache.read(store, part, names))

    @staticmethod
    def gather(
        store: Snapshot, rows: RowsByPart, read: Callable[[Part], Mapping[str, pa.ChunkedArray] | pa.Table]
    ) -> pa.Table:
        """Returns these rows of the columns that `read` gives for a whole part."""
        rows = rows or {store.files[-1]: NOTHING}  # Any part gives the columns' types.
        return stacked([pa.table(read(part)).take(numbers) for part, numbers in rows.items()])

    def find(self, column: str, values: Sequence[str]) -> pa.Table:
        """Returns the rows that now have any of these uris or content hashes, with their vectors."""

        def read(store: Snapshot) -> pa.Table:
            rows = self.locate(store, np.unique(hashes(values)), column).rows
            rows = {part: np.sort(numbers) for part, numbers in rows.items()}
            files = [np.full(len(numbers), store.files.index(part)) for part, numbers in rows.items()]
            vectors = self._vector_reader.vectors(
                store, np.concatenate([NOTHING, *files]), np.concatenate([NOTHING, *rows.values()])
            )
            table = self.table(store, rows, [*STORED_COLUMNS, *store.metadata.names])
            return table.append_column("embedding", to_column(vectors))

        table = self.fresh(read)
        # Two values may share a hash, so the values themselves are compared too.
        return table.filter(pc.is_in(table[column], pa.array(values, pa.string())))
