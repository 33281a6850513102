"""Runs the image tower of CLIP and SigLIP in NumPy, for a few images whose job cannot spare torch's gigabyte.

It gives only the embedding, in float32. The weights stay mapped from disk.
"""

import math

import numpy as np

from embedstore.images.preprocess import Pixels
from embedstore.models.family import Checkpoint
from embedstore.models.networks.transformer import Transformer, feed_forward
from embedstore.models.networks.weights import Weights, numpy_can_read
from embedstore.models.numpy_engine import NumpyEngine
from embedstore.vectors import Vectors


def numpy_can_run(checkpoint: Checkpoint) -> bool:
    """Says whether a checkpoint's image tower is a plain ViT of one input size, in a file that NumPy can read."""
    is_plain = checkpoint.vision_network is not None and checkpoint.preprocess.fit != "patches"
    return is_plain and numpy_can_read(checkpoint.weights)


class NumpyVision:
    """Embeds one image at a time."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        assert checkpoint.vision_network
        self._network = checkpoint.vision_network
        self._preprocess = checkpoint.preprocess
        self._engine = NumpyEngine()
        self._root = self._engine.load(checkpoint.weights).renamed(self._network.renames)
        self._weights = self._root / "vision_model"
        self._transformer = Transformer(self._weights / "encoder", self._network, self._engine)

    def __call__(self, pixels: Pixels) -> Vectors:
        """Maps uint8 [height, width, 3] to [dim], not normalised."""
        x = self._embed_patches(pixels)
        if self._network.kind == "clip":
            class_token = self._weights["embeddings.class_embedding"].reshape(1, -1)
            x = np.concatenate([class_token, x])
        x += self._weights["embeddings.position_embedding.weight"].reshape(x.shape)
        if "pre_layrnorm.weight" in self._weights:  # transformers' spelling
            x = self._normalised("pre_layrnorm", x)
        x = self._transformer(x[None])[0]  # [tokens, width]

        if self._network.kind == "siglip":
            return self._pool_by_attention(self._normalised("post_layernorm", x))
        if self._network.pooling == "first":
            pooled = self._normalised("post_layernorm", x[0])
        elif self._network.pooling == "mean, then norm":
            pooled = self._normalised("post_layernorm", x[1:].mean(0))
        else:
            pooled = self._normalised("post_layernorm", x[1:]).mean(0)
        return self._project(self._root, "visual_projection", pooled)

    def _embed_patches(self, pixels: Pixels) -> Vectors:
        """Returns the tokens [patches, width], without their positions."""
        weight, bias = self._weights.pair("embeddings.patch_embedding")  # [width, 3, side, side]
        side = weight.shape[-1]
        rows = len(pixels) // side
        columns = pixels.shape[1] // side
        scaled = (pixels[: rows * side, : columns * side] / 255 - self._preprocess.mean) / self._preprocess.std
        patches = scaled.reshape(rows, side, columns, side, 3).transpose(0, 2, 4, 1, 3)  # [y, x, 3, side, side]
        embed = self._engine.linear(weight.reshape(len(weight), -1), bias)
        tokens: Vectors = embed(patches.reshape(rows * columns, -1).astype(np.float32))
        return tokens

    def _pool_by_attention(self, x: Vectors) -> Vectors:
        """Lets SigLIP's one learned query attend to the tokens [tokens, width]."""
        head = self._weights / "head"
        weights = np.split(_input_projection(head / "attention", "weight"), 3)
        biases = np.split(_input_projection(head / "attention", "bias"), 3)
        inputs = [head["probe"].reshape(1, -1).astype(np.float32), x, x]
        query, keys, values = (
            self._engine.linear(weight, bias)(tokens).reshape(len(tokens), self._network.heads, -1)
            for weight, bias, tokens in zip(weights, biases, inputs, strict=True)
        )
        scores = (query * keys).sum(-1) / math.sqrt(keys.shape[-1])  # [tokens, heads]
        shares = np.exp(scores - scores.max(0))
        shares /= shares.sum(0)
        attended = (shares[..., None] * values).sum(0).ravel()
        pooled = self._project(head, "attention.out_proj", attended)
        vector: Vectors = feed_forward(head, "layernorm", self._network, self._engine)(pooled)
        return vector

    def _normalised(self, name: str, x: Vectors) -> Vectors:
        normalised: Vectors = self._engine.norm(*self._weights.pair(name), self._network.epsilon)(x)
        return normalised

    def _project(self, weights: Weights, name: str, x: Vectors) -> Vectors:
        projected: Vectors = self._engine.linear(*weights.pair(name))(x)
        return projected


def _input_projection(attention: Weights, kind: str) -> Vectors:
    """Returns the head's "weight" or "bias" for queries, keys and values together. timm keeps the queries' apart."""
    names = [f"q.{kind}", f"kv.{kind}"] if f"q.{kind}" in attention else [f"in_proj_{kind}"]
    return np.concatenate([attention[name] for name in names])
