"""The loop that `classify`, `tag` and `predict` share: a store's rows go in, and rows of answers come out."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.classification.group_by import DURATIONS, Batch, GroupVectors, group_batches
from embedstore.formats.answers import GPS_COLUMNS, TAGS, AnswerKind
from embedstore.formats.index import Index
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.outputs import Output
from embedstore.formats.store.reader import Progress, Snapshot
from embedstore.formats.store.value_types import conformed
from embedstore.vectors import Indices, from_column, with_columns

COLUMNS = ["uri", "source", "path", "label", "origin", "content_hash", "embedding"]
CANDIDATES_AT_ONCE = 1 << 21  # rows x k, so that a large --top-k needs no more memory


class Method(Protocol):
    """A way of answering stored vectors: a `Ranker` or a `Tagger`."""

    kind: AnswerKind
    index: Index
    k: int  # candidates for each row
    fitted: pa.Array  # the content hashes of the images whose labels it was fitted on
    layer_columns: list[str]  # the column of layer vectors, if it has a use for them

    def rows(self, stored: pa.Table, vectors: GroupVectors, starts: Indices | None = None) -> pa.Table:
        """Returns `stored` with the answer columns. Each row has one vector or, given `starts`, several."""


@dataclass(frozen=True)
class Answers:
    """A store's answers, which are worked out as they are read."""

    tables: Iterator[pa.Table]  # at least one, with the columns of the Parquet file
    to_records: Callable[[pa.Table], pa.Table]  # gives a table the columns of a CSV or JSON Lines file


def columns_for(store: Snapshot, group_by: str | None, asked: Sequence[str] = ()) -> list[str]:
    """Returns the columns to read. Answers carry the metadata columns along, but the GPS ones only if `asked` for."""
    columns = list(COLUMNS)
    if group_by:
        columns.append(store.column(group_by))
    columns.extend(store.fragment_columns)
    columns.extend(name for name in store.metadata.names if name not in GPS_COLUMNS)
    columns.extend(asked)
    return list(dict.fromkeys(columns))


def batches(
    parts: Iterable[pa.Table], group_by: str | None, fitted: pa.Array, batch_size: int = 1 << 20
) -> Iterator[Batch]:
    """Yields rows with their vectors: at most `batch_size` images at a time, or else a row for each group."""
    if group_by:
        yield from group_batches(parts, group_by, fitted)
        return
    for part in parts:
        for start in range(0, max(1, len(part)), batch_size):  # an empty part gives one empty batch
            rows = part.slice(start, batch_size)
            yield rows.drop_columns("embedding"), from_column(rows["embedding"]), None


def answered(
    parts: Iterable[pa.Table], method: Method, group_by: str | None = None, classes: ClassMatcher | None = None
) -> Iterator[pa.Table]:
    """Turns rows with the columns of `columns_for` into rows of the method's output file.

    With `classes`, a user's label is spelled as the class that it means.
    """
    batch_size = max(1, CANDIDATES_AT_ONCE // method.k)

    for stored, vectors, starts in batches(parts, group_by, method.fitted, batch_size):
        rows = without_internal_columns(method.rows(stored, vectors, starts))
        if classes and "user_label" in rows.column_names:
            rows = with_columns(rows, user_label=classes.column(rows["user_label"]))
        schema = method.kind.schema(method.index, method.k, rows.schema, group_by)
        yield conformed(rows, schema)


def without_internal_columns(rows: pa.Table) -> pa.Table:
    """Drops the columns that are needed to answer, but not written.

    While a group is answered, its `content_hash` may be that of a fitted image. It becomes that of the group's `uri`.
    """
    rows = rows.drop_columns([name for name in ("origin", DURATIONS) if name in rows.column_names])
    if "content_hashes" not in rows.column_names:
        return rows
    group_uris = rows["uri"].take(pc.list_parent_indices(rows["uris"]))
    is_typical = pc.equal(pc.list_flatten(rows["uris"]), group_uris)
    typical_uris = group_uris.filter(is_typical)
    typical_hashes = pc.list_flatten(rows["content_hashes"]).filter(is_typical)
    content_hashes = typical_hashes.take(pc.index_in(rows["uri"], typical_uris))
    return with_columns(rows.drop_columns("content_hashes"), content_hash=content_hashes)


def answer_store(
    store: Snapshot,
    method: Method,
    *,
    where: str | None,
    group_by: str | None,
    progress: Progress | None = None,
    asked: Sequence[str] = (),
) -> Answers:
    """Answers a store's rows. `asked` are the recorded columns that --column names."""
    classes = ClassMatcher(method.index.all_names, store.labels)
    if group_by:
        group_by = store.column(group_by)
    columns = [*columns_for(store, group_by, asked), *method.layer_columns]
    if method.kind is TAGS and store.regions:
        columns.append("regions")

    answer = partial(answered, method=method, group_by=group_by, classes=classes)
    tables = answer_matching_rows(store, columns, where, answer, progress)
    return Answers(tables, partial(method.kind.delivered, classes=classes, asked=asked))


def answer_matching_rows(
    store: Snapshot,
    columns: Sequence[str],
    where: str | None,
    answer: Callable[[Iterable[pa.Table]], Iterator[pa.Table]],
    progress: Progress | None,
) -> Iterator[pa.Table]:
    """Yields the answers for the rows that meet `where`. If none does, it yields one table that has only columns."""
    has_rows = False
    for table in answer(store.scan(columns, where, progress)):
        has_rows = True
        yield table
    if has_rows:
        return
    # The columns depend on the index, the store and the options. The answer for any one image has them all.
    any_part = next(store.scan(columns), None)
    if any_part is None:
        raise store.no_image()
    yield next(answer([any_part[:1]]))[:0]


def write_answers(out: Output, answers: Answers, count: Callable[[pa.Table], list[int]]) -> list[int]:
    """Writes the answers, and returns the number of rows followed by the total of each number that `count` gives."""
    table_counts = []

    def counted_tables() -> Iterator[pa.Table]:
        for table in answers.tables:
            table_counts.append([len(table), *count(table)])
            yield answers.to_records(table) if out.is_records else table

    out.write(counted_tables())
    return [sum(counts) for counts in zip(*table_counts, strict=True)]


def rows_by_uri(store: Snapshot, paths: Mapping[str, str], columns: list[str]) -> Iterator[pa.Table]:
    """Yields the stored rows whose uri is a key of `paths`, with `path` set to that key's value."""
    uris = pa.array(list(paths), pa.string())
    new_paths = pa.array(paths.values(), pa.string())
    for part in store.parts:
        is_wanted = pc.is_in(store.read(part, ["uri"])["uri"], uris)
        if not pc.any(is_wanted).as_py():
            continue
        rows = store.read(part, columns)
        positions = pc.index_in(rows["uri"], uris)
        rows = with_columns(rows, path=new_paths.take(positions))
        yield rows.filter(pc.field("path").is_valid())
