"""Merges similar patches into one token (Bolya et al., 2023), which `--fast` does on every device."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Merging early costs far more accuracy for the time that it saves, so the first blocks see every patch.
# The two figures were chosen on one photo each of 500 ImageNet classes.
UNTOUCHED_DEPTH = 5 / 12  # the share of the blocks that merge nothing
TOKENS_LEFT = 0.25  # the share of the tokens that reach the last block


class TokenMerger:
    """Merges the tokens of one batch, block by block, and keeps count of the patches that each token stands for."""

    def __init__(self, tokens: int, depth: int) -> None:
        self.sizes: Tensor | None = None  # [batch, tokens]
        self._merges = merge_schedule(tokens, depth)

    def attention_bias(self) -> Tensor | None:
        """Returns the bias by which a token that stands for n patches draws the attention of all n."""
        return None if self.sizes is None else self.sizes.log()

    def merge(self, x: Tensor, keys: Tensor, block: int) -> Tensor:
        """Merges as many tokens as this block should, judged by their keys [batch, tokens, heads, width]."""
        if self._merges[block]:
            x, self.sizes = merge_tokens(x, self.sizes, keys.mean(2), self._merges[block])
        return x


def merge_schedule(tokens: int, depth: int) -> list[int]:
    """Returns how many tokens each block merges away: none at first, then the same share in all but the last."""
    first_block = round(UNTOUCHED_DEPTH * depth)
    share = 1 - TOKENS_LEFT ** (1 / max(1, depth - 1 - first_block))
    merges = [0] * depth
    for block in range(first_block, depth - 1):
        merges[block] = min(round(share * tokens), (tokens - 1) // 2)
        tokens -= merges[block]
    return merges


def merge_tokens(x: Tensor, sizes: Tensor | None, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Merges `count` odd tokens into the even tokens that they most resemble. Token 0 stays first.

    x [batch, tokens, width], sizes [batch, tokens] and keys [batch, tokens, any] -> x and sizes, `count` tokens fewer.
    """
    if sizes is None:
        sizes = x.new_ones(x.shape[:2])
    keys = F.normalize(keys.float(), dim=-1)
    similarity = keys[:, 1::2] @ keys[:, ::2].transpose(1, 2)  # [batch, odd, even]
    similarity[:, :, 0] = -torch.inf  # nothing is merged into CLIP's class token
    best_similarity, best_even = similarity.max(-1)
    odd_by_similarity = best_similarity.argsort(dim=-1, descending=True, stable=True)
    merged_odd = odd_by_similarity[:, :count]
    kept_odd = odd_by_similarity[:, count:]

    # From here on the batch is one long list of tokens, since copying whole rows is much faster than `gather`.
    # In the result, each image has its even tokens first_block, and then the odd ones that are kept.
    batch, tokens, width = x.shape
    image = torch.arange(batch, device=x.device)[:, None]
    even = torch.arange(0, tokens, 2, device=x.device).expand(batch, -1)
    kept = (torch.cat([even, 2 * kept_odd + 1], 1) + image * tokens).flatten()  # rows of the input
    source = (2 * merged_odd + 1 + image * tokens).flatten()  # rows of the input
    target = (best_even.gather(1, merged_odd) + image * (tokens - count)).flatten()  # rows of the result

    x = x.flatten(0, 1)
    sizes = sizes.flatten()
    merged = x.index_select(0, kept)
    merged_sizes = sizes[kept].index_add_(0, target, sizes[source])
    share = sizes[source] / merged_sizes[target]
    merged.index_add_(0, target, (x[source] - merged[target]) * share[:, None])  # the mean, weighted by size
    return merged.view(batch, -1, width), merged_sizes.view(batch, -1)
