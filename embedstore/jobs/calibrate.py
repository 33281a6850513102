"""calibrate: make an index's probabilities honest, and have it say "not sure" where it would be wrong too often."""

from dataclasses import dataclass, field

import pyarrow as pa

from embedstore.classification.sampling import class_numbers, save_labels
from embedstore.errors import check_fraction
from embedstore.formats.index import open_with_index, write_index
from embedstore.formats.outputs import claim_index
from embedstore.formats.store.suggested import suggested
from embedstore.learning.calibration import Target, calibrated, held_out_scores
from embedstore.sources.columns import ColumnNames
from embedstore.sources.labels import FileLabels, open_labels
from embedstore.sources.suggested import suggested_in
from embedstore.storage.locations import Location
from embedstore.tables.in_memory import TableInput, as_file


@dataclass(frozen=True)
class Calibration:
    """What `calibrate` fitted, and on how many labelled rows."""

    rows: int
    temperature: float
    min_probability: float
    coverage: float
    """The share of those rows that is accepted."""
    trade_off: pa.Table = field(default=None, compare=False, repr=False)
    """Some thresholds: min_probability, coverage, and the accuracy of what is accepted, with its low and high."""


def calibrate(
    store: Location,
    *,
    index: Location,
    out: Location,
    precision: float = 0.95,
    labels: TableInput | None = None,
    min_probability: float | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    overwrite: bool = False,
) -> Calibration:
    """Write a copy of `index` whose accepted answers are right at least `precision` of the time, 9 times in 10.

    It is fitted on the rows that `labels` names, or else on the store's labelled ones and those that the index was
    refined on. They become `used_for_fit`. An image whose label is not a class is a wrong answer if it is accepted.
    Where they support no such promise, the error has a `trade_off`, and `min_probability` sets a threshold from it.
    """
    labels = as_file(labels)
    check_fraction("The target accuracy", precision, ends=False)
    check_fraction("min-probability", min_probability)
    opened, before = open_with_index(store, index)
    label_source = open_labels(labels, ColumnNames(path_column, label_column, question=before.question))
    held_out = held_out_scores(opened, before, label_source)
    rows = held_out.rows
    classes = class_numbers(rows, before.class_names, "count as none of them")
    fitted_on = [*rows["content_hash"].to_pylist(), *before.refined_on]
    claim_index(out, overwrite, keeping=fitted_on, store=opened, calibration=True, names=before.names)

    suggested_hashes = suggested(opened) | before.suggested
    if isinstance(label_source, FileLabels):
        save_labels(opened, label_source, "calibrate")
        suggested_hashes |= suggested_in(label_source.file)

    target = Target(precision, min_probability, suggested_hashes)
    after, answers = calibrated(opened, before, held_out, classes, target)
    write_index(after, out)
    classifier = after.main_classifier
    coverage = float((answers.probabilities >= classifier.min_probability).mean())
    return Calibration(len(rows), classifier.temperature, classifier.min_probability, coverage, answers.trade_off())
