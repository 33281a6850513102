"""Runs the image tower of CLIP, SigLIP and SigLIP 2, straight from a checkpoint's tensors.

Owning the forward pass is what allows packed weights, token merging, and a start without importing transformers.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from embedstore.formats.store.extras import LAYERS, REGIONS
from embedstore.images.preprocess import Preprocess
from embedstore.models.engine import Engine
from embedstore.models.family import Checkpoint, ImageTower, Network
from embedstore.models.networks.attention_pool import AttentionPool, input_projection
from embedstore.models.networks.merging import TokenMerger
from embedstore.models.networks.regions import boxes, clusters
from embedstore.models.networks.transformer import Transformer
from embedstore.models.networks.weights import Weights

MAX_CACHED_IMAGES = 4  # images whose pixels, as floats, a CPU's cache has room for


class Normalise:
    """Turns uint8 pixels [batch, height, width, 3] into float32, for the networks that other libraries run."""

    def __init__(self, preprocess: Preprocess, device: torch.device) -> None:
        mean = torch.tensor(preprocess.mean)
        std = torch.tensor(preprocess.std)
        self._gain = (1 / (255 * std)).to(device)
        self._offset = (-mean / std).to(device)

    def __call__(self, pixels: Tensor) -> Tensor:
        return torch.addcmul(self._offset, pixels, self._gain)


class PatchEmbedding:
    """Turns uint8 pixels [batch, height, width, 3] into tokens [batch, patches, width], without their positions."""

    def __init__(self, weights: Weights, preprocess: Preprocess, engine: Engine) -> None:
        weight, bias = weights.pair("patch_embedding")
        if weight.ndim == 4:  # a convolution whose stride is its size is a linear layer over patches
            weight = weight.permute(0, 2, 3, 1).flatten(1)
        self.side = math.isqrt(weight.shape[1] // 3)
        # The layer's weights do the normalising. In float16 they would become too small, so there the pixels are
        # first brought to between -1 and 1, which is exact.
        self._dtype = engine.stream_dtype
        if self._dtype == torch.float16:
            pixel_scale = 128  # a pixel is input * pixel_scale + pixel_shift
            pixel_shift = 128
        else:
            pixel_scale = 1
            pixel_shift = 0
        mean = torch.tensor(preprocess.mean).repeat(self.side**2)
        std = torch.tensor(preprocess.std).repeat(self.side**2)
        float_bias = None if bias is None else bias.float()
        folded_bias = F.linear((pixel_shift / 255 - mean) / std, weight.float(), float_bias)
        folded_weight = weight * (pixel_scale / 255 / std)
        self._embed = Engine(engine.device, self._dtype, engine.packed).linear(folded_weight, folded_bias)

    def __call__(self, pixels: Tensor) -> Tensor:
        if pixels.is_cpu and len(pixels) > MAX_CACHED_IMAGES:
            return torch.cat([self(chunk) for chunk in pixels.split(MAX_CACHED_IMAGES)])
        patches = pixels.unfold(1, self.side, self.side).unfold(2, self.side, self.side)  # [batch, y, x, 3, side, side]
        patches = patches.permute(0, 1, 2, 4, 5, 3)  # [batch, y, x, side, side, 3]
        values = patches.flatten(3).flatten(1, 2).to(self._dtype)
        if self._dtype == torch.float16:
            values.div_(128).sub_(1)
        return self._embed(values)


def vision_tower(checkpoint: Checkpoint, network: Network, engine: Engine) -> ImageTower:
    """Loads a checkpoint's image tower onto an engine."""
    weights = engine.load(checkpoint.weights).renamed(network.renames)
    tower_class = ClipVision if network.kind == "clip" else SiglipVision
    return tower_class(weights, checkpoint, network, engine)


