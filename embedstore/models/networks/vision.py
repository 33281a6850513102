"""The image tower of CLIP, SigLIP and SigLIP 2, run straight from transformers' checkpoint files.

Owning the forward pass is what allows packed weights, token merging, and a start without importing transformers.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from embedstore.images.preprocess import Preprocess
from embedstore.models.engine import Engine
from embedstore.models.family import Checkpoint
from embedstore.models.networks.regions import boxes, clusters
from embedstore.models.networks.transformer import Transformer, feed_forward
from embedstore.models.networks.weights import Weights

FLATTER = 0.5  # a region's attention, so that more of its patches count
IN_CACHE = 4  # images whose pixels, as floats, a CPU's cache has room for


class Normalise:
    """uint8 pixels [batch, height, width, 3] -> float32, for the networks that other libraries run."""

    def __init__(self, preprocess: Preprocess, device: torch.device) -> None:
        mean, std = torch.tensor(preprocess.mean), torch.tensor(preprocess.std)
        self._gain, self._offset = (1 / (255 * std)).to(device), (-mean / std).to(device)

    def __call__(self, pixels: Tensor) -> Tensor:
        return torch.addcmul(self._offset, pixels, self._gain)


class Patches:
    """uint8 pixels [batch, height, width, 3] -> tokens [batch, patches, width], without their positions."""

    def __init__(self, weights: Weights, preprocess: Preprocess, engine: Engine) -> None:
        weight, bias = weights.pair("patch_embedding")
        if weight.ndim == 4:  # a convolution whose stride is its size is a linear layer over patches
            weight = weight.permute(0, 2, 3, 1).flatten(1)
        self.side = math.isqrt(weight.shape[1] // 3)
        # The layer's weights do the normalising. In float16 they would become too small, so there the pixels are
        # first brought to between -1 and 1, which is exact.
        self._dtype = engine.stream_dtype
        unit, zero = (128, 128) if self._dtype == torch.float16 else (1, 0)
        mean, std = (torch.tensor(each).repeat(self.side**2) for each in (preprocess.mean, preprocess.std))
        offset = F.linear((zero / 255 - mean) / std, weight.float(), None if bias is None else bias.float())
        self._embed = Engine(engine.device, self._dtype, engine.packed).linear(weight * (unit / 255 / std), offset)

    def __call__(self, pixels: Tensor) -> Tensor:
        if pixels.is_cpu and len(pixels) > IN_CACHE:
            return torch.cat([self(few) for few in pixels.split(IN_CACHE)])
        patches = pixels.unfold(1, self.side, self.side).unfold(2, self.side, self.side)  # [batch, y, x, 3, side, side]
        values = patches.permute(0, 1, 2, 4, 5, 3).flatten(3).flatten(1, 2).to(self._dtype)
        return self._embed(values.div_(128).sub_(1) if self._dtype == torch.float16 else values)


class ClipVision:
    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        root, settings = Weights.open(checkpoint.weights), checkpoint.settings["vision"]
        weights = root / "vision_model"
        self._patches = Patches(weights / "embeddings", checkpoint.preprocess, engine)
        self._first = engine.constant(weights["embeddings.class_embedding"])
        self._positions = engine.constant(weights["embeddings.position_embedding.weight"])
        self._norm_in = engine.norm(*weights.pair("pre_layrnorm"), settings["epsilon"])  # sic
        self._transformer = Transformer(weights / "encoder", settings, engine)
        self._norm_out = engine.norm(*weights.pair("post_layernorm"), settings["epsilon"])
        self._project = engine.exact.linear(*root.pair("visual_projection"))

    def __call__(self, pixels: Tensor, fast: bool = False) -> Tensor:
        x = torch.cat([self._first.expand(len(pixels), 1, -1), self._patches(pixels)], 1) + self._positions
        first = torch.zeros(len(x), dtype=torch.long, device=x.device)
        x, _ = self._transformer(self._norm_in(x), only=first, merge=fast)
        return self._project(self._norm_out(x))


class SiglipVision:
    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        weights, settings = Weights.open(checkpoint.weights) / "vision_model", checkpoint.settings["vision"]
        self._patches = Patches(weights / "embeddings", checkpoint.preprocess, engine)
        self._positions = engine.constant(weights["embeddings.position_embedding.weight"])
        self._transformer = Transformer(weights / "encoder", settings, engine)
        self._norm = engine.norm(*weights.pair("post_layernorm"), settings["epsilon"])
        self._pool = AttentionPool(weights / "head", settings, engine.exact)
        values = weights["head.attention.in_proj_weight"].chunk(3)[2]
        self._values = engine.linear(values, None) if checkpoint.regions else None

    def __call__(self, pixels: Tensor, fast: bool = False) -> Tensor:
        x = self._patches(pixels).add_(self._positions_for(*pixels.shape[1:3]))
        x, sizes = self._transformer(x, merge=fast)
        whole = self._pool(x := self._norm(x).float(), sizes)
        if not self._values:
            return whole
        members = clusters(self._values(x).float())
        places = boxes(members, (pixels.shape[1] // self._patches.side, pixels.shape[2] // self._patches.side))
        return torch.cat([whole, torch.cat([self._pool.within(x, members), places], -1).flatten(1)], 1)

    def _positions_for(self, height: int, width: int) -> Tensor:
        """NaFlex models stretch their square of positions over each picture's own grid."""
        side, grid = math.isqrt(len(self._positions)), (height // self._patches.side, width // self._patches.side)
        if grid == (side, side):
            return self._positions
        square = self._positions.T.reshape(1, -1, side, side).float()
        return F.interpolate(square, grid, mode="bilinear", antialias=True).flatten(2)[0].T


class AttentionPool:
    """SigLIP's head: one learned query attends to all tokens.

    The query is constant, so it is folded into the key projection, and values are projected after pooling.
    That makes two products for each token into two for each image.
    """

    def __init__(self, weights: Weights, settings: dict[str, Any], engine: Engine) -> None:
        heads = settings["heads"]
        q, k, self._v = engine.constant(weights["attention.in_proj_weight"]).unflatten(0, (3, heads, -1))
        q_bias, _, self._v_bias = engine.constant(weights["attention.in_proj_bias"]).unflatten(0, (3, heads, -1))
        query = q @ engine.constant(weights["probe"]).flatten() + q_bias  # [heads, width / heads]
        self._scorer = torch.einsum("hd,hdw->wh", query, k) / math.sqrt(query.shape[1])
        self._project = engine.linear(*weights.pair("attention.out_proj"))
        self._feed_forward = feed_forward(weights, "layernorm", settings, engine, engine)

    def __call__(self, x: Tensor, sizes: Tensor | None) -> Tensor:
        scores = x @ self._scorer  # [batch, tokens, heads]
        if sizes is not None:
            scores += sizes.log()[..., None]
        return self._head(scores.softmax(1).mT @ x)

    def within(self, x: Tensor, members: Tensor) -> Tensor:
        """[batch, regions, dim], with the attention limited to each region's `members` [batch, regions, tokens]."""
        scores = FLATTER * (x @ self._scorer).mT[:, None] + members.log()[:, :, None]
        pooled = (scores.softmax(-1).flatten(1, 2) @ x).reshape(-1, *self._scorer.T.shape)
        return self._head(pooled).reshape(*members.shape[:2], -1)

    def _head(self, pooled: Tensor) -> Tensor:
        """From [batch, heads, width]."""
        values = torch.einsum("bhw,hdw->bhd", pooled, self._v) + self._v_bias
        return self._feed_forward(self._project(values.flatten(1)))
