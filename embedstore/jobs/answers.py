"""What the jobs that answer have in common: a store's rows go in, and rows of answers come out."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embedstore.delivery.rows import delivered
from embedstore.errors import EmbedstoreError
from embedstore.files.locations import Location, absolute, storage_for
from embedstore.files.records import RECORD_SUFFIXES, write_records
from embedstore.files.tables import NoHeader, read_rows
from embedstore.formats.index import Index
from embedstore.formats.predictions import HELD_OUT, file_schema
from embedstore.formats.store.corrections import Inbox
from embedstore.formats.store.origins import Origin
from embedstore.formats.store.reader import Part, PartChanged, Store
from embedstore.methods.nearest import Ranker
from embedstore.sources.columns import USUAL
from embedstore.vectors import from_column

COLUMNS = ["uri", "source", "path", "label", "content_hash", "embedding"]
CANDIDATES_AT_ONCE = 1 << 21  # rows x k, so that a large --top-k needs no more memory
OTHER_FORMATS = (".tsv", ".txt", ".json", ".ndjson", ".xls", ".xlsx", ".html", ".arrow", ".feather", ".gz", ".npy")

Progress = Callable[[int, int], None]


def stored_rows(store: Store, where: str | None, progress: Progress | None) -> Iterator[pa.Table]:
    """Part by part, with COLUMNS and `origin`. There is at least one row."""
    inbox, count = Inbox(store.root), 0
    parts = map(inbox.applied_to, store.scan(COLUMNS)) if where is None else _meeting(where, store, inbox)
    for done, part in enumerate(parts, 1):
        count += len(part)
        yield part
        if progress:
            progress(done, len(store.parts))
    if not count:
        reason = "Run encode-images first." if where is None else f"None meets --where {where!r}."
        raise EmbedstoreError(f"{store.root} holds no image to answer for. {reason}")


def _meeting(where: str, store: Store, inbox: Inbox) -> Iterator[pa.Table]:
    from embedstore.analysis.conditions import Condition

    condition = Condition(where)
    for uri in store.parts:
        while True:
            with suppress(PartChanged):
                (rows,) = condition.rows([part := Part(*storage_for(uri).stat(uri))]).values()
                table = inbox.applied_to(store.read(uri, COLUMNS)).take(rows) if len(rows) else pa.table({})
                part.check()
                break
        yield table


def in_batches(parts: Iterable[pa.Table], k: int) -> Iterator[pa.RecordBatch]:
    return (rows for part in parts for rows in part.to_batches(max(1, CANDIDATES_AT_ONCE // k)) if len(rows))


def classified(parts: Iterable[pa.Table], index: Index, rank: Ranker) -> Iterator[pa.Table]:
    """Rows of PREDICTIONS."""
    schema, examples = file_schema(rank.schema, index, rank.k), index.examples
    fitted = pa.array(list(index.refined_on | index.calibrated_on), pa.string())
    contents = pa.array(list(examples), pa.string())
    held_out = pa.array([each._asdict() for each in examples.values()], HELD_OUT)
    taught = pa.array([each.label if each.by_user else None for each in examples.values()], pa.string())
    for rows in in_batches(parts, rank.k):
        example = pc.index_in(rows["content_hash"], contents)
        own = pc.if_else(pc.greater_equal(rows["origin"], Origin.FILE.value), rows["label"], None)
        yield pa.table(
            [
                *rows.select(["uri", "path", "label"]).columns,
                *rank.answers(from_column(rows["embedding"])).columns,
                pc.is_in(rows["content_hash"], fitted),
                rows["source"],
                pc.coalesce(own, taught.take(example)),
                held_out.take(example),
            ],
            schema=schema,
        )


def check_out(out: Location, store: Store, index: Location) -> str:
    file = absolute(out)
    if file.startswith((f"{store.root}/embeddings/", f"{store.root}/failures/", f"{absolute(index)}/classes.parquet")):
        raise EmbedstoreError(f"{out} belongs to the store or the index. Write the answers elsewhere.")
    if file.lower().endswith(OTHER_FORMATS):
        raise EmbedstoreError(f"Cannot write {out} in that format. End its name in .parquet, .csv or .jsonl.")
    return check_records_out(file) if file.lower().endswith(RECORD_SUFFIXES) else file


def check_records_out(out: Location) -> str:
    """A .csv or .jsonl file, and not a table of labels, which may be someone's only copy of hours of work."""
    if not (file := absolute(out)).lower().endswith(RECORD_SUFFIXES):
        raise EmbedstoreError(f"Cannot tell which format {out} should have. End its name in .csv or .jsonl.")
    try:
        has_labels = storage_for(file).exists(file) and any(
            row[0] for row in read_rows(file, [USUAL.labels, USUAL.names])
        )
    except NoHeader:
        return file
    except EmbedstoreError as error:
        raise EmbedstoreError(f"{out} is not replaced, since it may hold labels: {error}") from error
    if has_labels:
        raise EmbedstoreError(f"{out} holds labels, which would be lost. Write to a new file.")
    return file


def write_answers(file: str, tables: Iterator[pa.Table], index: Index) -> None:
    """A .csv or .jsonl file gets what `export` would write."""
    if file.lower().endswith(RECORD_SUFFIXES):
        return write_records(file, (delivered(table, index.class_names) for table in tables))
    first = next(tables)
    with storage_for(file).writing(file) as stream, pq.ParquetWriter(stream, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)
    return None