class ClipVision:
    """Embeds images with a ViT that has a class token and a linear projection. It is an `ImageTower`."""

    def __init__(self, root: Weights, checkpoint: Checkpoint, network: Network, engine: Engine) -> None:
        weights = root / "vision_model"
        self._pooling = network.pooling
        self._patches = PatchEmbedding(weights / "embeddings", checkpoint.preprocess, engine)
        self._class_token = engine.constant(weights["embeddings.class_embedding"]).flatten()
        self._positions = engine.constant(weights["embeddings.position_embedding.weight"]).squeeze(0)
        has_norm_in = "pre_layrnorm.weight" in weights  # transformers' spelling
        self._norm_in = engine.norm(*weights.pair("pre_layrnorm"), network.epsilon) if has_norm_in else None
        self._transformer = Transformer(weights / "encoder", network, engine)
        self._norm_out = engine.norm(*weights.pair("post_layernorm"), network.epsilon)
        self._project = engine.exact.linear(*root.pair("visual_projection"))
        self._gives_layers = LAYERS in checkpoint.extras

    def __call__(self, pixels: Tensor, fast: bool = False) -> Tensor:
        class_tokens = self._class_token.expand(len(pixels), 1, -1)
        x = torch.cat([class_tokens, self._patches(pixels)], 1) + self._positions
        if self._norm_in:
            x = self._norm_in(x)
        merger = TokenMerger(x.shape[1], self._transformer.depth) if fast else None
        middle = self._transformer.middle
        x = self._transformer(x, merger=merger, stop=middle)
        layers = [_layer_vectors(x, merger)] if self._gives_layers else []
        if self._pooling == "first":
            pooled = self._norm_out(self._transformer(x, output_token=0, merger=merger, start=middle))
        elif self._pooling == "mean, then norm":
            x = self._transformer(x, merger=merger, start=middle)
            pooled = self._norm_out(_mean_of_tokens(x, merger, first=1))
        else:
            x = self._transformer(x, merger=merger, start=middle)
            pooled = _mean_of_tokens(self._norm_out(x), merger, first=1)
        return torch.cat([self._project(pooled), *layers], 1)


def _layer_vectors(x: Tensor, merger: TokenMerger | None) -> Tensor:
    """Normalises each token of [batch, tokens, width], with no learned scale or shift, and averages them in float32."""
    return _mean_of_tokens(F.layer_norm(x, x.shape[-1:]), merger, dtype=torch.float32)


def _mean_of_tokens(x: Tensor, merger: TokenMerger | None, first: int = 0, dtype: torch.dtype | None = None) -> Tensor:
    """Averages [batch, tokens, width] from the token `first` on. A merged token counts once for each of its patches."""
    x = x[:, first:]
    if merger is None or merger.sizes is None:
        return x.mean(1, dtype=dtype)
    sizes = merger.sizes[:, first:]
    shares = sizes / sizes.sum(1, keepdim=True)
    return (x * shares[..., None]).sum(1, dtype=dtype)


class SiglipVision:
    """Embeds images with a ViT that pools by attention. It is an `ImageTower`."""

    def __init__(self, root: Weights, checkpoint: Checkpoint, network: Network, engine: Engine) -> None:
        weights = root / "vision_model"
        self._patches = PatchEmbedding(weights / "embeddings", checkpoint.preprocess, engine)
        self._positions = engine.constant(weights["embeddings.position_embedding.weight"]).squeeze(0)
        self._transformer = Transformer(weights / "encoder", network, engine)
        self._norm = engine.norm(*weights.pair("post_layernorm"), network.epsilon)
        self._pool = AttentionPool(weights / "head", network, engine.exact)
        value_weight = input_projection(weights / "head.attention", "weight").chunk(3)[2]
        self._values = engine.linear(value_weight, None) if REGIONS in checkpoint.extras else None
        self._gives_layers = LAYERS in checkpoint.extras

    def __call__(self, pixels: Tensor, fast: bool = False) -> Tensor:
        grid = (pixels.shape[1] // self._patches.side, pixels.shape[2] // self._patches.side)
        x = self._patches(pixels).add_(self._positions_for(grid))
        merger = TokenMerger(x.shape[1], self._transformer.depth) if fast else None
        middle = self._transformer.middle
        x = self._transformer(x, merger=merger, stop=middle)
        layers = [_layer_vectors(x, merger)] if self._gives_layers else []
        x = self._norm(self._transformer(x, merger=merger, start=middle)).float()
        vectors = self._pool(x, merger.attention_bias() if merger else None)
        if not self._values:
            return torch.cat([vectors, *layers], 1)

        members = clusters(self._values(x).float())
        region_boxes = boxes(members, grid)
        region_vectors = self._pool.within(x, members)
        regions = torch.cat([region_vectors, region_boxes], -1)  # [batch, regions, dim + 4]
        return torch.cat([vectors, regions.flatten(1), *layers], 1)

    def _positions_for(self, grid: tuple[int, int]) -> Tensor:
        """Returns the position embeddings [patches, width]. NaFlex stretches its square of them over each grid."""
        side = math.isqrt(len(self._positions))
        if grid == (side, side):
            return self._positions
        square = self._positions.T.reshape(1, -1, side, side).float()
        stretched = F.interpolate(square, grid, mode="bilinear", antialias=True)  # [1, width, rows, columns]
        return stretched.flatten(2)[0].T
