"""What training minimises, and what validation reports."""

import torch
import torch.nn.functional as F
from torch import Tensor

QUERIES_AT_ONCE = 1024


def clip_loss(images: Tensor, texts: Tensor, logit_scale: Tensor, image_ids: Tensor) -> Tensor:
    """Cross-entropy in both directions over the batch's cosines. Row n of `images` and of `texts` are a pair.

    Where an image is in the batch twice, with two of its captions, neither pair is a negative for the other.
    """
    logits = logit_scale.exp() * F.normalize(images, dim=1) @ F.normalize(texts, dim=1).T
    pairs = torch.arange(len(logits), device=logits.device)
    siblings = (image_ids[:, None] == image_ids) & (pairs[:, None] != pairs)
    logits = logits.masked_fill(siblings, -torch.inf)
    return (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2


def recall(queries: Tensor, query_ids: Tensor, candidates: Tensor, candidate_ids: Tensor) -> tuple[float, float]:
    """The share of queries with a candidate of their own id in first place, and among the first five."""
    candidates = F.normalize(candidates, dim=1)
    nearest = [(block @ candidates.T).topk(min(5, len(candidates))).indices for block in queries.split(QUERIES_AT_ONCE)]
    hits = candidate_ids[torch.cat(nearest)] == query_ids[:, None]  # [queries, 5]
    return float(hits[:, 0].float().mean()), float(hits.any(1).float().mean())
