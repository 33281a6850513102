"""Fits the features that the middle of the network adds to the embeddings of a collection.

An embedding keeps what a caption would say. A middle layer still has the texture and the layout that tell specialised
classes apart. But its channels have scales of their own, and no text points into it, so it is of use only in a fit.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from embedstore.classification.prototype_scores import with_layer_features
from embedstore.formats.layer_classifier import LayerClassifier, LayerTransform
from embedstore.formats.store.extras import LAYERS
from embedstore.formats.store.layers import layer_vectors
from embedstore.learning.linear import Linear
from embedstore.learning.pca import principal_axes
from embedstore.vectors import Vectors, from_column

MAX_FEATURES = 256  # that the middle layer is reduced to
SPREAD = 1.0  # of the features, as a multiple of the embeddings' own
MIN_DEVIATION = 0.1  # of a channel, as a share of the median one, so that rounding noise is not magnified

# Layer vectors are used if this share of the images has one. A fit to fewer would ignore too many of the labels.
MIN_LAYER_SHARE = 0.9


def fit_layer_transform(embeddings: Vectors, layers: Vectors) -> LayerTransform:
    """Fits the transform to a sample of a collection: `embeddings` [rows, dim] and `layers` [rows, width]."""
    deviations = layers.std(0)
    scale = 1 / deviations.clip(min=MIN_DEVIATION * np.median(deviations) + 1e-9)
    no_axes = np.empty((layers.shape[1], 0), np.float32)
    standardiser = LayerTransform(layers.mean(0), scale, no_axes)

    directions = standardiser.directions(layers)
    axes = principal_axes(directions - directions.mean(0), min(MAX_FEATURES, len(layers)))
    gain = SPREAD * _spread(embeddings) / (_spread(directions @ axes) + 1e-9)
    return LayerTransform(standardiser.centre, scale, axes * np.float32(gain))


def has_layer(rows: pa.Table) -> NDArray[np.bool_]:
    """Returns whether each row of a sample has a layer vector."""
    return np.asarray(rows[LAYERS.column].is_valid(), bool)


def enough_have_layers(rows: pa.Table) -> bool:
    """Returns whether so many of the rows have a layer vector that a fit may leave out the others."""
    return bool(has_layer(rows).sum() >= MIN_LAYER_SHARE * len(rows))


def transform_for(rows: pa.Table) -> LayerTransform:
    """Fits the transform to those rows of a sample that have a layer vector."""
    rows = rows.filter(has_layer(rows))
    layers, _ = layer_vectors(rows[LAYERS.column])
    return fit_layer_transform(from_column(rows["embedding"]), layers)


def joined_vectors(transform: LayerTransform, rows: pa.Table) -> Vectors:
    """Returns the embedding of each row of a sample, followed by its layer features."""
    return with_layer_features(from_column(rows["embedding"]), rows[LAYERS.column], transform)


def widened(model: Linear, transform: LayerTransform) -> Linear:
    """Returns a model on embeddings as one on joined vectors, which ignores their features."""
    feature_count = transform.axes.shape[1]
    return Linear(np.pad(model.weights, [(0, 0), (0, feature_count)]), model.bias)


def layer_classifier(model: Linear, transform: LayerTransform, temperature: float) -> LayerClassifier:
    """Returns a model from joined vectors to logits as an index holds it, where a logit is score / temperature."""
    scaled = model * temperature
    return LayerClassifier(transform, scaled.weights, scaled.bias, temperature)


def _spread(vectors: Vectors) -> float:
    """Returns the root mean square distance of the rows from their mean."""
    return float(np.sqrt(vectors.var(0).sum()))
