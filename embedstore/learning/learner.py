"""Refines an index by a collection and some labels. `refine`, `calibrate` and `review` all learn through this."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedstore.classification.open_set import OpenSetRule, tune_none_rule
from embedstore.classification.prototype_scores import scores_of
from embedstore.classification.sampling import COLUMNS, VECTOR_COLUMNS, drop_copies, sample
from embedstore.formats.index import Example, Index
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.store.labels import NONE_OF_THESE, Origin, is_set_by_user
from embedstore.formats.store.reader import Snapshot
from embedstore.learning.fits import Fitter, LayerFitter
from embedstore.learning.layer_features import enough_have_layers, has_layer, layer_classifier
from embedstore.learning.linear import Linear
from embedstore.vectors import Indices, Vectors, from_column, with_columns

log = logging.getLogger(__name__)

MAX_LEARNED_ROWS = 20_000  # that are sampled to learn from
MAX_LOGITS = 40_000_000  # rows x prototypes, which lowers that limit where there are thousands of classes


@dataclass(frozen=True)
class Refined:
    """A refined index, with an estimate of what it gained."""

    index: Index
    # [examples, prototypes]: each example's scores from a fit without it, as `classify` would score the image
    held_out: Vectors
    held_out_by_embedding: Vectors  # the same, if the image had no layer vector
    before: float | None  # the accuracy on the examples of the index that was never refined
    after: float | None  # the accuracy of `held_out`

    def scores(self, rows: pa.Table, index: Index) -> Vectors:
        """Returns scores [rows, prototypes] by `index`. Examples get held-out ones, as an index is too sure of them."""
        scores = scores_of(index, rows)
        held_out = self.held_out if index.layered else self.held_out_by_embedding
        positions = pc.index_in(rows["content_hash"], pa.array(list(self.index.examples), pa.string()))
        is_example = np.asarray(positions.is_valid())
        scores[is_example] = held_out[positions.drop_null().to_numpy()]
        return scores


class Learner:
    """Refines one index on one collection, again each time that the labels change.

    Every round starts from the prototypes that were never refined, so its result depends on the labels alone.
    Backgrounds take part as classes do, so that what they soak up does not drag a class toward it.
    """

    def __init__(self, index: Index, collection: pa.Table) -> None:
        """`collection` is a sample of the store."""
        self._index = index
        self._collection = collection
        self._embeddings = from_column(collection["embedding"])
        if index.unrefined:
            self._text_model = Linear(*index.unrefined)
        else:
            self._text_model = Linear(index.prototypes, index.bias) * (1 / index.temperature)
            if index.bias.any() and not index.complements and not index.example_classes:
                log.warning("An earlier release refined this index. For a sound result, start from build-prototypes.")
        self._fitter = Fitter(self._text_model, self._embeddings)
        self._scale = self._text_model.cosine_scale()  # from logits to an index's scores

    def refined(self, labelled: pa.Table) -> Refined:
        """Refines the index by `labelled`, which has the columns of a sample.

        Of two rows with one content the first counts, and only if its label is a class or (none).
        """
        usable = drop_copies(labelled).filter(pc.field("label").isin([*self._index.class_ids, NONE_OF_THESE]))
        is_none = np.asarray(pc.equal(usable["label"], NONE_OF_THESE), bool)
        rows = usable.filter(~is_none)
        classes = pc.index_in(rows["label"], pa.array(self._index.ids)).to_numpy().astype(np.int64)
        vectors = from_column(rows["embedding"])

        index, held_out, held_out_by_embedding = self._fit(rows, classes)
        answers = _best_classes(index, held_out)
        beats_backgrounds = held_out.argmax(1) == answers
        examples = examples_of(rows, [index.ids[answer] for answer in answers], beats_backgrounds)

        if index.allow_none and is_none.any():
            index = tune_none_rule(index, from_column(usable["embedding"]), is_none, self._embeddings)
            none_rows = usable.filter(is_none)  # no model was fitted on these, so all their scores are held out
            none_scores = scores_of(index, none_rows)
            examples |= _none_examples(index, none_rows, none_scores)
            held_out = np.concatenate([held_out, none_scores])
            none_scores_by_embedding = scores_of(replace(index, layered=None), none_rows)
            held_out_by_embedding = np.concatenate([held_out_by_embedding, none_scores_by_embedding])

        without_examples = index.refined_on - index.examples.keys()
        index = replace(index, examples=examples, refined_on=without_examples | examples.keys())
        before = _accuracy(_best_classes(index, self._text_model(vectors)), classes)
        return Refined(index, held_out, held_out_by_embedding, before, _accuracy(answers, classes))

    def suspects(self, store: Snapshot, refined: Refined, count: int, but: Sequence[str] = ()) -> pa.Table:
        """Returns the images whose labels are most probably wrong, as a sample with the column `prediction`.

        A label is suspect if a fit that never saw it much prefers another class. One that review has doubted and a
        user has kept is settled. `but` are content hashes to leave out.
        """
        index = refined.index
        ids = pa.array(self._index.ids)
        matcher = ClassMatcher(index.class_names, store.labels)
        is_candidate = (
            pc.field("label").isin(index.class_ids)
            & ~pc.field("content_hash").isin(pa.array(but, pa.string()))
            & (pc.field("origin") != Origin.KEPT.value)
        )

        tables = []
        for part in store.scan([*COLUMNS, *VECTOR_COLUMNS]):
            rows = with_columns(part, label=matcher.column(part["label"])).filter(is_candidate)
            scores = np.where(index.background, -np.inf, refined.scores(rows, index))
            classes = pc.index_in(rows["label"], ids).to_numpy()
            gaps = scores.max(1) - scores[np.arange(len(rows)), classes]
            rows = with_columns(rows, prediction=ids.take(scores.argmax(1)), gap=gaps)
            widest = np.argsort(-gaps)[: min(count, (gaps > 0).sum())]
            tables.append(rows.take(widest))
        widest_first = pa.concat_tables(tables).sort_by([("gap", "descending")])
        return drop_copies(widest_first)[:count].drop_columns("gap")

    def _fit(self, rows: pa.Table, classes: Indices) -> tuple[Index, Vectors, Vectors]:
        """Returns the index with new classifiers, and the rows' held-out scores with and without the middle layer."""
        embeddings = from_column(rows["embedding"])
        fit = self._fitter.fit(embeddings, classes, embeddings)
        held_out_by_embedding = fit.held_out * np.float32(self._scale)
        held_out = held_out_by_embedding.copy()

        layered = None
        if enough_have_layers(self._collection) and enough_have_layers(rows):
            is_used = has_layer(rows)
            if layer_fit := self._layer_fitter.fit(rows.filter(is_used), classes[is_used]):
                layered = layer_classifier(layer_fit.model, self._layer_fitter.transform, self._scale)
                held_out[is_used] = layer_fit.held_out * np.float32(self._scale)

        has_learned = len(rows) > 0 or layered is not None or fit.model is not self._text_model
        if not has_learned and not self._index.unrefined:
            return self._index, held_out, held_out_by_embedding
        scaled = fit.model * self._scale
        index = replace(
            self._index,
            prototypes=scaled.weights,
            bias=scaled.bias,
            layered=layered,
            unrefined=(self._text_model.weights, self._text_model.bias),
            temperature=self._scale,
            min_probability=0.0,  # a threshold for the old prototypes does not hold for these
        )
        return index, held_out, held_out_by_embedding

    @cached_property
    def _layer_fitter(self) -> LayerFitter:
        return LayerFitter(self._text_model, self._collection.filter(has_layer(self._collection)))


