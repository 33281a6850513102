"""The kinds of vectors that a store may keep for an image besides its `embedding`.

Each kind has a folder, with a file of the same name for each part. The file has `content_hash` and one column of bytes.
Encoding, writing, reading and verifying treat every kind alike.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from embedstore.formats.store import layers, regions
from embedstore.vectors import Vectors


@dataclass(frozen=True)
class Extra:
    """One kind of extra vectors."""

    folder: str
    column: str  # in its files, and for `Snapshot.read`, where it is null for an image that has none
    pack: Callable[[Vectors], list[bytes]] = field(compare=False)  # from the model's [images, any] to stored values

    @property
    def has_column(self) -> str:
        """The name of the column of booleans that says which images have it, and is quicker to read."""
        return f"has_{self.column}"


REGIONS = Extra("regions", "regions", regions.packed)
LAYERS = Extra("layers", "layer_vector", layers.packed)  # a store may well have a user's column named `layers`
EXTRAS = (REGIONS, LAYERS)

EXTRA_FOLDERS = tuple(extra.folder for extra in EXTRAS)
EXTRA_COLUMNS = tuple(extra.column for extra in EXTRAS)
