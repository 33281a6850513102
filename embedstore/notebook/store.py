"""Defines `embedstore.Store`: a store, or the part of it that meets a condition, whose methods return tables.

Each method hands its work to the reader or to a job, which is imported only then. So opening a store is quick.
"""

import copy
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

import embedstore
from embedstore.errors import EmbedstoreError, check_count
from embedstore.formats.store.reader import Snapshot, condition_of
from embedstore.notebook.shared_model import IndexInput, SharedModel
from embedstore.retrieval.matrix import read_matrix
from embedstore.storage.locations import Location, listed
from embedstore.tables.in_memory import TableInput, as_file
from embedstore.vectors import Vectors

if TYPE_CHECKING:
    from embedstore.retrieval.queries import Query

EMBEDDING = "embedding"
RANDOM_CALL = re.compile(r"\brandom\s*\(\s*\)", re.IGNORECASE)


class Store:
    """A store, or a view of it from `where`. Every call sees the store as it is at that moment.

    The model is loaded only for a search or for class names. `model` says where it is, if it has moved.
    """

    def __init__(self, location: Location, *, model: Location | None = None, device: str = "auto") -> None:
        self._opened = Snapshot.open(location)
        self._where: str | None = None
        self._model = SharedModel(self._opened, model, device)

    def where(self, condition: str) -> Self:
        """Returns a view of the images that also meet an SQL condition, such as `"price < 20"`."""
        if RANDOM_CALL.search(condition):
            raise EmbedstoreError(
                "With random(), each call would see other images. For a tenth of them, write hash(uri) % 10 = 0."
            )
        snapshot = self._opened.now()
        snapshot.read(snapshot.parts[-1], ["size"], condition_of(condition))  # so that a mistake shows here
        view = copy.copy(self)
        view._where = condition if self._where is None else f"({_closed(self._where)}) AND ({_closed(condition)})"
        return view

    def __len__(self) -> int:
        return sum(len(rows) for rows in self._opened.now().scan(["size"], self._where))

    @property
    def columns(self) -> list[str]:
        """The names of the columns of `to_arrow`. Your own come last."""
        return _column_names(self._opened.now(), None)

    def to_arrow(self, columns: Sequence[str] | None = None) -> pa.Table:
        """Returns the rows, without their vectors unless `columns` names `embedding`."""
        return self._reader(columns).read_all()

    def head(self, count: int = 10) -> pa.Table:
        """Returns the first rows of `to_arrow`, without reading the rest."""
        check_count("count", count)
        reader = self._reader(None)
        return next(_in_batches(reader, count), reader.schema.empty_table())

    def batches(self, size: int = 16_384, *, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Yields the rows `size` at a time, for a store that does not fit in memory. The last batch may be shorter.

        Unless `columns` says otherwise, they have the columns of `to_arrow` and `embedding`.
        """
        check_count("size", size)
        reader = self._reader([*self.columns, EMBEDDING] if columns is None else columns)
        return _in_batches(reader, size)

    def vectors(self) -> Vectors:
        """Returns the unit vectors as float32 [rows, dim], in the order of `to_arrow`."""
        return read_matrix(self._opened.now(), condition_of(self._where))

    def classify(
        self,
        index: IndexInput,
        *,
        top_k: int = 5,
        min_probability: float | None = None,
        group_by: str | None = None,
    ) -> pa.Table:
        """Returns the table that `embedstore.classify` would write.

        `index` is an index, a list of indexes, a list of class names, or a table of classes.
        """
        from embedstore.jobs.classify import classify_store

        snapshot = self._opened.now()
        indexes = self._model.indexes(index)
        answers = classify_store(
            snapshot, indexes, top_k=top_k, min_probability=min_probability, where=self._where, group_by=group_by
        )
        return pa.concat_tables(answers.tables)

    def tag(
        self,
        index: IndexInput,
        *,
        top_k: int = 5,
        min_probability: float = 0.5,
        labels: TableInput | None = None,
        group_by: str | None = None,
    ) -> pa.Table:
        """Returns the table that `embedstore.tag` would write. `index` is as for `classify`, but only one."""
        from embedstore.classification.batch import answer_store
        from embedstore.jobs.tag import fitted_tagger

        prototypes, *others = self._model.indexes(index)
        if others:
            raise EmbedstoreError("tag takes one index, and was given several.")
        snapshot = self._opened.now().asking(prototypes.question)
        tagger = fitted_tagger(
            snapshot, prototypes, lambda: self._model.loaded().prompts, top_k, min_probability, as_file(labels)
        )
        return pa.concat_tables(answer_store(snapshot, tagger, where=self._where, group_by=group_by).tables)

    def search(
        self, queries: "Query | Iterable[Query]", top_k: int = 10, *, exact: bool = False, group_by: str | None = None
    ) -> pa.Table:
        """Returns each query's `top_k` nearest images, as `Searcher.search` does."""
        return self._model.searcher().search(queries, top_k, self._where, exact, group_by=group_by)

    def duplicates(self, *, threshold: float | None = None) -> pa.Table:
        """Returns a row for each image that has a copy among these images, as `embedstore.duplicates` does."""
        return embedstore.duplicates(self._opened.root, threshold=threshold, where=self._where)

    def label(
        self,
        table: TableInput,
        *,
        question: str | None = None,
        clear_empty: bool = False,
        path_column: str | None = None,
        label_column: str | None = None,
    ) -> "embedstore.LabelSummary":
        """Saves the labels of a table in the store, as `embedstore.label` does. A view labels only its own images."""
        return embedstore.label(
            self._opened.root,
            table,
            question=question,
            clear_empty=clear_empty,
            path_column=path_column,
            label_column=label_column,
            where=self._where,
        )

    def attach(
        self,
        table: TableInput | None = None,
        *,
        path_column: str | None = None,
        drop: Sequence[str] = (),
        clear_empty: bool = False,
    ) -> "embedstore.AttachSummary":
        """Saves the columns of a table in the store, as `embedstore.attach` does. A view sets only its own images."""
        return embedstore.attach(
            self._opened.root, table, path_column=path_column, drop=drop, clear_empty=clear_empty, where=self._where
        )

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        """Offers the rows of `to_arrow` to any library that reads Arrow, as in `polars.DataFrame(store)`."""
        return self._reader(None).__arrow_c_stream__(requested_schema)

    def __fspath__(self) -> str:
        """Lets every function that takes the path of a store take this object."""
        if self._where is not None:
            raise EmbedstoreError(
                "This function takes a whole store, and was given a view. Give the store, and the condition as `where`."
            )
        return self._opened.root

    def __repr__(self) -> str:
        text = f"Store({self._opened.root!r})"
        return text if self._where is None else f"{text}.where({self._where!r})"

    def _repr_html_(self) -> str:
        """Returns the summary that a notebook shows."""
        from embedstore.notebook.display import summary_html

        return summary_html(self._opened.now(), self._where)

    def _reader(self, columns: Sequence[str] | None) -> pa.RecordBatchReader:
        """Returns the rows of one snapshot, as a stream that has its columns even if it has no row."""
        snapshot = self._opened.now()
        names = _column_names(snapshot, columns)
        schema = snapshot.read(snapshot.parts[-1], names).schema.remove_metadata()
        parts = snapshot.scan(names, self._where)
        return pa.RecordBatchReader.from_batches(schema, (batch for rows in parts for batch in rows.to_batches()))


def _closed(condition: str) -> str:
    """Ends a condition's last line if it may hold a comment, which would swallow whatever follows."""
    return condition + "\n" if "--" in condition else condition


def _column_names(snapshot: Snapshot, columns: Sequence[str] | None) -> list[str]:
    """Returns the columns as the store spells them. The default is all but the vectors."""
    if columns is None:
        return [name for name in snapshot.columns if name != EMBEDDING]
    names = [EMBEDDING if name.lower() == EMBEDDING else snapshot.column(name) for name in listed(columns)]
    if not names:
        raise EmbedstoreError("The list of columns is empty. Name at least one.")
    return list(dict.fromkeys(names))


def _in_batches(reader: pa.RecordBatchReader, size: int) -> Iterator[pa.Table]:
    """Yields a stream's rows in tables of `size` rows, and then the rest."""
    waiting = reader.schema.empty_table()
    for batch in reader:
        waiting = pa.concat_tables([waiting, pa.table(batch)])
        while len(waiting) >= size:
            yield waiting[:size]
            waiting = waiting[size:]
    if len(waiting):
        yield waiting
