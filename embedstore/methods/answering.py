"""What `classify`, `tag` and `predict` have in common: a store's rows go in, and rows of answers come out."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.answers import TAGS, Kind
from embedstore.formats.index import Index
from embedstore.formats.matching import Matcher
from embedstore.formats.outputs import Output
from embedstore.formats.store.metadata import conformed
from embedstore.formats.store.reader import Progress, Store
from embedstore.methods.groups import in_groups
from embedstore.vectors import Indices, Vectors, from_column, with_columns

COLUMNS = ["uri", "source", "path", "label", "origin", "content_hash", "embedding"]
CANDIDATES_AT_ONCE = 1 << 21  # rows x k, so that a large --top-k needs no more memory


class Method(Protocol):
    kind: Kind
    index: Index
    k: int

    fitted: pa.Array  # the contents whose labels shaped it

    def rows(self, stored: pa.Table, vectors: Vectors, starts: Indices | None = None) -> pa.Table:
        """`stored`, with its kind's columns. Each row has one vector or, given `starts`, several."""


def columns_for(store: Store, group_by: str | None) -> list[str]:
    """Answers carry every column that lies beside the parts."""
    return list(dict.fromkeys([*COLUMNS, *([store.column(group_by)] if group_by else []), *store.metadata.names]))


def answered(parts: Iterable[pa.Table], method: Method, group_by: str | None = None) -> Iterator[pa.Table]:
    """Rows with `columns_for` -> rows as the method's file has them."""
    step = max(1, CANDIDATES_AT_ONCE // method.k)
    slices = (part.slice(start, step) for part in parts for start in range(0, max(1, len(part)), step))
    singles = ((rows.drop_columns("embedding"), from_column(rows["embedding"]), None) for rows in slices)
    for batch in in_groups(parts, group_by, method.fitted) if group_by else singles:
        rows = method.rows(*batch).drop_columns(["origin", "content_hash", *["content_hashes"] * bool(group_by)])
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
    counts, classes, group_by = [], Matcher(method.index.all_names), group_by and store.column(group_by)

    def tables() -> Iterator[pa.Table]:
        regions = ["regions"] * bool(method.kind is TAGS and store.regions)
        for table in answered(store.scan(columns_for(store, group_by) + regions, where, progress), method, group_by):
            counts.append([len(table), *count(table)])
            yield method.kind.delivered(table, classes) if out.is_records else table
        if not counts:
            raise store.no_image(where)

    out.write(tables())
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