def _best_classes(index: Index, scores: Vectors) -> Indices:
    """Returns each row's best prototype that is not a background."""
    return np.asarray(np.where(index.background, -np.inf, scores).argmax(1))


def _accuracy(answers: Indices, classes: Indices) -> float | None:
    return float((answers == classes).mean()) if len(classes) else None


def _none_examples(index: Index, rows: pa.Table, scores: Vectors) -> dict[str, Example]:
    """Returns the examples for images that are labelled (none)."""
    predictions = [index.ids[answer] for answer in _best_classes(index, scores)]
    accepted = ~OpenSetRule(index).is_none(from_column(rows["embedding"]))
    return examples_of(rows, predictions, accepted)


def examples_of(rows: pa.Table, predictions: list[str], accepted: NDArray[np.bool_]) -> dict[str, Example]:
    """Returns labelled rows as an index records them, by content hash."""
    labels = rows["label"].to_pylist()
    by_user = is_set_by_user(rows["origin"]).tolist()
    examples = map(Example, labels, by_user, predictions, accepted.tolist())
    return dict(zip(rows["content_hash"].to_pylist(), examples, strict=True))


def refinement_examples(index: Index) -> dict[str, Example]:
    """Returns the examples that the index was refined on, without those that it was only calibrated on."""
    return {key: example for key, example in index.examples.items() if key in index.refined_on}


def max_rows(index: Index) -> int:
    """Returns how many rows to sample for this index."""
    return min(MAX_LEARNED_ROWS, MAX_LOGITS // len(index.ids))


def remembered(store: Snapshot, index: Index) -> pa.Table:
    """Returns the images that `index` was refined on, as a sample with the labels that they had then."""
    examples = refinement_examples(index)
    content_hashes = pa.array(list(examples), pa.string())

    def example_rows(part: pa.Table) -> pa.Table:
        rows = part.filter(pc.is_in(part["content_hash"], content_hashes))
        part_examples = [examples[key] for key in rows["content_hash"].to_pylist()]
        labels = [example.label for example in part_examples]
        origins = [Origin.FILE if example.by_user else Origin.FOLDERS for example in part_examples]
        return with_columns(rows, label=pa.array(labels, pa.string()), origin=pa.array(origins, pa.int8()))

    if not examples:
        store = replace(store, files=store.files[:1])  # one part is enough to give an empty table its columns
    rows = sample(store, max(1, len(examples)), example_rows)
    if missing := len(examples) - len(rows):
        log.warning("%d of the images that the index was refined on are not in this store, and are left out.", missing)
    return rows
