"""What `classify`, `tag` and `predict` have in common: a store's rows go in, and rows of answers come out."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.answers import Kind
from embedstore.formats.index import Index
from embedstore.formats.matching import Matcher
from embedstore.formats.outputs import Output
from embedstore.formats.store.reader import Progress, Store
from embedstore.vectors import Vectors, with_columns

COLUMNS = ["uri", "source", "path", "label", "origin", "content_hash", "embedding"]
CANDIDATES_AT_ONCE = 1 << 21  # rows x k, so that a large --top-k needs no more memory


class Method(Protocol):
    kind: Kind
    index: Index
    k: int

    def answers(self, vectors: Vectors) -> pa.Table: ...
    def rows(self, stored: pa.Table) -> pa.Table: ...


def answered(parts: Iterable[pa.Table], method: Method) -> Iterator[pa.Table]:
    """Rows with COLUMNS -> rows as the method's file has them."""
    schema, step = method.kind.schema(method.index, method.k), max(1, CANDIDATES_AT_ONCE // method.k)
    for rows in (part.slice(start, step) for part in parts for start in range(0, len(part), step)):
        yield pa.table(method.rows(rows).select(schema.names).columns, schema=schema)


def answer_store(
    store: Store,
    method: Method,
    out: Output,
    where: str | None,
    progress: Progress | None,
    count: Callable[[pa.Table], list[int]],
) -> list[int]:
    """Gives the number of images, and then the sum of each `count`. A table of records gets what `export` writes."""
    counts, classes = [], Matcher(method.index.class_names)

    def tables() -> Iterator[pa.Table]:
        for table in answered(store.scan(COLUMNS, where, progress), method):
            counts.append([len(table), *count(table)])
            yield method.kind.delivered(table, classes) if out.is_records else table
        if not counts:
            raise store.no_image(where)

    out.write(tables())
    return list(map(sum, zip(*counts, strict=True)))


def named_rows(store: Store, paths: Mapping[str, str]) -> Iterator[pa.Table]:
    """The rows of these uris, under these paths."""
    uris, names = pa.array(list(paths), pa.string()), pa.array(paths.values(), pa.string())
    for part in store.parts:
        if pc.any(pc.is_in(store.read(part, ["uri"])["uri"], uris)).as_py():
            rows = store.read(part, COLUMNS)
            yield with_columns(rows, path=names.take(pc.index_in(rows["uri"], uris))).filter(
                pc.field("path").is_valid()
            )
