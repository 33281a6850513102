"""Prompts to vectors, each encoded once for each model and then read from the cache."""

import json
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np

from embedstore.errors import EmbedstoreError, a_few
from embedstore.files.cache import Cache
from embedstore.models.family import Checkpoint, TextTower
from embedstore.vectors import Vectors

log = logging.getLogger(__name__)

BATCH = 32
PROBES = ["a photo of a dog", "a map"]  # what an engine has to prove itself on
ROUND = 256  # prompts between two writes to the cache


class PromptEncoder:
    """torch is imported, and the tower loaded, only for a prompt that the cache lacks."""

    def __init__(self, checkpoint: Checkpoint, *, device: str = "auto", precision: str = "auto") -> None:
        self._checkpoint = checkpoint
        self._device = device
        self._precision = precision
        # A cached value is one byte, which says whether the prompt was cut short, and then the float32 vector.
        self._cache = Cache(f"prompts-v2-{checkpoint.space.id[:32]}-{precision}")
        self._one_at_a_time = threading.Lock()  # a tokenizer cannot be shared between threads
        self.encoded = 0

    @cached_property
    def temperature(self) -> float:
        cache, key = Cache("temperatures"), self._checkpoint.space.id
        if not (known := cache.get([key])):
            cache.put(known := {key: json.dumps(self._tower.temperature).encode()})
        return float(known[key])

    def embed(self, prompts: Sequence[str], progress: Callable[[int], None] | None = None) -> Vectors:
        """[prompts, dim], at the length that the model gave them. `progress` is told how many are left."""
        known = self._cache.get(set(prompts))
        missing = sorted(set(prompts) - known.keys(), key=lambda prompt: (len(prompt), prompt))  # less padding
        for start in range(0, len(missing), ROUND):
            with self._one_at_a_time:
                fresh = dict(self._encode(missing[start : start + ROUND]))
            self._cache.put(fresh)
            known |= fresh
            self.encoded += len(fresh)
            if progress:
                progress(len(missing) - start - len(fresh))
        if cut := [prompt for prompt in dict.fromkeys(prompts) if known[prompt][0]]:
            log.warning("Longer than the model can read, and cut short: %s", a_few(cut, 1))
        return np.stack([np.frombuffer(known[prompt], np.float32, offset=1) for prompt in prompts])

    @cached_property
    def _tower(self) -> TextTower:
        from embedstore.models.engine import Engine
        from embedstore.models.guard import proven

        engine = Engine.choose(self._device, self._precision)
        if self._precision == "auto" and engine.device.type != "cpu":
            engine = Engine.choose(self._device, "float32")  # which cannot overflow, and on a GPU takes only seconds
        with engine.fitting("The model"):
            build = partial(self._checkpoint.family.text_tower, self._checkpoint)
            return proven(engine, build, lambda tower, _: tower(PROBES))[1]

    def _encode(self, prompts: list[str]) -> Iterator[tuple[str, bytes]]:
        import torch

        tower = self._tower
        with torch.inference_mode():
            batches = [tower(prompts[start : start + BATCH]) for start in range(0, len(prompts), BATCH)]
        vectors = torch.cat(batches).float().cpu().numpy()
        if not np.isfinite(vectors).all():
            raise EmbedstoreError(f"{self._checkpoint.space} gives prompt vectors that are not finite.")
        for prompt, cut, vector in zip(prompts, tower.too_long(prompts), vectors, strict=True):
            yield prompt, bytes([cut]) + vector.tobytes()
