"""calibrate: make an index's probabilities honest, and have it say "not sure" where it would be wrong too often."""

from dataclasses import dataclass, replace

from embedstore.errors import EmbedstoreError
from embedstore.files.locations import Location
from embedstore.formats.index import read_index, write_index
from embedstore.formats.store.reader import Store
from embedstore.methods.calibration import assured_precision, fewest_rows, fit_temperature
from embedstore.methods.nearest import Ranker
from embedstore.methods.sample import OTHER, sample_labelled
from embedstore.sources.labels import open_labels

MOST_ROWS = 20_000


@dataclass(frozen=True)
class Calibration:
    rows: int
    temperature: float
    min_probability: float
    coverage: float
    """The share of those rows that is accepted."""


def calibrate(
    store: Location, *, index: Location, out: Location, precision: float = 0.95, labels: Location | None = None
) -> Calibration:
    """Write a copy of `index` whose accepted answers are right at least `precision` of the time, 9 times in 10.

    It is fitted on the rows that `labels` names, or else on the store's labelled ones, which become `used_for_fit`.
    An image whose label is not a class is a wrong answer whenever it is accepted.
    """
    if not 0 < precision < 1:
        raise EmbedstoreError(f"precision is {precision}. Expected a number between 0 and 1, such as 0.95.")
    before = read_index(index, opened := Store.open(store))
    # The index has seen the rows that it was refined on, and is surer of them than it will be of any others.
    rows = sample_labelled(
        opened, before.class_ids, open_labels(labels), limit=MOST_ROWS, skip=before.refined_on, keep_others=True
    )
    if (count := len(rows.classes)) < (needed := fewest_rows(precision)):
        raise EmbedstoreError(
            f"{count} labelled images are too few to vouch for a precision of {precision}. "
            f"That takes {needed} even if none is wrong, and a few hundred in practice."
        )

    known = rows.classes != OTHER
    scores = (rows.vectors[known] @ before.prototypes.T + before.bias)[:, ~before.background]
    after = replace(before, temperature=fit_temperature(scores, rows.classes[known]))
    ranking = Ranker(after, 1)(rows.vectors)
    candidates = ~ranking.in_background
    probabilities = ranking.probabilities[candidates, 0]
    thresholds, bounds = assured_precision(probabilities, (ranking.classes[:, 0] == rows.classes)[candidates])
    if not (bounds >= precision).any():
        raise EmbedstoreError(
            f"On {count:,} labelled images no threshold vouches for a precision of {precision}: the best vouches for "
            f"{bounds.max(initial=0):.2f}. Label more images, refine the index, or ask for less."
        )

    threshold = float(thresholds[bounds >= precision][-1])
    write_index(replace(after, min_probability=threshold, calibrated_on=frozenset(rows.content_hashes)), out)
    return Calibration(count, after.temperature, threshold, float((probabilities >= threshold).sum() / count))
