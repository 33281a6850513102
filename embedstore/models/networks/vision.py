"""The image tower of CLIP, SigLIP and SigLIP 2, run straight from a checkpoint's tensors.

Owning the forward pass is what allows packed weights, token merging, and a start without importing transformers.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from embedstore.images.preprocess import Preprocess
from embedstore.models.engine import Engine
from embedstore.models.family import Checkpoint, ImageTower, Network
from embedstore.models.networks.merging import TokenMerger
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


def vision_tower(checkpoint: Checkpoint, network: Network, engine: Engine) -> ImageTower:
    weights = engine.load(checkpoint.weights).renamed(network.renames)
    tower = ClipVision if network.kind == "clip" else SiglipVision
    return tower(weights, checkpoint, network, engine)


class ClipVision:
    def __init__(self, root: Weights, checkpoint: Checkpoint, network: Network, engine: Engine) -> None:
        weights = root / "vision_model"
        self._pooling = network.pooling
        self._patches = Patches(weights / "embeddings", checkpoint.preprocess, engine)
        self._class_token = engine.constant(weights["embeddings.class_embedding"]).flatten()
        self._positions = engine.constant(weights["embeddings.position_embedding.weight"]).squeeze(0)
        has_norm_in = "pre_layrnorm.weight" in weights  # sic
        self._norm_in = engine.norm(*weights.pair("pre_layrnorm"), network.epsilon) if has_norm_in else None
        self._transformer = Transformer(weights / "encoder", network, engine)
        self._norm_out = engine.norm(*weights.pair("post_layernorm"), network.epsilon)
        self._project = engine.exact.linear(*root.pair("visual_projection"))

    def __call__(self, pixels: Tensor, fast: bool = False) -> Tensor:
        class_tokens = self._class_token.expand(len(pixels), 1, -1)
        x = torch.cat([class_tokens, self._patches(pixels)], 1) + self._positions
        if self._norm_in:
            x = self._norm_in(x)
        merger = TokenMerger(x.shape[1], self._transformer.depth) if fast else None
        if self._pooling == "first":
            pooled = self._norm_out(self._transformer(x, only=0, merger=merger))
        elif self._pooling == "mean, then norm":
            pooled = self._norm_out(_mean_of_patches(self._transformer(x, merger=merger), merger))
        else:
            pooled = _mean_of_patches(self._norm_out(self._transformer(x, merger=merger)), merger)
        return self._project(pooled)


def _mean_of_patches(x: Tensor, merger: TokenMerger | None) -> Tensor:
    """[batch, tokens, width] -> [batch, width], without the class token."""
    if merger is None or merger.sizes is None:
        return x[:, 1:].mean(1)
    shares = merger.sizes[:, 1:] / merger.sizes[:, 1:].sum(1, keepdim=True)
    return (x[:, 1:] * shares[..., None]).sum(1)


class SiglipVision:
    def __init__(self, root: Weights, checkpoint: Checkpoint, network: Network, engine: Engine) -> None:
        weights = root / "vision_model"
        self._patches = Patches(weights / "embeddings", checkpoint.preprocess, engine)
        self._positions = engine.constant(weights["embeddings.position_embedding.weight"]).squeeze(0)
        self._transformer = Transformer(weights / "encoder", network, engine)
        self._norm = engine.norm(*weights.pair("post_layernorm"), network.epsilon)
        self._pool = AttentionPool(weights / "head", network, engine.exact)
        value_weight = _input_projection(weights / "head.attention", "weight").chunk(3)[2]
        self._values = engine.linear(value_weight, None) if checkpoint.regions else None

    def __call__(self, pixels: Tensor, fast: bool = False) -> Tensor:
        x = self._patches(pixels).add_(self._positions_for(*pixels.shape[1:3]))
        merger = TokenMerger(x.shape[1], self._transformer.depth) if fast else None
        x = self._norm(self._transformer(x, merger=merger)).float()
        whole = self._pool(x, merger.attention_bias() if merger else None)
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

    def __init__(self, weights: Weights, network: Network, engine: Engine) -> None:
        by_head = (3, network.heads, -1)
        q, k, self._v = engine.constant(_input_projection(weights / "attention", "weight")).unflatten(0, by_head)
        q_bias, _, self._v_bias = engine.constant(_input_projection(weights / "attention", "bias")).unflatten(
            0, by_head
        )
        query = q @ engine.constant(weights["probe"]).flatten() + q_bias  # [heads, width / heads]
        self._scorer = torch.einsum("hd,hdw->wh", query, k) / math.sqrt(query.shape[1])
        self._project = engine.linear(*weights.pair("attention.out_proj"))
        self._feed_forward = feed_forward(weights, "layernorm", network, engine)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        scores = x @ self._scorer  # [batch, tokens, heads]
        if bias is not None:
            scores += bias[..., None]
        return self._head(scores.softmax(1).mT @ x)

    def within(self, x: Tensor, members: Tensor) -> Tensor:
        """[batch, regions, dim], with the attention limited to each region's `members` [batch, regions, tokens]."""
        scores = FLATTER * (x @ self._scorer).mT[:, None] + members.log()[:, :, None]
        pooled = (scores.softmax(-1).flatten(1, 2) @ x).reshape(-1, *self._scorer.T.shape)
        return self._head(pooled).reshape(*members.shape[:2], -1)

    def _head(self, pooled: Tensor) -> Tensor:
        """From [batch, heads, width]."""
        values = torch.einsum("bhw,hdw->bhd", pooled, self._v) + self._v_bias
        vectors: Tensor = self._feed_forward(self._project(values.flatten(1)))
        return vectors


def _input_projection(attention: Weights, kind: str) -> Tensor:
    """The head's "weight" or "bias" for queries, keys and values together. timm keeps the queries' apart."""
    if f"q.{kind}" in attention:
        return torch.cat([attention[f"q.{kind}"], attention[f"kv.{kind}"]])
    return torch.as_tensor(attention[f"in_proj_{kind}"])
