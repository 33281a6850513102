"""A vocabulary of everyday things.

How well an image matches these says what an ordinary score is for that image.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from embedstore.classification.open_set import none_rule
from embedstore.errors import EmbedstoreError
from embedstore.formats.index import Index
from embedstore.models.text_encoder import PromptEncoder
from embedstore.vectors import Vectors, unit

WORDS = Path(__file__).with_suffix(".txt").read_text().splitlines()
# The default model's vectors of WORDS, by its space_id. Encoding them would add 20 s to a user's first search.
# `python -m pipelines.vocabulary` writes them.
SHIPPED = Path(__file__).with_name("vocabulary_vectors")


def embed_vocabulary(encoder: PromptEncoder, words: list[str] = WORDS) -> Vectors:
    """Returns unit-length [words, dim], rounded to float16, which is how an index keeps it."""
    shipped = SHIPPED / f"{encoder.checkpoint.space.id}.npy"
    if words == WORDS and shipped.exists():
        return np.asarray(np.load(shipped), np.float32)
    return encode_words(encoder, words).astype(np.float32)


def encode_words(encoder: PromptEncoder, words: list[str]) -> NDArray[np.float16]:
    """Encodes a plain prompt for each word, even if its vector is shipped."""
    prompts = [f"a photo of a {word}" for word in words]
    return unit(encoder.embed(prompts)).astype(np.float16)


def with_vocabulary(index: Index, encoder: PromptEncoder, *, allow_none: bool) -> Index:
    """Returns the index with the vocabulary's vectors, so that neither `tag` nor `classify` needs the model."""
    index = replace(index, vocabulary=embed_vocabulary(encoder), allow_none=allow_none)
    return replace(index, none_rule=none_rule(index, encoder.temperature, encoder.offset))


def vocabulary_of(index: Index, encoder: Callable[[], PromptEncoder]) -> Vectors:
    """Returns the vocabulary's vectors. An index of the first release holds none, and needs its model."""
    if index.vocabulary is not None:
        return index.vocabulary
    if not index.templates:
        raise EmbedstoreError("The groups of `discover` cannot be tags. Give their names to build-prototypes.")
    return embed_vocabulary(encoder())
