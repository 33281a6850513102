"""refine: makes a better index from the vectors that are already stored."""

from dataclasses import dataclass, replace

import pyarrow as pa

from embedstore.classification.sampling import class_numbers, sample_all, sample_labelled, save_labels
from embedstore.errors import EmbedstoreError
from embedstore.formats.index import Index, open_with_index, write_index
from embedstore.formats.outputs import claim_index
from embedstore.formats.store.labels import NONE_OF_THESE
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.suggested import suggested
from embedstore.learning.changes import report_changes, suggest_layers
from embedstore.learning.learner import Learner, max_rows, remembered
from embedstore.sources.columns import ColumnNames
from embedstore.sources.labels import FileLabels
from embedstore.sources.suggested import suggested_in
from embedstore.storage.locations import Location
from embedstore.tables.in_memory import TableInput, as_file


@dataclass(frozen=True)
class RefineSummary:
    """What `refine` learned from, and what that changed."""

    rows: int
    labelled: int
    changed: float
    """The share of those rows that now get another class."""
    accuracy_before: float | None = None
    """On the labelled images, of the prototypes that were never refined."""
    accuracy_after: float | None = None
    """On the same images, cross-validated."""
    suggested: int = 0
    """The labelled images that `suggest` or `review` picked. They are no random sample, so they bias both figures."""


def refine(
    store: Location,
    *,
    index: Location,
    out: Location,
    labels: TableInput | None = None,
    store_labels: bool = False,
    path_column: str | None = None,
    label_column: str | None = None,
    overwrite: bool = False,
) -> RefineSummary:
    """Write `index`, fitted to the store's own structure and to any labels, to `out`.

    The labels are those of the table `labels`, then with `store_labels` the store's own, then those that `index` was
    refined on before. Their images become `used_for_fit`. The table's labels are saved in the store too.
    """
    labels = as_file(labels)
    if labels == "folders":
        raise EmbedstoreError("refine takes a file of labels. To learn from all the stored ones, use --store-labels.")
    opened, before = open_with_index(store, index)
    file_labels = None
    if labels:
        file_labels = FileLabels(labels, ColumnNames(path_column, label_column, question=before.question))
    labelled = _gather_labelled(opened, before, file_labels, store_labels)
    fitted_on = labelled["content_hash"].to_pylist()
    claim_index(out, overwrite, keeping=fitted_on, store=opened, made_from=before, names=before.names)
    if file_labels:
        save_labels(opened, file_labels, "refine")

    collection = sample_all(opened, max_rows(before))
    refined = Learner(before, collection).refined(labelled)
    suggested_hashes = suggested(opened) | before.suggested
    if labels:
        suggested_hashes |= suggested_in(labels)
    after = replace(refined.index, suggested=frozenset(suggested_hashes & refined.index.examples.keys()))
    write_index(after, out)

    changed = report_changes(before, after, collection)
    suggest_layers(opened, collection, refined)
    return RefineSummary(
        rows=len(collection),
        labelled=len(after.examples),
        changed=changed,
        accuracy_before=refined.before,
        accuracy_after=refined.after,
        suggested=len(after.suggested),
    )


def _gather_labelled(store: Snapshot, index: Index, file_labels: FileLabels | None, store_labels: bool) -> pa.Table:
    """Returns the labelled images to learn from. Where an image has several rows, the first one wins."""
    samples = []
    if file_labels:
        samples.append(sample_labelled(store, file_labels, max_rows(index), index.class_names))
    if store_labels:
        samples.append(sample_labelled(store, None, max_rows(index), index.class_names))
    if samples:
        new_rows = pa.concat_tables(samples)
        teaches_none = index.allow_none and NONE_OF_THESE in new_rows["label"].to_pylist()
        if not teaches_none:
            class_numbers(new_rows, index.class_names, "are left out")  # for its error and its warning
    return pa.concat_tables([*samples, remembered(store, index)])
