"""Prompts to vectors, each encoded once for each model and then read from the cache."""

import json
import logging
import platform
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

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
        # Finding out which arithmetic these options mean here takes torch and the guard, so the answer is kept.
        self._setting = f"{checkpoint.space.id} {device} {precision} {platform.node()}"
        self._arithmetic = Cache("arithmetic").get([self._setting]).get(self._setting, b"").decode()
        self._one_at_a_time = threading.Lock()  # a tokenizer cannot be shared between threads
        self.encoded, self.seconds = 0, 0.0  # of the prompts that were not in the cache

    @cached_property
    def temperature(self) -> float:
        return float(self._constant("temperature"))

    @cached_property
    def offset(self) -> float | None:
        return None if (known := self._constant("offset")) is None else float(known)

    def _constant(self, name: str) -> Any:
        cache, key = Cache(f"{name}s"), self._checkpoint.space.id
        if not (known := cache.get([key])):
            cache.put(known := {key: json.dumps(getattr(self._tower, name)).encode()})
        return json.loads(known[key])

    def load(self) -> None:
        with self._one_at_a_time:
            _ = self._tower

    def embed(self, prompts: Sequence[str], progress: Callable[[int], None] | None = None) -> Vectors:
        """[prompts, dim], at the length that the model gave them. `progress` is told how many are left."""
        known, assumed = self._cached(prompts), self._arithmetic
        if len(known) < len(set(prompts)):
            self.load()
            known = known if self._arithmetic == assumed else self._cached(prompts)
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

    @property
    def _cache(self) -> Cache:
        """One for each arithmetic. A value is a byte that says whether the prompt was cut short, then the vector."""
        return Cache(f"prompts-v2-{self._checkpoint.space.id[:32]}-{self._arithmetic}")

    def _cached(self, prompts: Sequence[str]) -> dict[str, bytes]:
        return self._cache.get(set(prompts)) if self._arithmetic else {}

    @cached_property
    def _tower(self) -> TextTower:
        from embedstore.models.engine import Engine, engine_for
        from embedstore.models.guard import proven

        # No layer of a text tower minds int8 much.
        engine = replace(engine_for(self._checkpoint, self._device, self._precision, fast=False), careful=False)
        if self._precision == "auto" and engine.device.type != "cpu":
            engine = Engine.choose(self._device, "float32")  # which cannot overflow, and on a GPU takes only seconds
        with engine.fitting("The model"):
            build = partial(self._checkpoint.family.text_tower, self._checkpoint)
            engine, tower = proven(engine, build, lambda tower, _, times: tower(PROBES * times))
        self._arithmetic = "int8" if engine.eight_bits else str(engine.dtype).removeprefix("torch.")
        Cache("arithmetic").put({self._setting: self._arithmetic.encode()})
        return tower

    def _encode(self, prompts: list[str]) -> Iterator[tuple[str, bytes]]:
        import torch

        tower, started = self._tower, time.perf_counter()
        with torch.inference_mode():
            batches = [tower(prompts[start : start + BATCH]) for start in range(0, len(prompts), BATCH)]
        vectors = torch.cat(batches).float().cpu().numpy()
        self.seconds += time.perf_counter() - started
        if not np.isfinite(vectors).all():
            raise EmbedstoreError(f"{self._checkpoint.space} gives prompt vectors that are not finite.")
        for prompt, cut, vector in zip(prompts, tower.too_long(prompts), vectors, strict=True):
            yield prompt, bytes([cut]) + vector.tobytes()
