"""The part of an index that describes the classes which are defined by example images, and not by a text."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from embedstore.vectors import Vectors, from_column, to_column

FOOTER_KEY = "example_classes"


@dataclass(frozen=True)
class ExampleClasses:
    """A yes-or-no classifier for each such class. `tag` and --allow-none use it where they would use a text."""

    rows: list[int]  # of the index, ascending
    weights: Vectors  # [classes, dim]
    bias: Vectors  # [classes]
    content_hashes: frozenset[str]  # of the examples

    def logits(self, vectors: Vectors) -> Vectors:
        """Returns [images, classes], which is positive where an image is more likely of the class than not."""
        return vectors @ self.weights.T + self.bias

    @classmethod
    def of(cls, table: pa.Table, footer: Mapping[str, str]) -> "ExampleClasses | None":
        """Reads the classes from the contents of `classes.parquet`, if it has any."""
        if FOOTER_KEY not in footer:
            return None
        fields = json.loads(footer[FOOTER_KEY])
        rows = fields["rows"]
        weights = from_column(table["example_weights"])[rows]
        bias = table["example_bias"].to_numpy()[rows]
        return cls(rows, weights, bias, frozenset(fields["content_hashes"]))

    def columns(self, row_count: int) -> dict[str, pa.Array]:
        """Returns the columns of `classes.parquet`, which hold zeros in the rows of other classes."""
        weights = np.zeros((row_count, self.weights.shape[1]), np.float32)
        bias = np.zeros(row_count, np.float32)
        weights[self.rows] = self.weights
        bias[self.rows] = self.bias
        return {"example_weights": to_column(weights), "example_bias": pa.array(bias)}

    def footer(self) -> dict[str, str]:
        """Returns the entry in the footer of `classes.parquet`."""
        return {FOOTER_KEY: json.dumps({"rows": self.rows, "content_hashes": sorted(self.content_hashes)})}
