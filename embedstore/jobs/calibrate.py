"""calibrate: make an index's probabilities honest, and have it say "not sure" where it would be wrong too often."""

from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import softmax

from embedstore.errors import EmbedstoreError, NoPromise
from embedstore.files.locations import Location
from embedstore.formats.index import Example, Index, read_index, write_index
from embedstore.formats.store.origins import Origin
from embedstore.formats.store.reader import Store
from embedstore.methods.calibration import Answers, fewest_rows, fit_temperature
from embedstore.methods.learner import Learner, most_rows, remembered
from embedstore.methods.linear import Linear
from embedstore.methods.sample import OTHER, classes_of, once_each, sample_all, sample_labelled
from embedstore.methods.suggestions import suggested_among
from embedstore.sources.labels import Labels, open_labels
from embedstore.vectors import Vectors, from_column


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
) -> Calibration:
    """Write a copy of `index` whose accepted answers are right at least `precision` of the time, 9 times in 10.

    It is fitted on the rows that `labels` names, or else on the store's labelled ones and those that the index was
    refined on. They become `used_for_fit`. An image whose label is not a class is a wrong answer if it is accepted.
    Where they support no such promise, the error has a `trade_off`, and `min_probability` sets a threshold from it.
    """
    if not 0 < precision < 1:
        raise EmbedstoreError(f"precision is {precision}. Expected a number between 0 and 1, such as 0.95.")
    if min_probability is not None and not 0 <= min_probability <= 1:
        raise EmbedstoreError(f"min-probability is {min_probability}. Expected a number from 0 to 1.")
    before = read_index(index, opened := Store.open(store))
    rows, everything = _held_out_scores(opened, before, open_labels(labels))
    classes = classes_of(rows["label"].to_pylist(), before.class_ids, "count as none of them")
    scores = everything[:, ~before.background]
    temperature = fit_temperature(scores[classes != OTHER], classes[classes != OTHER])
    probabilities = np.where(scores.max(1) < everything.max(1), -1, softmax(scores / temperature, axis=1).max(1))
    answers = Answers(probabilities, scores.argmax(1) == classes)

    contents = rows["content_hash"].to_pylist()
    if min_probability is None:
        fair = ~np.isin(contents, suggested_among(contents))
        fair |= fair.mean() >= 0.9  # so few can hardly tilt the rest
        threshold, accepted = _promise(answers, fair, precision), answers.cross_fitted(fair, precision)
    else:
        threshold, accepted = min_probability, probabilities >= min_probability
    ids, by_user = before.class_ids, (rows["origin"].to_numpy() >= Origin.FILE).tolist()
    facts = map(Example, rows["label"].to_pylist(), by_user, [ids[n] for n in scores.argmax(1)], accepted.tolist())
    examples = {key: each for key, each in before.examples.items() if key in before.refined_on}
    after = replace(before, temperature=temperature, min_probability=threshold, calibrated_on=frozenset(contents))
    write_index(replace(after, examples=examples | dict(zip(contents, facts, strict=True))), out)
    return Calibration(
        len(rows), temperature, threshold, float((probabilities >= threshold).mean()), answers.trade_off()
    )


def _held_out_scores(store: Store, index: Index, labels: Labels | None) -> tuple[pa.Table, Vectors]:
    """The labelled rows, and their scores [rows, rows of the index] from an index that was not refined on them."""
    rows, examples = sample_labelled(store, labels, most_rows(index)), remembered(store, index)
    rows = rows if labels else once_each(pa.concat_tables([rows, examples]))
    unknown = pa.array(index.refined_on - index.examples.keys(), pa.string())  # the first release kept no labels
    rows = rows.filter(~pc.field("content_hash").isin(unknown))
    if not len(examples):
        return rows, Linear(index.prototypes, index.bias)(from_column(rows["embedding"]))
    learner = Learner(index, from_column(sample_all(store, most_rows(index))["embedding"]))
    return rows, learner.refined(examples).scores(rows, index)


def _promise(answers: Answers, fair: np.ndarray, precision: float) -> float:
    """`fair` marks the rows that can stand for the collection."""
    if (threshold := answers.threshold(fair, precision)) is not None:
        return threshold
    count, needed = int(fair.sum()), fewest_rows(precision)
    if count < needed:
        reason = (
            f"{count} labelled images are too few to vouch for a precision of {precision}. "
            f"That takes {needed} even if none is wrong, and a few hundred in practice."
        )
    else:
        reason = f"On {count:,} labelled images no threshold vouches for a precision of {precision}."
    if not fair.all():
        reason += f" {len(fair) - count:,} more were suggested, so they are no random sample and do not count."
    fix = "Label more (suggest --random), ask for less, or set a threshold yourself with --min-probability."
    raise NoPromise(f"{reason} {fix}", answers.trade_off())
