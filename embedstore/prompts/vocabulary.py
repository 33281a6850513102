"""Everyday things. How well an image matches these says what an ordinary score is for that image."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from embedstore.errors import EmbedstoreError
from embedstore.formats.index import Index
from embedstore.methods.belonging import none_rule
from embedstore.models.text_encoder import PromptEncoder
from embedstore.vectors import Vectors, unit

WORDS = Path(__file__).with_suffix(".txt").read_text().splitlines()


def embed_vocabulary(encoder: PromptEncoder, words: list[str] = WORDS) -> Vectors:
    """Rounded to float16, which is how an index keeps it."""
    vectors = unit(encoder.embed([f"a photo of a {word}" for word in words]))
    return vectors.astype(np.float16).astype(np.float32)


def with_vocabulary(index: Index, encoder: PromptEncoder, *, allow_none: bool) -> Index:
    """So that neither `tag` nor `classify` needs the model."""
    rule = none_rule(encoder.temperature, encoder.offset, len(index.class_ids))
    return replace(index, vocabulary=embed_vocabulary(encoder), none_rule=rule, allow_none=allow_none)


def vocabulary_of(index: Index, encoder: Callable[[], PromptEncoder]) -> Vectors:
    """An index of the first release holds none, and needs its model."""
    if index.vocabulary is not None:
        return index.vocabulary
    if not index.templates:
        raise EmbedstoreError("The groups of `discover` cannot be tags. Give their names to build-prototypes.")
    return embed_vocabulary(encoder())
