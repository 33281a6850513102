"""An index and some labels to a refined index. `refine`, `calibrate` and `review` all learn through this."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.index import Example, Index
from embedstore.formats.store.origins import Origin
from embedstore.formats.store.reader import Store
from embedstore.methods.labelled import features_of, refine_labelled
from embedstore.methods.linear import Linear
from embedstore.methods.sample import once_each, sample, with_labels
from embedstore.methods.unlabelled import refine_unlabelled
from embedstore.vectors import Vectors, from_column

log = logging.getLogger(__name__)

MOST_ROWS, MOST_LOGITS = 20_000, 40_000_000


@dataclass(frozen=True)
class Refined:
    index: Index
    held_out: Vectors  # [examples, rows of the index]: each example's scores from a fit without it
    before: float | None  # the accuracy on the examples of the index that was never refined
    after: float | None  # and of `held_out`

    def scores(self, rows: pa.Table, index: Index) -> Vectors:
        """[rows, rows of the index], by `index`, but held out for the examples, of which an index is too sure."""
        scores = Linear(index.prototypes, index.bias)(from_column(rows["embedding"]))
        places = pc.index_in(rows["content_hash"], pa.array(list(self.index.examples), pa.string()))
        scores[np.asarray(places.is_valid())] = self.held_out[places.drop_null().to_numpy()]
        return scores


class Learner:
    """Every round starts from the prototypes that were never refined, so its result depends on the labels alone.

    Backgrounds take part as classes do, so that what they soak up does not drag a class toward it.
    """

    def __init__(self, index: Index, vectors: Vectors) -> None:
        """`vectors` are a sample of the collection."""
        self._index, self._vectors = index, vectors
        if index.unrefined:
            self._text = Linear(*index.unrefined)
        else:
            self._text = Linear(index.prototypes, index.bias) * (1 / index.temperature)
            if index.bias.any():
                log.warning("An earlier release refined this index. For a sound result, start from build-prototypes.")

    def refined(self, labelled: pa.Table) -> Refined:
        """`labelled` is a sample. Of two rows with one content the first counts, and only if its label is a class."""
        index, text = self._index, self._text
        rows = once_each(labelled).filter(pc.field("label").isin(index.class_ids))
        classes = pc.index_in(rows["label"], pa.array(index.ids)).to_numpy().astype(np.int64)
        vectors = from_column(rows["embedding"])
        if len(rows):
            model, held_out = refine_labelled(self._without_labels, self._features, vectors, classes)
        else:
            model, held_out = self._without_labels, text(vectors)

        answers, first_answers = (
            np.where(index.background, -np.inf, each).argmax(1) for each in (held_out, text(vectors))
        )
        facts = zip(
            rows["label"].to_pylist(),
            (rows["origin"].to_numpy() >= Origin.FILE).tolist(),
            [index.ids[n] for n in answers],
            (held_out.argmax(1) == answers).tolist(),
            strict=True,
        )
        examples = dict(zip(rows["content_hash"].to_pylist(), map(Example._make, facts), strict=True))
        index = replace(
            index, examples=examples, refined_on=(index.refined_on - index.examples.keys()) | examples.keys()
        )
        scale = 1 / float(np.linalg.norm(text.weights, axis=1).mean())  # which keeps the scores near cosines
        if model is not text or index.unrefined:
            scores, start = model * scale, (text.weights, text.bias)
            index = replace(
                index,
                prototypes=scores.weights,
                bias=scores.bias,
                temperature=scale,
                min_probability=0.0,
                unrefined=start,
            )
        before, after = (float((each == classes).mean()) if len(rows) else None for each in (first_answers, answers))
        return Refined(index, held_out * np.float32(scale), before, after)

    @cached_property
    def _without_labels(self) -> Linear:
        return refine_unlabelled(self._text, self._vectors)

    @cached_property
    def _features(self) -> Linear:
        return features_of(self._vectors)


def most_rows(index: Index) -> int:
    """To sample. Fewer where there are thousands of classes."""
    return min(MOST_ROWS, MOST_LOGITS // len(index.ids))


def remembered(store: Store, index: Index) -> pa.Table:
    """As a sample: the images that `index` was refined on, with the labels that they had."""
    examples = {key: each for key, each in index.examples.items() if key in index.refined_on}
    contents = pa.array(list(examples), pa.string())

    def known(part: pa.Table) -> pa.Table:
        rows = part.filter(pc.is_in(part["content_hash"], contents))
        theirs = [examples[key] for key in rows["content_hash"].to_pylist()]
        origins = [Origin.FILE if each.by_user else Origin.FOLDERS for each in theirs]
        return with_labels(rows, [each.label for each in theirs], origins)

    rows = sample(store if examples else replace(store, parts=store.parts[:1]), max(1, len(examples)), known)
    if missing := len(examples) - len(rows):
        log.warning("%d of the images that the index was refined on are not in this store, and are left out.", missing)
    return rows
