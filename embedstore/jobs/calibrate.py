"""calibrate: make an index's probabilities honest, and have it say "not sure" where it would be wrong too often."""

from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
from scipy.special import softmax

from embedstore.classification.hierarchy import Hierarchy
from embedstore.classification.open_set import HINT_ROWS, OpenSetRule, tuned
from embedstore.classification.sampling import OTHER, classes_of, keep_labels, sample_all
from embedstore.errors import check_share
from embedstore.formats.index import open_with_index, write_index
from embedstore.formats.outputs import claim_index
from embedstore.formats.store.suggested import suggested
from embedstore.learning.calibration import Answers, fit_temperature, for_ancestors
from embedstore.learning.learner import examples_of, held_out_scores
from embedstore.sources.columns import ColumnNames
from embedstore.sources.labels import FileLabels, open_labels
from embedstore.sources.suggested import suggested_in
from embedstore.storage.locations import Location
from embedstore.vectors import from_column


@dataclass(frozen=True)
class Calibration:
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
    labels: Location | None = None,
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
    check_share("The target accuracy", precision, ends=False)
    check_share("min-probability", min_probability)
    opened, before = open_with_index(store, index)
    given = open_labels(labels, ColumnNames(path_column, label_column, question=before.question))
    rows, everything = held_out_scores(opened, before, given)
    contents, classes = rows["content_hash"].to_pylist(), classes_of(rows, before.class_names, "count as none of them")
    claim_index(
        out, overwrite, keeping=[*contents, *before.refined_on], store=opened, calibration=True, names=before.names
    )
    picked = suggested(opened) | before.suggested
    if isinstance(given, FileLabels):
        keep_labels(opened, given, "calibrate")
        picked |= suggested_in(given.file)
    scores = everything[:, ~before.background]
    temperature = fit_temperature(scores[classes != OTHER], classes[classes != OTHER])
    probabilities = np.where(scores.max(1) < everything.max(1), -1, softmax(scores / temperature, axis=1).max(1))
    vectors = from_column(rows["embedding"])
    if before.allow_none and OTHER in classes:
        before = tuned(before, vectors, classes == OTHER, from_column(sample_all(opened, HINT_ROWS)["embedding"]))
    if before.allow_none:
        probabilities[OpenSetRule(before).is_none(vectors)] = -1
    answers = Answers(probabilities, scores.argmax(1) == classes)

    if min_probability is None:
        fair = ~np.isin(contents, list(picked))
        fair |= fair.mean() >= 0.9  # so few can hardly tilt the rest
        threshold, accepted = answers.promise(fair, precision), answers.cross_fitted(fair, precision)
        if before.tree:
            usable = fair & (probabilities >= 0)
            threshold = for_ancestors(
                Hierarchy(before), softmax(scores[usable] / temperature, axis=1), classes[usable], threshold, precision
            )
            accepted &= probabilities >= threshold
    else:
        threshold, accepted = min_probability, probabilities >= min_probability
    ids, examples = before.class_ids, {key: each for key, each in before.examples.items() if key in before.refined_on}
    examples |= examples_of(rows, [ids[n] for n in scores.argmax(1)], accepted)
    after = replace(before, temperature=temperature, min_probability=threshold, calibrated_on=frozenset(contents))
    write_index(replace(after, examples=examples, suggested=frozenset(picked & examples.keys())), out)
    coverage = float((probabilities >= threshold).mean())
    return Calibration(len(rows), temperature, threshold, coverage, answers.trade_off())
