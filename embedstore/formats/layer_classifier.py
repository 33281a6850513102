"""The second classifier that an index may hold, which sees an image's middle-layer vector beside its embedding."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from embedstore.vectors import Vectors, from_column, to_column

FOOTER_KEY = "layer_classifier"


@dataclass(frozen=True)
class LayerTransform:
    """Turns middle-layer vectors into features that can be appended to embeddings. It is fitted to one collection."""

    centre: Vectors  # [width]
    scale: Vectors  # [width]
    axes: Vectors  # [width, features]. An image's features are its `directions` times these.

    def directions(self, layers: Vectors) -> Vectors:
        """Standardises each channel, and scales each row to length 1. All that follows this step is linear."""
        standardised = layers - self.centre
        standardised *= self.scale
        lengths = np.sqrt(np.vecdot(standardised, standardised))
        standardised /= lengths.clip(min=1e-9)[:, None]
        return standardised


@dataclass(frozen=True)
class LayerClassifier:
    """Prototypes for an embedding followed by its layer features, with one row for each row of the index."""

    transform: LayerTransform
    prototypes: Vectors  # [rows, dim + features]
    bias: Vectors  # [rows]
    temperature: float
    min_probability: float = 0.0

    @classmethod
    def of(cls, table: pa.Table, footer: Mapping[str, str]) -> "LayerClassifier | None":
        """Reads the classifier from the contents of `classes.parquet`, if it has one."""
        if FOOTER_KEY not in footer:
            return None
        fields = json.loads(footer[FOOTER_KEY])
        centre = _decode(fields["centre"])
        axes = _decode(fields["axes"]).reshape(len(centre), -1)
        return cls(
            LayerTransform(centre, _decode(fields["scale"]), axes),
            prototypes=from_column(table["layer_prototype"]),
            bias=table["layer_bias"].to_numpy(),
            temperature=fields["temperature"],
            min_probability=fields["min_probability"],
        )

    def columns(self) -> dict[str, pa.Array]:
        """Returns the classifier's columns of `classes.parquet`."""
        return {"layer_prototype": to_column(self.prototypes), "layer_bias": pa.array(self.bias, pa.float32())}

    def footer(self) -> dict[str, str]:
        """Returns the classifier's entry in the footer of `classes.parquet`."""
        fields = {
            "temperature": self.temperature,
            "min_probability": self.min_probability,
            "centre": _encode(self.transform.centre),
            "scale": _encode(self.transform.scale),
            "axes": _encode(self.transform.axes),
        }
        return {FOOTER_KEY: json.dumps(fields)}


def _encode(values: Vectors) -> str:
    """Encodes an array row by row, as little-endian float32 in base64."""
    return base64.b64encode(values.astype("<f4").tobytes()).decode()


def _decode(text: str) -> Vectors:
    return np.frombuffer(base64.b64decode(text), "<f4")
