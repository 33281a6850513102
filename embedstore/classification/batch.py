"""What `classify`, `tag` and `predict` have in common: a store's rows go in, and rows of answers come out."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.classification.group_by import Batch, GroupVectors, in_groups
from embedstore.formats.answers import TAGS, AnswerKind
from embedstore.formats.index import Index
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.outputs import Output
from embedstore.formats.store.reader import Progress, Store
from embedstore.formats.store.value_types import conformed
from embedstore.vectors import Indices, from_column, with_columns

COLUMNS = ["uri", "source", "path", "label", "origin", "content_hash", "embedding"]
CANDIDATES_AT_ONCE = 1 << 21  # rows x k, so that a large --top-k needs no more memory


class Method(Protocol):
    kind: AnswerKind
    index: Index
    k: int

    fitted: pa.Array  # the contents whose labels shaped it

    def rows(self, stored: pa.Table, vectors: GroupVectors, starts: Indices | None = None) -> pa.Table:
        """`stored`, with its kind's columns. Each row has one vector or, given `starts`, several."""


def columns_for(store: Store, group_by: str | None) -> list[str]:
    """Answers carry every column that lies beside the parts."""
    return list(dict.fromkeys([*COLUMNS, *([store.column(group_by)] if group_by else []), *store.metadata.names]))


def batches(parts: Iterable[pa.Table], group_by: str | None, fitted: pa.Array, step: int = 1 << 20) -> Iterator[Batch]:
    """Rows with their vectors: at most `step` images at a time, or else a row for each group."""
    if group_by:
        yield from in_groups(parts, group_by, fitted)
        return
    for part in parts:
        for start in range(0, max(1, len(part)), step):
            rows = part.slice(start, step)
            yield rows.drop_columns("embedding"), from_column(rows["embedding"]), None


def answered(
    parts: Iterable[pa.Table], method: Method, group_by: str | None = None, classes: ClassMatcher | None = None
) -> Iterator[pa.Table]:
    """Rows with `columns_for` -> rows as the method's file has them. `classes` spell a user's label as its class."""
    for batch in batches(parts, group_by, method.fitted, max(1, CANDIDATES_AT_ONCE // method.k)):
        rows = method.rows(*batch).drop_columns(["origin", "content_hash", *["content_hashes"] * bool(group_by)])
        if classes and "user_label" in rows.column_names:
            rows = with_columns(rows, user_label=classes.column(rows["user_label"]))
        yield conformed(rows, method.kind.schema(method.index, method.k, rows.schema, group_by))


def answer_store(
    store: Store,
    method: Method,
    out: Output,
    count: Callable[[pa.Table], list[int]],
    *,
    where: str | None,
    group_by: str | None,
    progress: Progress | None,
) -> list[int]:
    """Gives the number of rows, and then the sum of each `count`. A table of records gets what `export` writes."""
    classes = ClassMatcher(method.index.all_names, store.labels)
    group_by = group_by and store.column(group_by)
    regions = ["regions"] if method.kind is TAGS and store.regions else []
    parts = store.scan(columns_for(store, group_by) + regions, where, progress)
    deliver = partial(method.kind.delivered, classes=classes)
    return write_answers(out, answered(parts, method, group_by, classes), deliver, count, store.no_image(where))


def write_answers(
    out: Output,
    tables: Iterable[pa.Table],
    deliver: Callable[[pa.Table], pa.Table],
    count: Callable[[pa.Table], list[int]],
    if_empty: Exception,
) -> list[int]:
    counts = []

    def counted() -> Iterator[pa.Table]:
        for table in tables:
            counts.append([len(table), *count(table)])
            yield deliver(table) if out.is_records else table
        if not counts:
            raise if_empty

    out.write(counted())
    return list(map(sum, zip(*counts, strict=True)))


def named_rows(store: Store, paths: Mapping[str, str], columns: list[str]) -> Iterator[pa.Table]:
    """The rows of these uris, under these paths."""
    uris, names = pa.array(list(paths), pa.string()), pa.array(paths.values(), pa.string())
    for part in store.parts:
        if pc.any(pc.is_in(store.read(part, ["uri"])["uri"], uris)).as_py():
            rows = store.read(part, columns)
            yield with_columns(rows, path=names.take(pc.index_in(rows["uri"], uris))).filter(
                pc.field("path").is_valid()
            )
