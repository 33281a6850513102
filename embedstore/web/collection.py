"""The store's rows as the pages need them: found by a value, filtered, and with their answers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.index import Index
from embedstore.formats.matching import Matcher
from embedstore.formats.store.labels import NONE_OF_THESE, is_users
from embedstore.formats.store.metadata import RECORDED, stacked
from embedstore.formats.store.reader import Part, PartChanged, Store
from embedstore.methods.nearest import Ranker
from embedstore.retrieval.rows import Kept, Rows
from embedstore.retrieval.segment import vectors_of
from embedstore.vectors import Indices, from_column, to_column, with_columns
from embedstore.web.filters import Test

Result = TypeVar("Result")
STORED = ["uri", "source", "path", "label", "origin", "content_hash", "width", "height"]


class Collection:
    def __init__(self, store: Store, index: Index | None) -> None:
        self.store, self._ranker = store, Ranker(index, 1) if index else None
        self.classes = Matcher(index.all_names if index else {})
        self._rows, self._columns, self._answers = Rows(), defaultdict[str, Rows](Rows), Kept()

    def filterable(self, store: Store) -> list[str]:
        return ["prediction", *store.metadata.names, "path", "label", "width", "height"]

    def find(self, column: str, values: Sequence[str]) -> pa.Table:
        """The rows with any of these values, with their vectors."""
        wanted = pa.array(values, pa.string())

        def attempt(store: Store) -> pa.Table:
            found = {p: np.flatnonzero(pc.is_in(self._column(store, p, column), wanted)) for p in store.files}
            last = store.files[-1]
            return stacked([self._take(store, part, rows) for part, rows in found.items() if len(rows) or part == last])

        return self._settled(attempt)

    def page(self, tests: Sequence[Test], start: int, count: int) -> pa.Table:
        """In the store's order. Only as many parts are looked at as it takes."""

        def attempt(store: Store) -> pa.Table:
            tables, passed = list[pa.Table](), 0
            for part in store.files:
                rows = self._meeting(store, part, tests)
                if len(own := rows[max(0, start - passed) : start + count - passed]) or not tables:
                    tables.append(self._take(store, part, own))
                if (passed := passed + len(rows)) >= start + count:
                    break
            return stacked(tables)

        return self._settled(attempt)

    def everything(self, tests: Sequence[Test]) -> Iterator[pa.Table]:
        def attempt(n: int, store: Store) -> pa.Table:
            return self._take(store, store.files[n], self._meeting(store, store.files[n], tests))

        return (self._settled(partial(attempt, n)) for n in range(len(self.store.now().files)))

    def selection(self, tests: Sequence[Test], store: Store) -> dict[Part, Indices]:
        return {part: self._meeting(store, part, tests) for part in store.files}

    def delivered(self, rows: pa.Table, *, everything: bool = False) -> pa.Table:
        """As `export` would write them. With `everything`, the label and the recorded columns are there too."""
        stored, own = rows.drop_columns("embedding"), ("origin", "content_hash", "source", "width", "height")
        shown = stored.drop_columns(own if everything else [*own, *{*RECORDED.names} & {*stored.column_names}])
        if not self._ranker:
            return shown
        answered = self._ranker.rows(stored.select(STORED[:6]), from_column(rows["embedding"]))
        answered = answered.drop_columns(["origin", "content_hash"]).replace_schema_metadata({"group_by": ""})
        answers = self._ranker.kind.delivered(answered, self.classes)
        return with_columns(answers, **{x: shown[x] for x in shown.column_names if everything or x != "label"})

    def _settled(self, attempt: Callable[[Store], Result]) -> Result:
        while True:
            with suppress(PartChanged):
                return attempt(self.store.now())

    def _take(self, store: Store, part: Part, rows: Indices) -> pa.Table:
        names = self._rows.names(store, part, rows, [*STORED, *store.metadata.names]).replace_schema_metadata()
        vectors = self._rows.vectors(store, np.full(len(rows), store.files.index(part)), rows)
        return names.append_column("embedding", to_column(vectors))

    def _meeting(self, store: Store, part: Part, tests: Sequence[Test]) -> Indices:
        meets = np.ones(len(self._column(store, part, "size")), bool)
        for test in tests:
            meets &= test(self._column(store, part, test.column))
        return np.flatnonzero(meets)

    def _column(self, store: Store, part: Part, name: str) -> pa.ChunkedArray:
        if name not in ("label", "prediction"):
            return self._columns[name].names(store, part, None, [name])[0]
        labels, origins = self._columns["label"].names(store, part, None, ["label", "origin"]).columns
        if name == "label" or not self._ranker:
            return labels

        def accepted(ranker: Ranker) -> pa.ChunkedArray:
            answers = ranker.answers(vectors_of(store, part))
            return pc.if_else(answers["accepted"], answers["prediction"], None)

        own = self.classes.column(pc.if_else(is_users(origins), labels, None))
        ids = pc.coalesce(own, self._answers(part, part, partial(accepted, self._ranker)))
        return pc.if_else(pc.equal(ids, NONE_OF_THESE), None, ids)
