"""Supplies the backbones' output for each batch. It is computed afresh if they learn, and once if they are frozen."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from embedstore.images.preprocess import Pixels, Preprocess
from embedstore.models.engine import Engine
from embedstore.models.identity import RECIPE
from embedstore.models.networks.trained import DualEncoder
from embedstore.models.networks.vision import Normalise
from embedstore.storage.cache import Cache
from embedstore.training.pairs import Pairs, read_pixels
from embedstore.vectors import Indices

# The images or captions that a frozen backbone takes at a time.
FROZEN_BATCH_SIZE = 32

# The batches of images that are decoded ahead of the one that the model is working on.
PREFETCHED_BATCHES = 3


class Features(Protocol):
    """Yields a tensor of [batch, features] for each batch of row numbers."""

    def of_images(self, batches: Sequence[Indices]) -> Iterator[Tensor]:
        """Yields the features of batches of `Pairs.images`."""

    def of_captions(self, batches: Sequence[Indices]) -> Iterator[Tensor]:
        """Yields the features of batches of `Pairs.captions`."""


class LiveFeatures:
    """Runs the backbones on each batch when it is asked for."""

    def __init__(self, model: DualEncoder, pairs: Pairs, preprocess: Preprocess, engine: Engine) -> None:
        self.model = model
        self.pairs = pairs
        self.preprocess = preprocess
        self.engine = engine
        self._normalise = Normalise(preprocess, engine.device)

    def of_images(self, batches: Sequence[Indices]) -> Iterator[Tensor]:
        """Yields the features of a random crop of each image in training, and of the centre crop in validation."""
        preprocess = self.preprocess
        if self.model.training:
            # The larger square leaves room for the crop to move.
            preprocess = replace(preprocess, width=preprocess.edge, height=preprocess.edge)
        for batch in self._decode_ahead(batches, preprocess):
            pixels = torch.from_numpy(batch).to(self.engine.device)
            if self.model.training:
                pixels = _random_crops(pixels, self.preprocess.edge, self.preprocess.width)
            with self.engine.autocast():
                features = self.model.image.features(self._normalise(pixels))
            yield features

    def of_captions(self, batches: Sequence[Indices]) -> Iterator[Tensor]:
        for batch in batches:
            captions = [self.pairs.captions[row] for row in batch.tolist()]
            with self.engine.autocast():
                features = self.model.text.features(captions)
            yield features

    def _decode_ahead(self, batches: Sequence[Indices], preprocess: Preprocess) -> Iterator[Pixels]:
        """Yields the pixels of each batch, while threads decode the next batches."""
        pending: deque[Future[Pixels]] = deque()
        with ThreadPoolExecutor() as decoders, ThreadPoolExecutor(1) as batch_reader:
            for batch in batches:
                items = [self.pairs.images[row] for row in batch.tolist()]
                pending.append(batch_reader.submit(read_pixels, items, preprocess, decoders))
                if len(pending) > PREFETCHED_BATCHES:
                    yield pending.popleft().result()
            for future in pending:
                yield future.result()


class FrozenFeatures:
    """Computes all the features once, and then looks each batch up.

    They are cached on disk too, so that another seed, or a resumed run, goes straight to training the projections.
    """

    def __init__(self, live: LiveFeatures, progress: Callable[[int, int], None] | None) -> None:
        self._engine = live.engine
        self._progress = progress
        self._done = 0
        self._total = len(live.pairs.images) + len(live.pairs.captions)

        model = live.model.eval()
        recipe = f"{RECIPE} {live.engine} {live.preprocess}"
        image_cache = _cache_for(model.image.backbone, recipe)
        self._image_features = self._load_or_compute(image_cache, live.pairs.content_hashes, live.of_images)
        caption_cache = _cache_for(model.text.backbone, recipe)
        self._caption_features = self._load_or_compute(caption_cache, live.pairs.captions, live.of_captions)

    def of_images(self, batches: Sequence[Indices]) -> Iterator[Tensor]:
        return (self._image_features[batch] for batch in batches)

    def of_captions(self, batches: Sequence[Indices]) -> Iterator[Tensor]:
        return (self._caption_features[batch] for batch in batches)

    @torch.no_grad()
    def _load_or_compute(
        self, cache: Cache, keys: list[str], compute: Callable[[Sequence[Indices]], Iterator[Tensor]]
    ) -> Tensor:
        """Returns [keys, features]. Those that the cache lacks are computed, and added to it batch by batch."""
        features_by_key = cache.get(set(keys))
        # A caption that occurs several times is computed once. Sorting by length keeps the padding of a batch short.
        row_by_missing_key = {key: row for row, key in enumerate(keys) if key not in features_by_key}
        missing_rows = sorted(row_by_missing_key.values(), key=lambda row: len(keys[row]))
        starts = range(0, len(missing_rows), FROZEN_BATCH_SIZE)
        batches = [np.array(missing_rows[start : start + FROZEN_BATCH_SIZE]) for start in starts]

        self._done += len(keys) - len(missing_rows)
        for batch, features in zip(batches, compute(batches), strict=True):
            vectors = features.cpu().numpy()
            computed = {keys[row]: vector.tobytes() for row, vector in zip(batch.tolist(), vectors, strict=True)}
            cache.put(computed)
            features_by_key.update(computed)
            self._done += len(batch)
            if self._progress:
                self._progress(self._done, self._total)

        matrix = np.stack([np.frombuffer(features_by_key[key], np.float32) for key in keys])
        return torch.from_numpy(matrix).to(self._engine.device)


def _random_crops(pixels: Tensor, edge: int, size: int) -> Tensor:
    """Cuts a square from a random place in each image: [images, edge, edge, 3] -> [images, size, size, 3]."""
    corners = torch.randint(edge - size + 1, (len(pixels), 2)).tolist()
    crops = []
    for image, (top, left) in zip(pixels, corners, strict=True):
        crops.append(image[top : top + size, left : left + size])
    return torch.stack(crops)


def _cache_for(backbone: nn.Module, recipe: str) -> Cache:
    """Returns the cache that belongs to these exact weights and this way of running them."""
    digest = hashlib.sha256(recipe.encode())
    for tensor in backbone.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().tobytes())
    return Cache(f"features-{digest.hexdigest()[:32]}")
