"""The store's rows as the pages need them: found by a value, filtered, and with their answers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.classification.ranker import Ranker
from embedstore.formats.index import Index
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.store.hash_index import NOTHING, HashIndex, hashes
from embedstore.formats.store.labels import NONE_OF_THESE, is_users
from embedstore.formats.store.metadata import RECORDED
from embedstore.formats.store.reader import Part, Store
from embedstore.formats.store.rows import Row
from embedstore.formats.store.value_types import stacked
from embedstore.retrieval.rows import PartCache, Rows
from embedstore.retrieval.segment import vectors_of
from embedstore.tables.writing import with_short_floats
from embedstore.vectors import Indices, from_column, to_column, with_columns
from embedstore.web.filters import ColumnFilter

Result = TypeVar("Result")
STORED = ["uri", "source", "path", "label", "origin", "content_hash", "width", "height"]
LABELS = ["label", "origin"]


class Collection:
    def __init__(self, store: Store, index: Index | None) -> None:
        self.store, self._ranker = store, Ranker(index, 1) if index else None
        self.classes = ClassMatcher(index.all_names if index else {}, store.labels)
        self._rows, self._columns, self._answers = Rows(), defaultdict[str, Rows](Rows), PartCache()
        self._lookups: dict[tuple[str, str], tuple[Part, HashIndex]] = {}  # by column and part

    def filterable(self, store: Store) -> list[str]:
        return ["prediction", *store.metadata.names, "path", "label", "width", "height"]

    def warm_up(self) -> None:
        for column in ("uri", "content_hash"):
            self.find(column, [])

    def find(self, column: str, values: Sequence[str]) -> pa.Table:
        """The rows with any of these uris or content hashes, with their vectors."""

        def attempt(store: Store) -> pa.Table:
            found = self._located(store, column, values) or {store.files[-1]: NOTHING}
            return stacked([self._take(store, part, rows) for part, rows in found.items()])

        return self._settled(attempt)

    def copies(self, content_hashes: Sequence[str]) -> dict[str, list[Row]]:
        """By part, the rows with those bytes."""

        def attempt(store: Store) -> dict[str, list[Row]]:
            found = self._located(store, "content_hash", content_hashes)
            return {part.uri: self._names(store, part, rows).to_pylist() for part, rows in found.items()}

        return self._settled(attempt)

    def page(self, tests: Sequence[ColumnFilter], start: int, count: int) -> pa.Table:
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

    def everything(self, tests: Sequence[ColumnFilter]) -> Iterator[pa.Table]:
        def attempt(n: int, store: Store) -> pa.Table:
            return self._take(store, store.files[n], self._meeting(store, store.files[n], tests))

        return (self._settled(partial(attempt, n)) for n in range(len(self.store.now().files)))

    def selection(self, tests: Sequence[ColumnFilter], store: Store) -> dict[Part, Indices]:
        return {part: self._meeting(store, part, tests) for part in store.files}

    def delivered(self, rows: pa.Table, *, everything: bool = False) -> pa.Table:
        """As `export` would write them. With `everything`, the label and the recorded columns are there too."""
        stored, own = (
            with_short_floats(rows.drop_columns("embedding")),
            ("origin", "content_hash", "source", "width", "height"),
        )
        shown = stored.drop_columns(own if everything else [*own, *{*RECORDED.names} & {*stored.column_names}])
        if not self._ranker:
            return shown
        answered = self._ranker.rows(stored.select(STORED[:6]), from_column(rows["embedding"]))
        answered = answered.drop_columns(["origin", "content_hash"]).replace_schema_metadata({"group_by": ""})
        answers = self._ranker.kind.delivered(answered, self.classes)
        return with_columns(answers, **{x: shown[x] for x in shown.column_names if everything or x != "label"})

    def _settled(self, attempt: Callable[[Store], Result]) -> Result:
        return self.store.now().retrying(attempt)

    def _located(self, store: Store, column: str, values: Sequence[str]) -> dict[Part, Indices]:
        """The numbers of the rows with those values, in each part that has any."""
        keys, wanted, found = hashes(values), pa.array(values, pa.string()), {}
        for part in store.files:
            known = self._lookups.get((column, part.uri))
            if not known or known[0] != part:
                stored = hashes(store.read_version(part, [column])[0].to_pylist())
                known = self._lookups[column, part.uri] = (
                    part,
                    HashIndex(stored, np.arange(len(stored), dtype=np.int32)),
                )
            rows = np.unique(known[1].find(keys)[1])
            if len(rows):  # a hash may be another value's
                found[part] = rows[np.asarray(pc.is_in(self._names(store, part, rows)[column], wanted), bool)]
        return found

    def _names(self, store: Store, part: Part, rows: Indices) -> pa.Table:
        """The labels are read apart from the other columns, since they change far more often."""
        others = [name for name in [*STORED, *store.metadata.names] if name not in LABELS]
        labels = self._columns["label"].names(store, part, rows, LABELS)
        names = with_columns(self._rows.names(store, part, rows, others), label=labels[0], origin=labels[1])
        return names.select([*STORED, *store.metadata.names]).replace_schema_metadata()

    def _take(self, store: Store, part: Part, rows: Indices) -> pa.Table:
        vectors = self._rows.vectors(store, np.full(len(rows), store.files.index(part)), rows)
        return self._names(store, part, rows).append_column("embedding", to_column(vectors))

    def _meeting(self, store: Store, part: Part, tests: Sequence[ColumnFilter]) -> Indices:
        meets = np.ones(len(self._column(store, part, "size")), bool)
        for test in tests:
            meets &= test(self._column(store, part, test.column))
        return np.flatnonzero(meets)

    def _column(self, store: Store, part: Part, name: str) -> pa.ChunkedArray:
        if name not in ("label", "prediction"):
            return self._columns[name].names(store, part, None, [name])[0]
        labels, origins = self._columns["label"].names(store, part, None, LABELS).columns
        if name == "label" or not self._ranker:
            return labels

        def accepted(ranker: Ranker) -> pa.ChunkedArray:
            answers = ranker.answers(vectors_of(store, part))
            return pc.if_else(answers["accepted"], answers["prediction"], None)

        own = self.classes.answers(pc.if_else(is_users(origins), labels, None))
        ids = pc.coalesce(own, self._answers(part, part, partial(accepted, self._ranker)))
        return pc.if_else(pc.equal(ids, NONE_OF_THESE), None, ids)
