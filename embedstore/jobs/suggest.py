"""suggest: the images whose labels would teach an index the most."""

import logging

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.classification.ranker import Ranker
from embedstore.classification.sampling import sample
from embedstore.errors import EmbedstoreError, a_few, check_count
from embedstore.formats.index import open_with_index
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.outputs import RECORDS, Output
from embedstore.formats.store.labels import LABEL, NONE_OF_THESE
from embedstore.formats.store.suggested import note_suggested
from embedstore.learning.learner import MOST_ROWS
from embedstore.learning.suggestions import POOL, suggest_rows
from embedstore.sources.suggested import PICKED, QUESTION
from embedstore.storage.locations import Location
from embedstore.vectors import from_column

log = logging.getLogger(__name__)

MOST_SUGGESTIONS = 5000
COLUMNS = ["path", "label", "prediction", "probability", "uri"]


def suggest(
    store: Location,
    *,
    index: Location,
    count: int,
    out: Location | None = None,
    random: bool = False,
    overwrite: bool = False,
) -> pa.Table:
    """`count` images to label, the most useful first: path, label (empty), prediction, probability, uri.

    Images labelled with a class, those that shaped the index, and copies of either are left out. With `random` the
    images are a random sample, which is what `calibrate` needs. `out` is a .csv or .jsonl file to save the rows in.
    """
    check_count("count", count)
    if count > MOST_SUGGESTIONS:
        raise EmbedstoreError(f"count is {count:,}, and the limit is {MOST_SUGGESTIONS:,}. Label them in rounds.")
    output = Output.claim(out, overwrite, RECORDS) if out else None
    opened, prototypes = open_with_index(store, index)
    labels = opened.labels()
    known, fitted = (
        {NONE_OF_THESE, *ClassMatcher(prototypes.all_names).ids(labels)},
        pa.array(prototypes.fitted_on, pa.string()),
    )
    if unknown := [label for label in labels if label not in known]:
        log.warning("Images whose label is not a class count as having none: %s.", a_few(unknown))
    is_done = pc.field("label").isin(list(known)) | pc.field("content_hash").isin(fitted)
    labelled = sample(opened, MOST_ROWS, lambda part: part.filter(is_done))
    is_open = ~is_done & ~pc.field("content_hash").isin(labelled["content_hash"].combine_chunks())
    rows = sample(opened, count if random else max(POOL, 2 * count), lambda part: part.filter(is_open))
    if not len(rows):
        raise EmbedstoreError(f"Every image of {store} has a label already. To check those labels, use review.")

    is_noted = True
    if not random:
        rows = rows.take(suggest_rows(prototypes, rows, labelled, count))
        is_noted = note_suggested(opened, rows["content_hash"].to_pylist())
    if len(rows) < count:
        log.warning("Only %d images are left that have no label and are not near copies.", len(rows))
    answers = Ranker(prototypes, 1).answers(from_column(rows["embedding"]))
    chances, empty = answers["probability"].to_numpy().astype(np.float64).round(4), pa.nulls(len(rows), pa.string())
    table = pa.table([rows["path"], empty, answers["prediction"], chances, rows["uri"]], COLUMNS)
    if opened.question != LABEL:  # so that `label` puts the answers into the right column
        table = table.append_column(QUESTION, pa.repeat(opened.question, len(table)))
    if not is_noted:
        table = table.append_column(PICKED, rows["content_hash"])
    if output:
        output.write([table])
    return table
