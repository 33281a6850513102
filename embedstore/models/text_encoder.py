"""Prompts to vectors, each encoded once for each model and then read from the cache."""

import json
import logging
import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from embedstore.errors import EmbedstoreError, a_few
from embedstore.models.family import Checkpoint, TextTower
from embedstore.models.networks.weights import numpy_can_read
from embedstore.models.numpy_engine import NumpyEngine
from embedstore.resources import usable_cores, visible_cores
from embedstore.storage.cache import Cache
from embedstore.threads import ForkSafePool
from embedstore.vectors import Vectors

log = logging.getLogger(__name__)

BATCH = 32
# NumPy encodes about so many prompts in the time that torch takes to import and to round its weights to int8.
MOST_IN_NUMPY = 40
NOTICEABLE = 4.0  # seconds
PROBES = ["a photo of a dog", "a map"]  # what an engine has to prove itself on


class PromptEncoder:
    """Loads the model only for a prompt that the cache lacks, and torch only for many. Threads may share one.

    Each arithmetic has its own cache. A value is a byte that says whether the prompt was cut short, then the vector.
    """

    def __init__(self, checkpoint: Checkpoint, *, device: str = "auto", precision: str = "auto") -> None:
        self.checkpoint = checkpoint
        self.encoded = 0  # prompts that were not in the cache
        self.seconds = 0.0  # that those took
        self._has_announced = False
        self._device = device
        self._precision = precision
        self._thread = ForkSafePool(1, "text")  # which alone touches the towers and the tokenizer
        self._torch_tower: TextTower | None = None
        # Finding out which arithmetic these options mean on this machine takes torch, so the answer is kept.
        self._setting = f"{checkpoint.space.id} {device} {precision} {platform.node()}"
        self._torch_arithmetic = Cache("arithmetic").get([self._setting]).get(self._setting, b"").decode()

    @cached_property
    def temperature(self) -> float:
        return float(self._constant("temperature"))

    @cached_property
    def offset(self) -> float | None:
        offset = self._constant("offset")
        return None if offset is None else float(offset)

    def load(self) -> None:
        """Loads the fastest tower now, for a server that will be asked many times."""
        self._thread.submit(self._load_torch_tower).result()

    def embed(self, prompts: Sequence[str], progress: Callable[[int], None] | None = None) -> Vectors:
        """[prompts, dim], at the length that the model gave them. `progress` is told how many are left."""
        known = self._cached(set(prompts))
        missing = set(prompts) - known.keys()
        if missing and not self._suits_numpy(len(missing)):
            self.load()
            known = self._cached(set(prompts))  # the arithmetic may not be the one that was assumed
            missing = set(prompts) - known.keys()

        waiting = sorted(missing, key=lambda prompt: (len(prompt), prompt))  # so that a batch needs less padding
        for start in range(0, len(waiting), BATCH):
            known |= self._thread.submit(self._encode, waiting[start : start + BATCH]).result()
            left = max(0, len(waiting) - start - BATCH)
            if progress:
                progress(left)
            else:
                self._announce(left)
        if cut := [prompt for prompt in dict.fromkeys(prompts) if known[prompt][0]]:
            log.warning("Longer than the model can read, and cut short: %s", a_few(cut, 1))
        return np.stack([np.frombuffer(known[prompt], np.float32, offset=1) for prompt in prompts])

    def _announce(self, left: int) -> None:
        """Says once how long the rest will take, if that is long enough for a command to look hung."""
        seconds = left * self.seconds / self.encoded
        if seconds > NOTICEABLE and not self._has_announced:
            self._has_announced = True
            log.info("Encoding %s more prompts will take about %.0f s. They are then cached.", f"{left:,}", seconds)

    def _constant(self, name: str) -> Any:
        cache = Cache(f"{name}s")
        key = self.checkpoint.space.id
        if known := cache.get([key]):
            return json.loads(known[key])
        if not self._suits_numpy(0):
            self.load()
        value = self._thread.submit(lambda: getattr(self._torch_tower or self._numpy_tower, name)).result()
        cache.put({key: json.dumps(value).encode()})
        return value

    def _cache(self, arithmetic: str) -> Cache:
        return Cache(f"prompts-v2-{self.checkpoint.space.id[:32]}-{arithmetic}")

    def _cached(self, prompts: set[str]) -> dict[str, bytes]:
        known = self._cache(self._torch_arithmetic).get(prompts) if self._torch_arithmetic else {}
        if self._accepts_float32 and len(known) < len(prompts):
            known |= self._cache("float32").get(prompts - known.keys())
        return known

    @property
    def _accepts_float32(self) -> bool:
        return self._precision in ("auto", "float32")

    def _suits_numpy(self, count: int) -> bool:
        """Whether NumPy should encode so many more prompts."""
        return (
            self._torch_tower is None
            and self.encoded + count <= MOST_IN_NUMPY
            and self._accepts_float32
            and self._device in ("auto", "cpu")
            and self.checkpoint.text_network is not None
            and numpy_can_read(self.checkpoint.weights)
        )

    @cached_property
    def _build(self) -> Callable[[Any], TextTower]:
        return self.checkpoint.family.text_builder(self.checkpoint)

    @cached_property
    def _numpy_tower(self) -> TextTower:
        return self._build(NumpyEngine())

    def _load_torch_tower(self) -> None:
        if self._torch_tower:
            return
        import torch

        from embedstore.models.engine import Engine, engine_for, torch_threads
        from embedstore.models.guard import proven

        def run(tower: TextTower, _: Engine, count: int) -> torch.Tensor:
            return torch.from_numpy(tower([PROBES[n % len(PROBES)] for n in range(count)]))

        engine = engine_for(self.checkpoint, self._device, self._precision, fast=False, tower="text")
        engine = replace(engine, careful=False)  # no layer of a text tower minds int8 much
        if self._precision == "auto" and engine.device.type != "cpu":
            engine = Engine.choose(self._device, "float32")  # which cannot overflow, and on a GPU takes only seconds
        with engine.fitting("The model"), torch_threads():
            name = f"{self.checkpoint.space.id} text"
            engine, tower = proven(engine, self._build, run, inputs=len(PROBES), name=name)
        self._torch_arithmetic = "int8" if engine.eight_bits else str(engine.dtype).removeprefix("torch.")
        self._torch_tower = tower
        Cache("arithmetic").put({self._setting: self._torch_arithmetic.encode()})

    def _encode(self, prompts: list[str]) -> dict[str, bytes]:
        """Encodes one batch and caches it."""
        tower = self._torch_tower or self._numpy_tower
        started = time.perf_counter()
        vectors = _run_in_torch(tower, prompts) if self._torch_tower else _run_in_numpy(tower, prompts)
        self.seconds += time.perf_counter() - started
        self.encoded += len(prompts)
        if not np.isfinite(vectors).all():
            raise EmbedstoreError(f"{self.checkpoint.space} gives prompt vectors that are not finite.")
        entries = {
            prompt: bytes([is_cut]) + vector.tobytes()
            for prompt, is_cut, vector in zip(prompts, tower.too_long(prompts), vectors, strict=True)
        }
        self._cache(self._torch_arithmetic if self._torch_tower else "float32").put(entries)
        return entries


def _run_in_torch(tower: TextTower, prompts: list[str]) -> Vectors:
    import torch

    from embedstore.models.engine import torch_threads

    with torch.inference_mode(), torch_threads():
        return tower(prompts)


def _run_in_numpy(tower: TextTower, prompts: list[str]) -> Vectors:
    if usable_cores() == visible_cores():
        return tower(prompts)
    with threadpool_limits(usable_cores(), "blas"):  # BLAS knows nothing of a container's CPU quota
        return tower(prompts)
