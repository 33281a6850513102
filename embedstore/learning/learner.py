"""An index and some labels to a refined index. `refine`, `calibrate` and `review` all learn through this."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedstore.classification.open_set import OpenSetRule, tuned
from embedstore.classification.sampling import COLUMNS, once_each, sample, sample_all, sample_labelled
from embedstore.formats.index import Example, Index
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.store.labels import NONE_OF_THESE, Origin, is_users
from embedstore.formats.store.reader import Store
from embedstore.learning.few_shot import features_of, refine_labelled
from embedstore.learning.linear import Linear
from embedstore.learning.unlabelled import refine_unlabelled
from embedstore.sources.labels import Labels
from embedstore.vectors import Vectors, from_column, with_columns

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
        rows = once_each(labelled).filter(pc.field("label").isin([*self._index.class_ids, NONE_OF_THESE]))
        is_none = np.asarray(pc.equal(rows["label"], NONE_OF_THESE), bool)
        index, text, rows, nones = self._index, self._text, (both := rows).filter(~is_none), rows.filter(is_none)
        if index.allow_none and len(nones):
            index = tuned(index, from_column(both["embedding"]), is_none, self._vectors)
        classes = pc.index_in(rows["label"], pa.array(index.ids)).to_numpy().astype(np.int64)
        vectors = from_column(rows["embedding"])
        if len(rows):
            model, held_out = refine_labelled(text, self._without_labels, self._features, vectors, classes)
        else:
            model, held_out = self._without_labels, text(vectors)

        answers, first_answers = (np.where(index.background, -np.inf, x).argmax(1) for x in (held_out, text(vectors)))
        examples = examples_of(rows, [index.ids[n] for n in answers], held_out.argmax(1) == answers)
        if index.allow_none and len(nones):
            theirs = model(others := from_column(nones["embedding"]))
            nearest = np.where(index.background, -np.inf, theirs).argmax(1)
            examples |= examples_of(nones, [index.ids[n] for n in nearest], ~OpenSetRule(index).is_none(others))
            held_out = np.concatenate([held_out, theirs])
        earlier = index.refined_on - index.examples.keys()
        index = replace(index, examples=examples, refined_on=earlier | examples.keys())
        scale = 1 / float(np.linalg.norm(text.weights, axis=1).mean())  # which keeps the scores near cosines
        if model is not text or index.unrefined:
            scores, start = model * scale, (text.weights, text.bias)
            index = replace(index, prototypes=scores.weights, bias=scores.bias, unrefined=start)
            index = replace(index, temperature=scale, min_probability=0.0)
        before, after = (float((each == classes).mean()) if len(rows) else None for each in (first_answers, answers))
        return Refined(index, held_out * np.float32(scale), before, after)

    def suspects(self, store: Store, refined: Refined, count: int, but: Sequence[str] = ()) -> pa.Table:
        """Labels that are probably wrong, as a sample with `prediction`: a fit that never saw them much prefers another
        class. `but` are contents to leave out. A label that a user has set or kept in review is settled."""
        index, ids, found = refined.index, pa.array(self._index.ids), []
        wanted = pc.field("label").isin(index.class_ids) & ~pc.field("content_hash").isin(pa.array(but, pa.string()))
        wanted &= pc.field("origin") != Origin.CORRECTION.value
        classes = ClassMatcher(index.class_names, store.labels)
        for part in store.scan([*COLUMNS, "embedding"]):
            rows = with_columns(part, label=classes.column(part["label"])).filter(wanted)
            scores = np.where(index.background, -np.inf, refined.scores(rows, index))
            gaps = scores.max(1) - scores[np.arange(len(rows)), pc.index_in(rows["label"], ids).to_numpy()]
            rows = with_columns(rows, prediction=ids.take(scores.argmax(1)), gap=gaps)
            found.append(rows.take(np.argsort(-gaps)[: min(count, (gaps > 0).sum())]))
        return once_each(pa.concat_tables(found).sort_by([("gap", "descending")]))[:count].drop_columns("gap")

    @cached_property
    def _without_labels(self) -> Linear:
        return refine_unlabelled(self._text, self._vectors)

    @cached_property
    def _features(self) -> Linear:
        return features_of(self._vectors)


def examples_of(rows: pa.Table, answers: list[str], accepted: NDArray[np.bool_]) -> dict[str, Example]:
    facts = map(Example, rows["label"].to_pylist(), is_users(rows["origin"]).tolist(), answers, accepted.tolist())
    return dict(zip(rows["content_hash"].to_pylist(), facts, strict=True))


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
        return with_columns(
            rows, label=pa.array([each.label for each in theirs], pa.string()), origin=pa.array(origins, pa.int8())
        )

    rows = sample(store if examples else replace(store, files=store.files[:1]), max(1, len(examples)), known)
    if missing := len(examples) - len(rows):
        log.warning("%d of the images that the index was refined on are not in this store, and are left out.", missing)
    return rows


def held_out_scores(store: Store, index: Index, labels: Labels | None) -> tuple[pa.Table, Vectors]:
    """The labelled rows, and their scores [rows, rows of the index] from an index that was not refined on them."""
    rows, examples = sample_labelled(store, labels, most_rows(index), index.all_names), remembered(store, index)
    rows = rows if labels else once_each(pa.concat_tables([rows, examples]))
    unknown = pa.array(index.refined_on - index.examples.keys(), pa.string())  # the first release kept no labels
    is_inner = pc.field("label").isin(
        pa.array(list(index.tree.names), pa.string())
    )  # which says of no leaf that it is right
    rows = rows.filter(~pc.field("content_hash").isin(unknown) & ~is_inner)
    if not len(examples):
        return rows, Linear(index.prototypes, index.bias)(from_column(rows["embedding"]))
    learner = Learner(index, from_column(sample_all(store, most_rows(index))["embedding"]))
    return rows, learner.refined(examples).scores(rows, index)
