"""classify: a store and an index to predictions, one part at a time."""

from dataclasses import dataclass

import pyarrow.compute as pc

from embedstore.files.locations import Location
from embedstore.formats.index import read_index
from embedstore.formats.outputs import Output
from embedstore.formats.store.reader import Progress, Store
from embedstore.methods.answering import answer_store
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
    group_by: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> ClassifySummary:
    """Write each image's `top_k` nearest classes to the Parquet file `out`.

    An answer below `min_probability`, by default the index's own threshold, is not `accepted`. `where` is an SQL
    condition on the store's columns. `progress(done, total)` counts the store's parts. With `group_by`, there is one
    answer for each value of that column, from all of its images.
    """
    rank = Ranker(read_index(index, opened := Store.open(store)), top_k, min_probability)
    output = Output.claim(out, overwrite)
    images, accepted = answer_store(
        opened,
        rank,
        output,
        lambda t: [pc.sum(t["accepted"]).as_py()],
        where=where,
        group_by=group_by,
        progress=progress,
    )
    return ClassifySummary(images, len(rank.index.class_ids), accepted)
