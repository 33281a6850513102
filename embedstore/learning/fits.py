"""Fits the two models of an index to a collection: one on embeddings, and one that sees the middle layer too."""

from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from embedstore.learning.few_shot import Prior, fit_prior, refine_labelled
from embedstore.learning.layer_features import joined_vectors, transform_for, widened
from embedstore.learning.linear import Linear
from embedstore.learning.neighbours import nearest_neighbours
from embedstore.learning.unlabelled import refine_unlabelled
from embedstore.vectors import Indices, Vectors, from_column

# The names stay if, in cross-validation, they get this many more of the labelled images right than the fit does.
# A lead of one is mostly chance.
MIN_NAMES_LEAD = 2


@dataclass(frozen=True)
class Fit:
    """A model, and its answers to the labelled images that it was fitted on."""

    model: Linear
    held_out: Vectors  # [labelled images, prototypes]: each image's logits from a fit without it


class Fitter:
    """Fits a model to a collection's vectors. What does not depend on the labels is worked out once."""

    def __init__(self, text: Linear, collection: Vectors) -> None:
        """`text` is the model from the class names alone."""
        self.text = text
        self._collection = collection

    def fit(self, vectors: Vectors, classes: Indices, embeddings: Vectors) -> Fit:
        """Fits the model to these labelled rows, which may be none. It is `text` itself if nothing is better."""
        text_logits = self.text(vectors)
        if not len(vectors):
            return Fit(self._unlabelled_model, text_logits)
        model, held_out = refine_labelled(self._prior, vectors, classes, embeddings)
        names_lead = (text_logits.argmax(1) == classes).sum() - (held_out.argmax(1) == classes).sum()
        if names_lead >= MIN_NAMES_LEAD:
            return Fit(self.text, text_logits)
        return Fit(model, held_out)

    @cached_property
    def _neighbours(self) -> Indices:
        return nearest_neighbours(self._collection)

    @cached_property
    def _unlabelled_model(self) -> Linear:
        return refine_unlabelled(self.text, self._collection, self._neighbours)

    @cached_property
    def _prior(self) -> Prior:
        return fit_prior(self.text, self._unlabelled_model, self._collection, self._neighbours)


class LayerFitter:
    """Fits a model to embeddings that are joined with features from the middle layer."""

    def __init__(self, text: Linear, collection: pa.Table) -> None:
        """Every row of `collection` must have a layer vector."""
        self.transform = transform_for(collection)
        self._fitter = Fitter(widened(text, self.transform), joined_vectors(self.transform, collection))

    def fit(self, rows: pa.Table, classes: Indices) -> Fit | None:
        """Fits the model to these labelled rows, which may be none. Returns None if the names alone are as good."""
        fit = self._fitter.fit(joined_vectors(self.transform, rows), classes, from_column(rows["embedding"]))
        return None if fit.model is self._fitter.text else fit
