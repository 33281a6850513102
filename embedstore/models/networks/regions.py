"""An image's patches in a few clusters of like content, each of which SigLIP's head can then pool by itself."""

import torch
import torch.nn.functional as F
from torch import Tensor

from embedstore.formats.store.regions import COUNT

ROUNDS = 3
STRAYS = 0.1  # the share of a cluster's patches that may lie beyond each edge of its box


def clusters(values: Tensor) -> Tensor:
    """[batch, patches, width] -> [batch, COUNT, patches] of 0 and 1, by k-means. An empty one gets every patch."""
    values = F.normalize(values - values.mean(1, keepdim=True), dim=-1)
    patches = values.shape[1]
    centres = values[:, torch.linspace(0.077 * patches, 0.92 * patches, COUNT, device=values.device).long()]
    numbers = torch.arange(COUNT, device=values.device)[:, None]
    for turn in range(ROUNDS):
        nearness = centres @ values.mT - centres.square().sum(-1, keepdim=True) / 2
        members = (nearness.argmax(1, keepdim=True) == numbers).float()
        if turn < ROUNDS - 1:
            centres = members @ values / members.sum(-1, keepdim=True).clamp(min=1)
    return members + (members.sum(-1, keepdim=True) == 0)


def boxes(members: Tensor, grid: tuple[int, int]) -> Tensor:
    """[batch, COUNT, 4]: left, top, right and bottom, from 0 to 1."""
    shares = (members / members.sum(-1, keepdim=True)).unflatten(-1, grid)
    across, down = shares.sum(-2).cumsum(-1), shares.sum(-1).cumsum(-1)
    starts = [(each <= STRAYS).float().mean(-1) for each in (across, down)]
    ends = [((each < 1 - STRAYS).sum(-1) + 1) / each.shape[-1] for each in (across, down)]
    return torch.stack(starts + ends, -1)
