"""Turns prompts into vectors. Each is encoded once for each model, and then read from the cache."""

import hashlib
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

BATCH_SIZE = 32  # prompts that are encoded and cached together
# NumPy encodes about so many prompts in the time that torch takes to import and to round its weights to int8.
MAX_NUMPY_PROMPTS = 40
NOTICEABLE_SECONDS = 4.0  # a longer wait is announced
TRUNCATED_BYTE = 0  # the place in a cache entry that says whether the prompt was cut short
DIGEST_BYTES = slice(1, 16)  # the place of the digest of its tokens, which the vector follows
PROBES = ["a photo of a dog", "a map"]  # the prompts on which the guard checks an engine


class PromptEncoder:
    """Embeds prompts. It loads the model only for a prompt that the cache lacks, and torch only for many.

    Threads may share one. Each arithmetic, such as int8 or float32, has its own cache. An entry is a byte that says
    whether the prompt was cut short, then a digest of its tokens, then the vector.
    """

    def __init__(self, checkpoint: Checkpoint, *, device: str = "auto", precision: str = "auto") -> None:
        self.checkpoint = checkpoint
        self.encoded = 0  # prompts that were not in the cache
        self.seconds = 0.0  # spent on encoding those
        self._has_announced = False
        self._device = device
        self._precision = precision
        self._thread = ForkSafePool(1, "text")  # only this thread touches the towers and the tokenizer
        self._torch_tower: TextTower | None = None
        # Finding out which arithmetic these options mean on this machine takes torch, so the answer is kept.
        self._arithmetic_key = f"{checkpoint.space.id} {device} {precision} {platform.node()}"
        self._torch_arithmetic = Cache("arithmetic").get([self._arithmetic_key]).get(self._arithmetic_key, b"").decode()

    @cached_property
    def temperature(self) -> float:
        """Returns the number by which the model divides a cosine to get a logit."""
        return float(self._model_constant("temperature"))

    @cached_property
    def offset(self) -> float | None:
        """Returns what a model that was trained with a sigmoid adds to each logit, or None for other models."""
        offset = self._model_constant("offset")
        return None if offset is None else float(offset)

    def load(self) -> None:
        """Loads the fastest tower now, for a server that will be asked many times."""
        self._thread.submit(self._load_torch_tower).result()

    def embed(self, prompts: Sequence[str], progress: Callable[[int], None] | None = None) -> Vectors:
        """Returns [prompts, dim], not normalised. After each batch, `progress` is told how many prompts are left."""
        entries = self._entries(prompts, progress)
        truncated = [prompt for prompt in dict.fromkeys(prompts) if entries[prompt][TRUNCATED_BYTE]]
        if truncated:
            log.warning("Longer than the model can read, and cut short: %s", a_few(truncated, 1))
        return np.stack([np.frombuffer(entries[prompt], np.float32, offset=DIGEST_BYTES.stop) for prompt in prompts])

    def token_digests(self, prompts: Sequence[str]) -> dict[str, bytes]:
        """Returns a digest of each prompt's tokens. The model cannot tell apart two prompts with the same digest."""
        return {prompt: entry[DIGEST_BYTES] for prompt, entry in self._entries(prompts).items()}

    def _entries(self, prompts: Sequence[str], progress: Callable[[int], None] | None = None) -> dict[str, bytes]:
        """Returns each prompt's cache entry, and encodes the prompts that have none."""
        entries = self._read_cache(set(prompts))
        missing = set(prompts) - entries.keys()
        if missing and not self._suits_numpy(len(missing)):
            self.load()
            entries = self._read_cache(set(prompts))  # the arithmetic may not be the one that was assumed
            missing = set(prompts) - entries.keys()

        waiting = sorted(missing, key=lambda prompt: (len(prompt), prompt))  # so that a batch needs less padding
        for start in range(0, len(waiting), BATCH_SIZE):
            entries |= self._thread.submit(self._encode, waiting[start : start + BATCH_SIZE]).result()
            remaining = max(0, len(waiting) - start - BATCH_SIZE)
            if progress:
                progress(remaining)
            else:
                self._announce(remaining)
        return entries

    def _announce(self, remaining: int) -> None:
        """Says once how long the rest will take, if that is long enough for a command to look hung."""
        seconds = remaining * self.seconds / self.encoded
        if seconds > NOTICEABLE_SECONDS and not self._has_announced:
            self._has_announced = True
            log.info(
                "Encoding %s more prompts will take about %.0f s. They are then cached.", f"{remaining:,}", seconds
            )

    def _model_constant(self, name: str) -> Any:
        """Returns an attribute of the text tower, from the cache if possible, so that no tower has to be loaded."""
        cache = Cache(f"{name}s")
        key = self.checkpoint.space.id
        if entries := cache.get([key]):
            return json.loads(entries[key])
        if not self._suits_numpy(0):
            self.load()
        value = self._thread.submit(lambda: getattr(self._current_tower(), name)).result()
        cache.put({key: json.dumps(value).encode()})
        return value

    def _cache(self, arithmetic: str) -> Cache:
        # The version changes with the layout of an entry, and with how prompts are cleaned.
        return Cache(f"prompts-v3-{self.checkpoint.space.id[:32]}-{arithmetic}")

    def _read_cache(self, prompts: set[str]) -> dict[str, bytes]:
        """Returns the cached entries of these prompts: in torch's arithmetic, or else in float32 if that will do."""
        entries = self._cache(self._torch_arithmetic).get(prompts) if self._torch_arithmetic else {}
        if self._accepts_float32 and len(entries) < len(prompts):
            entries |= self._cache("float32").get(prompts - entries.keys())
        return entries

    @property
    def _accepts_float32(self) -> bool:
        return self._precision in ("auto", "float32")

    def _suits_numpy(self, count: int) -> bool:
        """Says whether NumPy, rather than torch, should encode `count` more prompts."""
        return (
            self._torch_tower is None
            and self.encoded + count <= MAX_NUMPY_PROMPTS
            and self._accepts_float32
            and self._device in ("auto", "cpu")
            and self.checkpoint.text_network is not None
            and numpy_can_read(self.checkpoint.weights)
        )

    @cached_property
    def _build_tower(self) -> Callable[[Any], TextTower]:
        return self.checkpoint.family.text_builder(self.checkpoint)

    @cached_property
    def _numpy_tower(self) -> TextTower:
        return self._build_tower(NumpyEngine())

    def _current_tower(self) -> TextTower:
        return self._torch_tower or self._numpy_tower

    def _load_torch_tower(self) -> None:
        """Builds the tower on the fastest engine that passes the guard, and records which arithmetic that is."""
        if self._torch_tower:
            return
        import torch

        from embedstore.models.engine import Engine, engine_for, torch_threads
        from embedstore.models.guard import verify_engine

        def run(tower: TextTower, _: Engine, count: int) -> torch.Tensor:
            return torch.from_numpy(tower([PROBES[n % len(PROBES)] for n in range(count)]))

        engine = engine_for(self.checkpoint, self._device, self._precision, fast=False, tower="text")
        engine = replace(engine, careful=False)  # no layer of a text tower loses much in int8
        if self._precision == "auto" and engine.device.type != "cpu":
            engine = Engine.choose(self._device, "float32")  # which cannot overflow, and on a GPU takes only seconds
        with engine.fitting("The model"), torch_threads():
            name = f"{self.checkpoint.space.id} text"
            engine, tower = verify_engine(engine, self._build_tower, run, inputs=len(PROBES), name=name)
        self._torch_arithmetic = "int8" if engine.eight_bits else str(engine.dtype).removeprefix("torch.")
        self._torch_tower = tower
        Cache("arithmetic").put({self._arithmetic_key: self._torch_arithmetic.encode()})

    def _encode(self, prompts: list[str]) -> dict[str, bytes]:
        """Encodes one batch and caches it."""
        tower = self._current_tower()
        started = time.perf_counter()
        vectors = _run_in_torch(tower, prompts) if self._torch_tower else _run_in_numpy(tower, prompts)
        self.seconds += time.perf_counter() - started
        self.encoded += len(prompts)
        if not np.isfinite(vectors).all():
            raise EmbedstoreError(f"{self.checkpoint.space} gives prompt vectors that are not finite.")
        entries = {}
        rows = zip(prompts, tower.too_long(prompts), tower.tokens(prompts), vectors, strict=True)
        for prompt, is_truncated, tokens, vector in rows:
            digest = hashlib.sha256(np.array(tokens, np.int64).tobytes()).digest()[DIGEST_BYTES]
            entries[prompt] = bytes([is_truncated]) + digest + vector.tobytes()
        arithmetic = self._torch_arithmetic if self._torch_tower else "float32"
        self._cache(arithmetic).put(entries)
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
