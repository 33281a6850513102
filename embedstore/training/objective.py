"""Computes the loss that training minimises, and the recall that validation reports."""

import torch
import torch.nn.functional as F
from torch import Tensor

# The queries that are scored at a time, which limits the size of the matrix of scores.
QUERY_BLOCK_SIZE = 1024


def clip_loss(images: Tensor, texts: Tensor, logit_scale: Tensor, image_ids: Tensor) -> Tensor:
    """Returns the cross-entropy of a batch's cosines, averaged over both directions: image to text and text to image.

    `images` and `texts` are [pairs, dim], and row n of each belongs to pair n. If an image is in the batch twice, with
    two of its captions, neither pair is a negative for the other.
    """
    logits = logit_scale.exp() * F.normalize(images, dim=1) @ F.normalize(texts, dim=1).T  # [pairs, pairs]
    targets = torch.arange(len(logits), device=logits.device)
    is_same_image = image_ids[:, None] == image_ids
    is_other_pair = targets[:, None] != targets
    logits = logits.masked_fill(is_same_image & is_other_pair, -torch.inf)
    image_to_text = F.cross_entropy(logits, targets)
    text_to_image = F.cross_entropy(logits.T, targets)
    return (image_to_text + text_to_image) / 2


def recall(queries: Tensor, query_ids: Tensor, candidates: Tensor, candidate_ids: Tensor) -> tuple[float, float]:
    """Returns recall@1 and recall@5: the share of queries whose nearest candidates include one with the same id."""
    candidates = F.normalize(candidates, dim=1)
    top_k = min(5, len(candidates))
    nearest = [(block @ candidates.T).topk(top_k).indices for block in queries.split(QUERY_BLOCK_SIZE)]
    hits = candidate_ids[torch.cat(nearest)] == query_ids[:, None]  # [queries, top_k]
    recall_at_1 = hits[:, 0].float().mean()
    recall_at_5 = hits.any(dim=1).float().mean()
    return float(recall_at_1), float(recall_at_5)
