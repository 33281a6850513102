"""Everyday things. How well an image matches these says what an ordinary score is for that image."""

import numpy as np

from embedstore.files.locations import Location
from embedstore.formats.index import Index
from embedstore.models.checkpoint import checkpoint_for
from embedstore.models.text_encoder import PromptEncoder
from embedstore.vectors import Vectors, unit

WORDS = """
man baby athlete shoe dress ring horse pig owl frog butterfly lion tree bush mushroom snow smoke sun beach river field
park waterfall bridge castle factory harbor restaurant bathroom hospital museum door floor fence lamp carpet sofa car
ship scooter crane cheese soup fruit coffee noodles pan basket can pipe ladder towel camera robot battery drum doll
tent coin trophy drawing map newspaper pattern microscope glass fabric concrete wedding meeting dance rain
"""


def embed_vocabulary(encoder: PromptEncoder) -> Vectors:
    """Rounded to float16, which is how an index keeps it."""
    vectors = unit(encoder.embed([f"a photo of a {word}" for word in WORDS.split()]))
    return vectors.astype(np.float16).astype(np.float32)


def vocabulary_of(index: Index, model: Location | None) -> Vectors:
    """An index of the first release holds none, and needs its model."""
    if index.vocabulary is not None:
        return index.vocabulary
    return embed_vocabulary(PromptEncoder(checkpoint_for(index.space, model, holder="The index")))
