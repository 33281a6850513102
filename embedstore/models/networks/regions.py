"""Groups an image's patches into a few clusters of similar content, which SigLIP's head then pools one by one."""

import torch
import torch.nn.functional as F
from torch import Tensor

from embedstore.formats.store.regions import COUNT

KMEANS_ROUNDS = 3
STRAY_SHARE = 0.1  # of a cluster's patches, which may lie beyond each edge of its box


def clusters(values: Tensor) -> Tensor:
    """Clusters [batch, patches, width] by k-means, and returns the memberships [batch, COUNT, patches] as 0 and 1.

    A cluster that ends up empty gets every patch.
    """
    values = F.normalize(values - values.mean(1, keepdim=True), dim=-1)
    patches = values.shape[1]
    seeds = torch.linspace(0.077 * patches, 0.92 * patches, COUNT, device=values.device).long()  # spread evenly
    centres = values[:, seeds]
    cluster_ids = torch.arange(COUNT, device=values.device)[:, None]
    for iteration in range(KMEANS_ROUNDS):
        # This is highest for the centre at the least Euclidean distance.
        closeness = centres @ values.mT - centres.square().sum(-1, keepdim=True) / 2
        members = (closeness.argmax(1, keepdim=True) == cluster_ids).float()
        if iteration < KMEANS_ROUNDS - 1:
            centres = members @ values / members.sum(-1, keepdim=True).clamp(min=1)
    is_empty = members.sum(-1, keepdim=True) == 0
    return members + is_empty


def boxes(members: Tensor, grid: tuple[int, int]) -> Tensor:
    """Returns each cluster's box [batch, COUNT, 4]: left, top, right and bottom, from 0 to 1."""
    shares = (members / members.sum(-1, keepdim=True)).unflatten(-1, grid)  # [batch, COUNT, rows, columns]
    left, right = _extent(shares.sum(-2))
    top, bottom = _extent(shares.sum(-1))
    return torch.stack([left, top, right, bottom], -1)


def _extent(shares: Tensor) -> tuple[Tensor, Tensor]:
    """Returns where a cluster starts and ends along one axis, given its share of patches at each place on it."""
    cumulative = shares.cumsum(-1)
    start = (cumulative <= STRAY_SHARE).float().mean(-1)
    end = ((cumulative < 1 - STRAY_SHARE).sum(-1) + 1) / cumulative.shape[-1]
    return start, end
