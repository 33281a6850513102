"""suggest: picks the images whose labels would teach an index the most."""

import logging

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.classification.ranker import Ranker
from embedstore.classification.sampling import sample
from embedstore.errors import EmbedstoreError, a_few, check_count
from embedstore.formats.index import Index, open_with_index
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.outputs import RECORDS, Output
from embedstore.formats.store.extras import LAYERS
from embedstore.formats.store.labels import LABEL, NONE_OF_THESE
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.suggested import note_suggested
from embedstore.learning.learner import MAX_LEARNED_ROWS
from embedstore.learning.suggestions import POOL, suggest_rows
from embedstore.sources.suggested import PICKED, QUESTION
from embedstore.storage.locations import Location
from embedstore.vectors import from_column

log = logging.getLogger(__name__)

MAX_SUGGESTIONS = 5000  # in one call


def suggest(
    store: Location,
    *,
    index: Location,
    count: int,
    out: Location | None = None,
    random: bool = False,
    overwrite: bool = False,
) -> pa.Table:
    """Return `count` images to label, the most useful first: path, label (empty), prediction, probability, uri.

    Images labelled with a class, those that shaped the index, and copies of either are left out. With `random` the
    images are a random sample, which is what `calibrate` needs. `out` is a .csv or .jsonl file to save the rows in.
    """
    check_count("count", count)
    if count > MAX_SUGGESTIONS:
        raise EmbedstoreError(f"count is {count:,}, and the limit is {MAX_SUGGESTIONS:,}. Label them in rounds.")
    output = Output.claim(out, overwrite, RECORDS) if out else None
    opened, prototypes = open_with_index(store, index)
    is_done = _done_condition(opened, prototypes)
    labelled = sample(opened, MAX_LEARNED_ROWS, lambda part: part.filter(is_done))
    is_copy = pc.field("content_hash").isin(labelled["content_hash"].combine_chunks())
    pool_size = count if random else max(POOL, 2 * count)
    rows = sample(opened, pool_size, lambda part: part.filter(~is_done & ~is_copy))
    if not len(rows):
        raise EmbedstoreError(f"Every image of {store} has a label already. To check those labels, use review.")

    is_noted = True
    if not random:
        rows = rows.take(suggest_rows(prototypes, rows, labelled, count))
        is_noted = note_suggested(opened, rows["content_hash"].to_pylist())
    if len(rows) < count:
        log.warning("Only %d images are left that have no label and are not near copies.", len(rows))

    table = _labelling_table(rows, prototypes)
    if opened.question != LABEL:  # so that `label` puts the answers into the right column
        table = table.append_column(QUESTION, pa.repeat(opened.question, len(table)))
    if not is_noted:  # the table itself must then say that these images are no random sample
        table = table.append_column(PICKED, rows["content_hash"])
    if output:
        output.write([table])
    return table


def _done_condition(store: Snapshot, index: Index) -> pc.Expression:
    """Returns the condition that an image needs no label: it has a class or (none), or the index was fitted on it."""
    labels = store.labels()
    known = {NONE_OF_THESE, *ClassMatcher(index.all_names).ids(labels)}
    if unknown := [label for label in labels if label not in known]:
        log.warning("Images whose label is not a class count as having none: %s.", a_few(unknown))
    fitted = pa.array(index.fitted_on, pa.string())
    return pc.field("label").isin(list(known)) | pc.field("content_hash").isin(fitted)


def _labelling_table(rows: pa.Table, index: Index) -> pa.Table:
    """Returns the rows with the index's answers, and an empty `label` for the user to fill in."""
    answers = Ranker(index, 1).answers(from_column(rows["embedding"]), rows[LAYERS.column])
    columns = {
        "path": rows["path"],
        "label": pa.nulls(len(rows), pa.string()),
        "prediction": answers["prediction"],
        "probability": answers["probability"].to_numpy().astype(np.float64).round(4),
        "uri": rows["uri"],
    }
    return pa.table(columns)
