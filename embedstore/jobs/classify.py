"""classify: a store and an index to predictions, one part at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.files.locations import Location
from embedstore.formats.index import read_index
from embedstore.formats.store.reader import Store
from embedstore.jobs.answers import Progress, check_out, classified, stored_rows, write_answers
from embedstore.methods.nearest import Ranker


@dataclass(frozen=True)
class ClassifySummary:
    images: int
    classes: int
    accepted: int


def classify(
    store: Location,
    *,
    index: Location,
    out: Location,
    top_k: int = 5,
    min_probability: float | None = None,
    where: str | None = None,
    progress: Progress | None = None,
) -> ClassifySummary:
    """Write each image's `top_k` nearest classes to the Parquet file `out`.

    An answer below `min_probability`, by default the index's own threshold, is not `accepted`. `where` is an SQL
    condition on the store's columns. `progress(done, total)` counts the store's parts.
    """
    prototypes = read_index(index, opened := Store.open(store))
    rank, file = Ranker(prototypes, top_k, min_probability), check_out(out, opened, index)
    images = accepted = 0

    def counted() -> Iterator[pa.Table]:
        nonlocal images, accepted
        for table in classified(stored_rows(opened, where, progress), prototypes, rank):
            images, accepted = images + len(table), accepted + pc.sum(table["accepted"]).as_py()
            yield table

    write_answers(file, counted(), prototypes)
    return ClassifySummary(images, len(prototypes.class_ids), accepted)
