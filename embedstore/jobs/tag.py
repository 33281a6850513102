"""tag: a store and an index to every class that each image shows."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.classification.batch import answer_store
from embedstore.classification.tagger import Tagger
from embedstore.formats.index import open_with_index
from embedstore.formats.outputs import Output
from embedstore.formats.store.reader import Progress
from embedstore.models.checkpoint import checkpoint_for
from embedstore.models.text_encoder import PromptEncoder
from embedstore.prompts.vocabulary import vocabulary_of
from embedstore.sources.columns import ColumnNames
from embedstore.sources.truth import TrueTags
from embedstore.storage.locations import Location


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
    path_column: str | None = None,
    label_column: str | None = None,
    group_by: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> TagSummary:
    """Write to `out` each image's tags: all the classes with a probability of at least `min_probability`.

    `labels` gives the true tags of some images, as for `evaluate`. Each class's threshold is fitted on those images,
    which become `used_for_fit`. `model` is needed only for an index of the first release whose model has moved.
    With `group_by`, each value of that column gets the tags that any of its images has.
    """
    opened, prototypes = open_with_index(store, index)
    output = Output.claim(out, overwrite)
    words = vocabulary_of(prototypes, lambda: PromptEncoder(checkpoint_for(prototypes.space, model, holder=str(index))))
    tagger = Tagger(prototypes, words, top_k, min_probability)
    if labels:
        tagger.learn(opened, TrueTags(labels, prototypes.class_names, ColumnNames(path_column, label_column)))
    images, *counts = answer_store(opened, tagger, output, _count, where=where, group_by=group_by, progress=progress)
    return TagSummary(images, len(prototypes.class_ids), *counts)


def _count(rows: pa.Table) -> list[int]:
    lengths = pc.list_value_length(rows["tags"])
    return [pc.sum(each).as_py() for each in (lengths, pc.equal(lengths, 0), rows["used_for_fit"])]
