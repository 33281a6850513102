"""What true tags have taught a `Tagger`: a linear correction of the logits that the class names give."""

from dataclasses import dataclass

from embedstore.classification.prototype_scores import LayerColumn, with_layer_features
from embedstore.formats.layer_classifier import LayerTransform
from embedstore.vectors import Vectors


@dataclass(frozen=True)
class Correction:
    """A class's logit becomes `name_weights` times that of its name, plus `weights` · vector, plus `offsets`."""

    name_weights: Vectors  # [classes]
    weights: Vectors  # [classes, dim]
    offsets: Vectors  # [classes]

    def __call__(self, name_logits: Vectors, vectors: Vectors) -> Vectors:
        """Returns the corrected logits [rows, classes]."""
        return name_logits * self.name_weights + vectors @ self.weights.T + self.offsets


@dataclass(frozen=True)
class LayerCorrection:
    """A correction for the images that have a layer vector. It takes the vectors of `with_layer_features`."""

    transform: LayerTransform
    correction: Correction

    def __call__(self, name_logits: Vectors, embeddings: Vectors, layers: LayerColumn) -> Vectors:
        """Returns the corrected logits [rows, classes]."""
        return self.correction(name_logits, with_layer_features(embeddings, layers, self.transform))
