"""tag: finds every class of an index that each stored image shows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.classification.batch import answer_store, write_answers
from embedstore.classification.tagger import Tagger
from embedstore.formats.answers import recorded_columns
from embedstore.formats.index import Index, open_with_index
from embedstore.formats.outputs import Output
from embedstore.formats.store.reader import Progress, Snapshot
from embedstore.models.checkpoint import checkpoint_for
from embedstore.models.text_encoder import PromptEncoder
from embedstore.prompts.complements import pure_negations
from embedstore.prompts.vocabulary import vocabulary_of
from embedstore.sources.columns import USUAL, ColumnNames
from embedstore.sources.truth import TrueTags
from embedstore.storage.locations import Location
from embedstore.tables.in_memory import TableInput, as_file


@dataclass(frozen=True)
class TagSummary:
    """What `tag` wrote."""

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
    labels: TableInput | None = None,
    min_probability: float = 0.5,
    where: str | None = None,
    model: Location | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    group_by: str | None = None,
    column: Sequence[str] = (),
    overwrite: bool = False,
    progress: Progress | None = None,
) -> TagSummary:
    """Write to `out` each image's tags: all the classes with a probability of at least `min_probability`.

    `labels` gives the true tags of some images, as for `evaluate`. Each class is learned from those images, which
    become `used_for_fit`. `model` is needed only for an index of the first release whose model has moved.
    With `group_by`, each value of that column gets the tags that any of its images has.
    `column` is as for `classify`.
    """
    labels = as_file(labels)
    asked = recorded_columns(column)
    opened, prototypes = open_with_index(store, index)
    output = Output.claim(out, overwrite)

    def load_encoder() -> PromptEncoder:
        return PromptEncoder(checkpoint_for(prototypes.space, model, holder=str(index)))

    columns = ColumnNames(path_column, label_column)
    tagger = fitted_tagger(opened, prototypes, load_encoder, top_k, min_probability, labels, columns)
    answers = answer_store(opened, tagger, where=where, group_by=group_by, progress=progress, asked=asked)
    images, tags, untagged, used_for_fit = write_answers(output, answers, _count_tags)
    return TagSummary(images, len(prototypes.class_ids), tags, untagged, used_for_fit)


def fitted_tagger(
    store: Snapshot,
    index: Index,
    load_encoder: Callable[[], PromptEncoder],
    top_k: int,
    min_probability: float,
    labels: Location | None,
    columns: ColumnNames = USUAL,
) -> Tagger:
    """Returns the tagger for a store, fitted on the true tags in `labels` if there are any."""
    tagger = Tagger(index, vocabulary_of(index, load_encoder), top_k, min_probability)
    tagger.size_for(store)
    if labels:
        from embedstore.learning.true_tags import learn_tags  # SciPy takes half a second to import

        truth = TrueTags(labels, index.class_names, columns, pure_negations(index.class_names))
        learn_tags(tagger, store, truth)
    return tagger


def _count_tags(rows: pa.Table) -> list[int]:
    """Counts the tags, the rows without any, and the rows that were used for fitting."""
    tag_counts = pc.list_value_length(rows["tags"])
    is_untagged = pc.equal(tag_counts, 0)
    return [pc.sum(column, min_count=0).as_py() for column in (tag_counts, is_untagged, rows["used_for_fit"])]
