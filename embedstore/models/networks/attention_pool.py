"""Runs SigLIP's head, which pools an image's tokens into one vector."""

import math

import torch
from torch import Tensor

from embedstore.models.engine import Engine
from embedstore.models.family import Network
from embedstore.models.networks.transformer import feed_forward
from embedstore.models.networks.weights import Weights

REGION_LOGIT_SCALE = 0.5  # flattens a region's attention, so that more of its patches count


class AttentionPool:
    """Pools tokens by letting one learned query attend to them.

    The query is constant, so it is folded into the key projection, and values are projected after pooling.
    That makes two products for each token into two for each image.
    """

    def __init__(self, weights: Weights, network: Network, engine: Engine) -> None:
        by_head = (3, network.heads, -1)
        qkv_weight = engine.constant(input_projection(weights / "attention", "weight"))
        qkv_bias = engine.constant(input_projection(weights / "attention", "bias"))
        query_weight, key_weight, self._value_weight = qkv_weight.unflatten(0, by_head)
        query_bias, _, self._value_bias = qkv_bias.unflatten(0, by_head)  # the keys' bias cancels in the softmax

        probe = engine.constant(weights["probe"]).flatten()
        query = query_weight @ probe + query_bias  # [heads, width / heads]
        self._scorer = torch.einsum("hd,hdw->wh", query, key_weight) / math.sqrt(query.shape[1])  # [width, heads]
        self._project = engine.linear(*weights.pair("attention.out_proj"))
        self._feed_forward = feed_forward(weights, "layernorm", network, engine)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Pools [batch, tokens, width] into [batch, dim]. `bias` [batch, tokens] is added to the logits."""
        scores = x @ self._scorer  # [batch, tokens, heads]
        if bias is not None:
            scores += bias[..., None]
        return self._finish(scores.softmax(1).mT @ x)

    def within(self, x: Tensor, members: Tensor) -> Tensor:
        """Pools each region's `members` [batch, regions, tokens] by themselves, into [batch, regions, dim]."""
        batch, regions, _ = members.shape
        width, heads = self._scorer.shape
        scores = REGION_LOGIT_SCALE * (x @ self._scorer).mT[:, None]  # [batch, 1, heads, tokens]
        mask = members.log()[:, :, None]  # [batch, regions, 1, tokens], of 0 and -inf
        attention = (scores + mask).softmax(-1).flatten(1, 2)  # [batch, regions * heads, tokens]
        pooled = (attention @ x).reshape(-1, heads, width)
        return self._finish(pooled).reshape(batch, regions, -1)

    def _finish(self, pooled: Tensor) -> Tensor:
        """Turns each head's weighted mean of the tokens [batch, heads, width] into vectors [batch, dim]."""
        values = torch.einsum("bhw,hdw->bhd", pooled, self._value_weight) + self._value_bias
        vectors: Tensor = self._feed_forward(self._project(values.flatten(1)))
        return vectors


def input_projection(attention: Weights, kind: str) -> Tensor:
    """Returns the head's "weight" or "bias" for queries, keys and values together. timm keeps the queries' apart."""
    if f"q.{kind}" in attention:
        return torch.cat([attention[f"q.{kind}"], attention[f"kv.{kind}"]])
    return torch.as_tensor(attention[f"in_proj_{kind}"])
