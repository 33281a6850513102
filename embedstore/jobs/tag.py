"""tag: a store and an index to every class that each image shows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError
from embedstore.files.locations import Location
from embedstore.formats.index import Index, read_index
from embedstore.formats.predictions import file_schema
from embedstore.formats.store.reader import Store
from embedstore.jobs.answers import Progress, check_out, in_batches, stored_rows, write_answers
from embedstore.methods.sample import sample
from embedstore.methods.tagging import Tagger
from embedstore.sources.truth import TAG_LIST, Truth
from embedstore.vectors import Vectors, from_column

MOST_ROWS, MOST_SCORES = 20_000, 1 << 23  # that --labels fits on


@dataclass(frozen=True)
class TagSummary:
    images: int
    classes: int
    tags: int
    untagged: int
    used_for_fit: int


def tag(
    store: Location,
    *,
    index: Location,
    out: Location,
    top_k: int = 5,
    labels: Location | None = None,
    min_probability: float = 0.5,
    where: str | None = None,
    model: Location | None = None,
    progress: Progress | None = None,
) -> TagSummary:
    """Write to `out` each image's tags: all the classes with a probability of at least `min_probability`.

    `labels` gives the true tags of some images, as for `evaluate`. Each class's threshold is fitted on those images,
    which become `used_for_fit`. `model` is needed only for an index of the first release whose model has moved.
    """
    prototypes = read_index(index, opened := Store.open(store))
    file = check_out(out, opened, index)
    tagger = Tagger(prototypes, _vocabulary(prototypes, model, str(index)), top_k, min_probability)
    truth = Truth(labels, prototypes.class_names) if labels else None
    fitted = _fit(tagger, opened, truth, prototypes.class_ids) if truth else pa.array([], pa.string())
    schema, counts = file_schema(tagger.schema, prototypes, tagger.k), np.zeros(4, int)

    def tables() -> Iterator[pa.Table]:
        for rows in in_batches(stored_rows(opened, where, progress), tagger.k):
            answers, used = tagger.answers(from_column(rows["embedding"])), pc.is_in(rows["content_hash"], fitted)
            lengths = pc.list_value_length(answers["tags"]).to_numpy()
            counts[:] += len(rows), lengths.sum(), (lengths == 0).sum(), used.true_count
            own = truth.of(rows) if truth else pa.nulls(len(rows), TAG_LIST)
            named = rows.select(["uri", "path", "label"]).columns
            yield pa.table([*named, *answers.columns, used, rows["source"], own], schema=schema)

    write_answers(file, tables(), prototypes)
    images, tags, untagged, used_for_fit = counts.tolist()
    return TagSummary(images, len(prototypes.class_ids), tags, untagged, used_for_fit)


def _fit(tagger: Tagger, store: Store, truth: Truth, ids: list[str]) -> pa.ChunkedArray:
    """The contents that it was fitted on."""

    def labelled(part: pa.Table) -> pa.Table:
        return part.append_column("truth", given := truth.of(part)).filter(given.is_valid())

    rows = sample(store, min(MOST_ROWS, MOST_SCORES // len(ids)), labelled)
    truth.report()
    if not len(rows):
        raise EmbedstoreError(f"{truth.file} names no image of {store.root}.")
    tags, shown = rows["truth"].combine_chunks(), np.zeros((len(rows), len(ids)), bool)
    shown[pc.list_parent_indices(tags), pc.index_in(tags.flatten(), pa.array(ids))] = True
    tagger.fit(from_column(rows["embedding"]), shown)
    return rows["content_hash"]


def _vocabulary(index: Index, model: Location | None, holder: str) -> Vectors:
    if index.vocabulary is not None:
        return index.vocabulary
    from embedstore.models.checkpoint import checkpoint_for
    from embedstore.models.text_encoder import PromptEncoder
    from embedstore.prompts.vocabulary import embed_vocabulary

    return embed_vocabulary(PromptEncoder(checkpoint_for(index.space, model, holder=holder)))
