"""Writes the default model's vectors of the general vocabulary, which ship with the package."""

import numpy as np

from embedstore.models.checkpoint import DEFAULT_MODEL, open_checkpoint
from embedstore.models.text_encoder import PromptEncoder
from embedstore.prompts.vocabulary import SHIPPED, WORDS, encode_words

if __name__ == "__main__":
    checkpoint = open_checkpoint(DEFAULT_MODEL)
    encoder = PromptEncoder(checkpoint, precision="float32")
    vectors = encode_words(encoder, WORDS)
    SHIPPED.mkdir(exist_ok=True)
    np.save(SHIPPED / checkpoint.space.id, vectors)
