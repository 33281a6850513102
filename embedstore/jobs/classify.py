"""classify: a store and an index to predictions, one part at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embedstore.errors import EmbedstoreError
from embedstore.files.locations import Location, absolute, storage_for
from embedstore.formats.index import read_index
from embedstore.formats.predictions import CANDIDATE, predictions_schema
from embedstore.formats.store.reader import Store
from embedstore.methods.nearest import Ranker, Ranking
from embedstore.vectors import from_column

CANDIDATES_AT_ONCE = 1 << 21  # rows x k, so that a large --top-k needs no more memory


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
    progress: Callable[[int, int], None] | None = None,
) -> ClassifySummary:
    """Write each image's `top_k` nearest classes to the Parquet file `out`.

    An answer below `min_probability`, by default the index's own threshold, is not `accepted`.
    `progress(done, total)` counts the store's parts.
    """
    if top_k < 1:
        raise EmbedstoreError(f"top-k is {top_k}. Expected 1 or more.")
    if min_probability is not None and not 0 <= min_probability <= 1:
        raise EmbedstoreError(f"min-probability is {min_probability}. Expected a number from 0 to 1.")
    opened, file = Store.open(store), absolute(out)
    prototypes = read_index(index, opened)
    if file.startswith(
        (f"{opened.root}/embeddings/", f"{opened.root}/failures/", f"{absolute(index)}/classes.parquet")
    ):
        raise EmbedstoreError(f"{out} belongs to the store or the index. Write the predictions elsewhere.")

    rank = Ranker(prototypes, top_k)
    schema, ids = predictions_schema(prototypes, rank.k), pa.array(prototypes.class_ids, pa.string())
    threshold = prototypes.min_probability if min_probability is None else min_probability
    fitted = pa.array(list(prototypes.refined_on | prototypes.calibrated_on), pa.string())
    images = accepted = 0
    with storage_for(file).writing(file) as stream, pq.ParquetWriter(stream, schema) as writer:
        for done, part in enumerate(opened.scan(["uri", "path", "label", "content_hash", "embedding"]), 1):
            for rows in part.to_batches(max(1, CANDIDATES_AT_ONCE // rank.k)):
                ranking = rank(from_column(rows["embedding"]))
                is_accepted = (ranking.probabilities[:, 0] >= threshold) & ~ranking.in_background
                columns = [rows["uri"], rows["path"], rows["label"], *_answers(ranking, ids), is_accepted]
                writer.write_table(pa.table([*columns, pc.is_in(rows["content_hash"], fitted)], schema=schema))
                images, accepted = images + len(rows), accepted + int(is_accepted.sum())
            if progress:
                progress(done, len(opened.parts))
        if not images:
            raise EmbedstoreError(f"{store} holds no image. Run encode-images first.")
    return ClassifySummary(images, len(ids), accepted)


def _answers(ranking: Ranking, ids: pa.Array) -> list[object]:
    """The columns prediction, score, probability and top_k."""
    rows, k = ranking.classes.shape
    flat = [
        ids.take(ranking.classes.ravel()),
        pa.array(ranking.scores.ravel()),
        pa.array(ranking.probabilities.ravel()),
    ]
    candidates = pa.StructArray.from_arrays(flat, fields=list(CANDIDATE))
    top_k = pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * k, candidates)
    return [ids.take(ranking.classes[:, 0]), ranking.scores[:, 0], ranking.probabilities[:, 0], top_k]
