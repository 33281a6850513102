"""Token merging (Bolya et al., 2023), which `--fast` does on every device: alike patches go on as one token."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Merging early costs far more accuracy for the time that it saves, so the first blocks see every patch.
# The two figures were chosen on one photo each of 500 ImageNet classes.
UNTOUCHED_DEPTH = 5 / 12
TOKENS_LEFT = 0.25


class TokenMerger:
    """Merges the tokens of one batch, block by block, and keeps count of the patches that each token stands for."""

    def __init__(self, tokens: int, depth: int) -> None:
        self.sizes: Tensor | None = None  # [batch, tokens]
        self._merges = schedule(tokens, depth)

    def attention_bias(self) -> Tensor | None:
        """A token that stands for n patches draws the attention that those n would have drawn."""
        return None if self.sizes is None else self.sizes.log()

    def merge(self, x: Tensor, keys: Tensor, block: int) -> Tensor:
        if self._merges[block]:
            x, self.sizes = merge_tokens(x, self.sizes, keys.mean(2), self._merges[block])
        return x


def schedule(tokens: int, depth: int) -> list[int]:
    """How many tokens each block merges away: none at first, then the same share in every block but the last."""
    first = round(UNTOUCHED_DEPTH * depth)
    share = 1 - TOKENS_LEFT ** (1 / max(1, depth - 1 - first))
    merges = [0] * depth
    for block in range(first, depth - 1):
        merges[block] = min(round(share * tokens), (tokens - 1) // 2)
        tokens -= merges[block]
    return merges


def merge_tokens(x: Tensor, sizes: Tensor | None, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Fold `count` odd tokens into the even tokens that they most resemble. Token 0 stays first.

    x [batch, tokens, width], sizes [batch, tokens] and keys [batch, tokens, any] -> x and sizes, `count` tokens fewer.
    """
    sizes = x.new_ones(x.shape[:2]) if sizes is None else sizes
    keys = F.normalize(keys.float(), dim=-1)
    likeness = keys[:, 1::2] @ keys[:, ::2].transpose(1, 2)  # [batch, odd, even]
    likeness[:, :, 0] = -torch.inf  # CLIP's class token takes in nothing
    best, partner = likeness.max(-1)
    order = best.argsort(dim=-1, descending=True, stable=True)
    leaving, staying = order[:, :count], order[:, count:]

    # From here on the batch is one long list of tokens, since copying whole rows is much faster than `gather`.
    batch, tokens, width = x.shape
    image = torch.arange(batch, device=x.device)[:, None]
    even = torch.arange(0, tokens, 2, device=x.device).expand(batch, -1)
    kept = (torch.cat([even, 2 * staying + 1], 1) + image * tokens).flatten()
    source = (2 * leaving + 1 + image * tokens).flatten()
    target = (partner.gather(1, leaving) + image * (tokens - count)).flatten()

    x, sizes = x.flatten(0, 1), sizes.flatten()
    merged, merged_sizes = x.index_select(0, kept), sizes[kept].index_add_(0, target, sizes[source])
    share = sizes[source] / merged_sizes[target]
    merged.index_add_(0, target, (x[source] - merged[target]) * share[:, None])  # the mean, weighted by size
    return merged.view(batch, -1, width), merged_sizes.view(batch, -1)
