"""Scores images by an index's prototypes: those that see the middle layer if an image has it, and else the others."""

from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from embedstore.formats.index import Index
from embedstore.formats.layer_classifier import LayerTransform
from embedstore.formats.store.extras import LAYERS
from embedstore.formats.store.layers import layer_vectors
from embedstore.vectors import Indices, Vectors, from_column

LayerColumn: TypeAlias = pa.Array | pa.ChunkedArray  # layer vectors as the store holds them, null where there is none


class LayerDirections:
    """A column of layer vectors as a transform's directions. Only the slice that is asked for is decoded."""

    def __init__(self, column: LayerColumn, transform: LayerTransform) -> None:
        self._column = column
        self._transform = transform

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, span: slice) -> Vectors:
        """Returns [rows, width], with zeros for an image that has no layer vector."""
        layers, has_layer = layer_vectors(self._column[span])
        if not has_layer.any():
            return np.zeros((len(layers), len(self._transform.centre)), np.float32)
        directions = self._transform.directions(layers)
        directions[~has_layer] = 0
        return directions


def with_layer_features(embeddings: Vectors, layers: LayerColumn, transform: LayerTransform) -> Vectors:
    """Returns joined vectors: each embedding followed by its layer features, or by zeros if it has no layer vector."""
    features = LayerDirections(layers, transform)[:] @ transform.axes
    return np.hstack([embeddings, features])


class Scores(NamedTuple):
    """Each image's scores, with the settings of the classifier that gave them."""

    values: Vectors  # [rows, prototypes]
    temperatures: Vectors  # [rows, 1]
    thresholds: Vectors  # [rows]


class PrototypeScorer:
    """Applies an index's one or two classifiers."""

    def __init__(self, index: Index, order: Indices) -> None:
        """The scores are for the index's rows in `order`."""
        self._index = index
        self._prototypes = index.prototypes[order]
        self._bias = index.bias[order]
        if index.layered:
            layered = index.layered
            self._layered_prototypes, feature_weights = np.hsplit(layered.prototypes[order], [index.space.dimension])
            self._layered_bias = layered.bias[order]
            self._direction_factors = _cheapest_factors(layered.transform.axes, feature_weights.T)

    def __call__(self, embeddings: Vectors, directions: Vectors | None, has_layer: NDArray[np.bool_]) -> Scores:
        """Scores a block of images. `directions` [rows, width] count only where `has_layer`."""
        temperatures = np.full((len(embeddings), 1), self._index.temperature, np.float32)
        thresholds = np.full(len(embeddings), self._index.min_probability, np.float32)
        layered = self._index.layered
        if not layered or directions is None or not has_layer.any():
            return Scores(self._by_embedding(embeddings), temperatures, thresholds)

        values = self._by_both(embeddings, directions)
        values[~has_layer] = self._by_embedding(embeddings[~has_layer])
        temperatures[has_layer] = layered.temperature
        thresholds[has_layer] = layered.min_probability
        return Scores(values, temperatures, thresholds)

    def _by_embedding(self, embeddings: Vectors) -> Vectors:
        values = embeddings @ self._prototypes.T
        values += self._bias
        return values

    def _by_both(self, embeddings: Vectors, directions: Vectors) -> Vectors:
        values = directions
        for factor in self._direction_factors:
            values = values @ factor
        values += embeddings @ self._layered_prototypes.T
        values += self._layered_bias
        return values


def scores_of(index: Index, rows: pa.Table) -> Vectors:
    """Returns scores [rows, prototypes] for a table with `embedding` and the layer vectors."""
    layers = rows[LAYERS.column]
    directions = LayerDirections(layers, index.layered.transform)[:] if index.layered else None
    scorer = PrototypeScorer(index, np.arange(len(index.ids)))
    return scorer(from_column(rows["embedding"]), directions, np.asarray(layers.is_valid(), bool)).values


def _cheapest_factors(axes: Vectors, weights: Vectors) -> list[Vectors]:
    """Returns matrices whose product is `axes @ weights`: that product itself, unless there are very many classes."""
    if len(axes) * weights.shape[1] <= axes.size + weights.size:
        return [axes @ weights]
    return [axes, weights]
