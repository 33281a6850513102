"""Reads the store's rows as the pages need them: found by a value or filtered, and with their predictions."""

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
from embedstore.formats.store.labels import NONE_OF_THESE, is_set_by_user
from embedstore.formats.store.metadata import RECORDED
from embedstore.formats.store.reader import Part, Store
from embedstore.formats.store.rows import Row
from embedstore.formats.store.value_types import stacked
from embedstore.retrieval.rows import PartCache, RowReader
from embedstore.retrieval.segment import vectors_of
from embedstore.tables.writing import with_short_floats
from embedstore.vectors import Indices, from_column, to_column, with_columns
from embedstore.web.filters import ColumnFilter

Result = TypeVar("Result")

IDENTITY_COLUMNS = ["uri", "source", "path", "label", "origin", "content_hash"]  # what a ranker copies to its rows
STORED_COLUMNS = [*IDENTITY_COLUMNS, "width", "height"]
LABEL_COLUMNS = ["label", "origin"]
INTERNAL_COLUMNS = ["origin", "content_hash", "source", "width", "height"]  # left out of `as_exported`


class Collection:
    """A store, with an index of classes if there is one. Each call sees the store as it is at that moment."""

    def __init__(self, store: Store, index: Index | None) -> None:
        self.store = store
        self.classes = ClassMatcher(index.all_names if index else {}, store.labels)
        self._ranker = Ranker(index, 1) if index else None
        self._reader = RowReader()
        # A reader caches one set of columns for each part, so every column that is read alone has a reader.
        self._column_readers: dict[str, RowReader] = defaultdict(RowReader)
        self._predictions = PartCache()
        self._lookups: dict[tuple[str, str], tuple[Part, HashIndex]] = {}  # by column and the part's uri

    def filterable_columns(self, store: Store) -> list[str]:
        return ["prediction", *store.metadata.names, "path", "label", "width", "height"]

    def warm_up(self) -> None:
        """Builds the lookup tables, so that no request waits for them."""
        for column in ("uri", "content_hash"):
            self.find(column, [])

    def find(self, column: str, values: Sequence[str]) -> pa.Table:
        """Returns the rows with any of these uris or content hashes, with their vectors."""

        def read(store: Store) -> pa.Table:
            rows_by_part = self._locate(store, column, values)
            if not rows_by_part:
                rows_by_part = {store.files[-1]: NOTHING}  # Any part gives the columns' types.
            return stacked([self._read_with_vectors(store, part, rows) for part, rows in rows_by_part.items()])

        return self._on_fresh_snapshot(read)

    def copies(self, content_hashes: Sequence[str]) -> dict[str, list[Row]]:
        """Returns the rows with those content hashes, by the uri of their part."""

        def read(store: Store) -> dict[str, list[Row]]:
            rows_by_part = self._locate(store, "content_hash", content_hashes)
            return {part.uri: self._read(store, part, rows).to_pylist() for part, rows in rows_by_part.items()}

        return self._on_fresh_snapshot(read)

    def page(self, filters: Sequence[ColumnFilter], start: int, count: int) -> pa.Table:
        """Returns a range of the rows that pass the filters, in the store's order. It stops once it has them."""
        end = start + count

        def read(store: Store) -> pa.Table:
            tables: list[pa.Table] = []
            rows_before = 0
            for part in store.files:
                rows = self._matching_rows(store, part, filters)
                page_rows = rows[max(0, start - rows_before) : end - rows_before]
                if len(page_rows) or not tables:  # Even an empty page needs one table, for its columns.
                    tables.append(self._read_with_vectors(store, part, page_rows))
                rows_before += len(rows)
                if rows_before >= end:
                    break
            return stacked(tables)

        return self._on_fresh_snapshot(read)

    def scan(self, filters: Sequence[ColumnFilter]) -> Iterator[pa.Table]:
        """Yields all the rows that pass the filters, one part at a time."""

        def read(position: int, store: Store) -> pa.Table:
            part = store.files[position]
            return self._read_with_vectors(store, part, self._matching_rows(store, part, filters))

        for position in range(len(self.store.now().files)):
            yield self._on_fresh_snapshot(partial(read, position))

    def selection(self, filters: Sequence[ColumnFilter], store: Store) -> dict[Part, Indices]:
        """Returns the numbers of the rows that pass the filters in each part, for a search."""
        return {part: self._matching_rows(store, part, filters) for part in store.files}

    def as_exported(self, rows: pa.Table, *, with_details: bool = False) -> pa.Table:
        """Returns the rows as `export` would write them. `with_details` keeps the label and the recorded columns."""
        stored = with_short_floats(rows.drop_columns("embedding"))
        hidden = list(INTERNAL_COLUMNS)
        if not with_details:
            hidden += set(RECORDED.names) & set(stored.column_names)
        shown = stored.drop_columns(hidden)
        if not self._ranker:
            return shown

        predictions = self._ranker.rows(stored.select(IDENTITY_COLUMNS), from_column(rows["embedding"]))
        predictions = predictions.drop_columns(["origin", "content_hash"]).replace_schema_metadata({"group_by": ""})
        exported = self._ranker.kind.delivered(predictions, self.classes)
        names = [name for name in shown.column_names if with_details or name != "label"]
        return with_columns(exported, **{name: shown[name] for name in names})

    def _on_fresh_snapshot(self, read: Callable[[Store], Result]) -> Result:
        """Calls `read` on the store as it is now, and again if a writer replaces a part meanwhile."""
        return self.store.now().retrying(read)

    def _locate(self, store: Store, column: str, values: Sequence[str]) -> dict[Part, Indices]:
        """Returns the numbers of the rows with those values, in each part that has any."""
        keys = hashes(values)
        wanted = pa.array(values, pa.string())
        rows_by_part = {}
        for part in store.files:
            rows = np.unique(self._lookup(store, part, column).find(keys)[1])
            if len(rows):
                # Two values may share a hash, so the values themselves are compared too.
                is_wanted = pc.is_in(self._read(store, part, rows)[column], wanted)
                rows_by_part[part] = rows[np.asarray(is_wanted, bool)]
        return rows_by_part

    def _lookup(self, store: Store, part: Part, column: str) -> HashIndex:
        """Returns a table from the hashes of a column to row numbers. It is built once for each version of a part."""
        if entry := self._lookups.get((column, part.uri)):
            cached_part, lookup = entry
            if cached_part == part:
                return lookup
        keys = hashes(store.read_version(part, [column])[0].to_pylist())
        lookup = HashIndex(keys, np.arange(len(keys), dtype=np.int32))
        self._lookups[column, part.uri] = (part, lookup)
        return lookup

    def _read(self, store: Store, part: Part, rows: Indices) -> pa.Table:
        """Returns those rows of a part, without their vectors."""
        columns = [*STORED_COLUMNS, *store.metadata.names]
        # The labels are cached apart from the other columns, since they change far more often.
        labels, origins = self._column_readers["label"].columns(store, part, rows, LABEL_COLUMNS).columns
        other_columns = [name for name in columns if name not in LABEL_COLUMNS]
        table = self._reader.columns(store, part, rows, other_columns)
        table = with_columns(table, label=labels, origin=origins)
        return table.select(columns).replace_schema_metadata()

    def _read_with_vectors(self, store: Store, part: Part, rows: Indices) -> pa.Table:
        files = np.full(len(rows), store.files.index(part))
        vectors = self._reader.vectors(store, files, rows)
        return self._read(store, part, rows).append_column("embedding", to_column(vectors))

    def _matching_rows(self, store: Store, part: Part, filters: Sequence[ColumnFilter]) -> Indices:
        """Returns the numbers of the part's rows that pass every filter."""
        row_count = len(self._column(store, part, "size"))
        passes = np.ones(row_count, bool)
        for column_filter in filters:
            passes &= column_filter.matches(self._column(store, part, column_filter.column))
        return np.flatnonzero(passes)

    def _column(self, store: Store, part: Part, name: str) -> pa.ChunkedArray:
        """Returns a whole column of a part.

        `prediction` is the class that a user gave, or else the accepted prediction. Without classes it is the label.
        """
        if name not in ("label", "prediction"):
            return self._column_readers[name].columns(store, part, None, [name])[0]
        labels, origins = self._column_readers["label"].columns(store, part, None, LABEL_COLUMNS).columns
        if name == "label" or not self._ranker:
            return labels

        user_classes = self.classes.answers(pc.if_else(is_set_by_user(origins), labels, None))
        predict = partial(_accepted_predictions, self._ranker, store, part)
        class_ids = pc.coalesce(user_classes, self._predictions.get(part, part, predict))
        return pc.if_else(pc.equal(class_ids, NONE_OF_THESE), None, class_ids)


def _accepted_predictions(ranker: Ranker, store: Store, part: Part) -> pa.ChunkedArray:
    """Classifies a whole part. A prediction that is not accepted becomes null."""
    answers = ranker.answers(vectors_of(store, part))
    return pc.if_else(answers["accepted"], answers["prediction"], None)
