"""The backbones' output for each batch: computed afresh while they learn, or once and for all while they are frozen."""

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
from embedstore.models.checkpoint import RECIPE
from embedstore.models.engine import Engine
from embedstore.models.networks.trained import DualEncoder
from embedstore.models.networks.vision import Normalise
from embedstore.storage.cache import Cache
from embedstore.training.pairs import Pairs, read_pixels
from embedstore.vectors import Indices

BATCH = 32
BATCHES_AHEAD = 3


class Features(Protocol):
    def of_images(self, batches: Sequence[Indices]) -> Iterator[Tensor]: ...
    def of_captions(self, batches: Sequence[Indices]) -> Iterator[Tensor]: ...


class LiveFeatures:
    def __init__(self, model: DualEncoder, pairs: Pairs, preprocess: Preprocess, engine: Engine) -> None:
        self.model = model
        self.pairs = pairs
        self.preprocess = preprocess
        self.engine = engine
        self._normalise = Normalise(preprocess, engine.device)

    def of_images(self, batches: Sequence[Indices]) -> Iterator[Tensor]:
        side, edge = self.preprocess.width, self.preprocess.edge
        wanted = replace(self.preprocess, width=edge, height=edge) if self.model.training else self.preprocess
        for batch in self._decoded(batches, wanted):
            pixels = torch.from_numpy(batch).to(self.engine.device)
            if self.model.training:  # a random crop where validation has the centre one
                corners = torch.randint(edge - side + 1, (len(pixels), 2)).tolist()
                pixels = torch.stack(
                    [each[y : y + side, x : x + side] for each, (y, x) in zip(pixels, corners, strict=True)]
                )
            with self.engine.autocast():
                features = self.model.image.features(self._normalise(pixels))
            yield features

    def of_captions(self, batches: Sequence[Indices]) -> Iterator[Tensor]:
        for batch in batches:
            with self.engine.autocast():
                features = self.model.text.features([self.pairs.captions[n] for n in batch.tolist()])
            yield features

    def _decoded(self, batches: Sequence[Indices], preprocess: Preprocess) -> Iterator[Pixels]:
        ahead: deque[Future[Pixels]] = deque()
        with ThreadPoolExecutor() as decoders, ThreadPoolExecutor(1) as stacker:
            for batch in batches:
                ahead.append(
                    stacker.submit(read_pixels, [self.pairs.images[n] for n in batch.tolist()], preprocess, decoders)
                )
                if len(ahead) > BATCHES_AHEAD:
                    yield ahead.popleft().result()
            yield from (future.result() for future in ahead)


class FrozenFeatures:
    """Cached on disk too, so that another seed, or a resumed run, goes straight to the projections."""

    def __init__(self, live: LiveFeatures, progress: Callable[[int, int], None] | None) -> None:
        self._engine, self._progress = live.engine, progress
        self._done, self._total = 0, len(live.pairs.images) + len(live.pairs.captions)
        model, recipe = live.model.eval(), f"{RECIPE} {live.engine} {live.preprocess}"
        self._images = self._table(_cache_for(model.image.backbone, recipe), live.pairs.content_hashes, live.of_images)
        self._captions = self._table(_cache_for(model.text.backbone, recipe), live.pairs.captions, live.of_captions)

    def of_images(self, batches: Sequence[Indices]) -> Iterator[Tensor]:
        return (self._images[batch] for batch in batches)

    def of_captions(self, batches: Sequence[Indices]) -> Iterator[Tensor]:
        return (self._captions[batch] for batch in batches)

    @torch.no_grad()
    def _table(self, cache: Cache, keys: list[str], compute: Callable[[Sequence[Indices]], Iterator[Tensor]]) -> Tensor:
        known = cache.get(set(keys))
        missing = sorted(
            {key: n for n, key in enumerate(keys) if key not in known}.values(), key=lambda n: len(keys[n])
        )
        batches = [np.array(missing[start : start + BATCH]) for start in range(0, len(missing), BATCH)]
        self._done += len(keys) - len(missing)
        for batch, features in zip(batches, compute(batches), strict=True):
            fresh = {keys[n]: row.tobytes() for n, row in zip(batch.tolist(), features.cpu().numpy(), strict=True)}
            cache.put(fresh)
            known |= fresh
            self._done += len(batch)
            if self._progress:
                self._progress(self._done, self._total)
        return torch.from_numpy(np.stack([np.frombuffer(known[key], np.float32) for key in keys])).to(
            self._engine.device
        )


def _cache_for(backbone: nn.Module, recipe: str) -> Cache:
    digest = hashlib.sha256(recipe.encode())
    for tensor in backbone.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().tobytes())
    return Cache(f"features-{digest.hexdigest()[:32]}")
