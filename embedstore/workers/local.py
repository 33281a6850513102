"""The worker of one device. Calls to `encode` run side by side, so reading, decoding and the model overlap."""

import math
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from embedstore.errors import EmbedstoreError
from embedstore.models.checkpoint import checkpoint_for
from embedstore.models.files import TRANSFORMERS_TYPES
from embedstore.models.preprocess import Method, Picture
from embedstore.store.hash_index import HashIndex, digest_keys
from embedstore.store.rows import FAST
from embedstore.vectors import Indices
from embedstore.workers.decoders import DecoderDied, Decoders
from embedstore.workers.messages import Appetite, Encoded, Failed, Outcome, Results, Seen, Settings, Task

if TYPE_CHECKING:
    from embedstore.models.image_encoder import ImageEncoder

SMALLEST_BATCH, LARGEST_BATCH = 2, 256
EFFICIENT_BATCH = 8  # a processor's matrix products slow down with fewer
LONGEST_STAGE = 4.0  # seconds for which one batch may be decoded, or in the model


class KnownBytes:
    """The contents that the store has or that a worker has taken on. A hint: the coordinator has the last word."""

    def __init__(self, keys: Indices) -> None:
        self._index = HashIndex(keys, keys)
        self._lock = threading.Lock()

    def claim(self, content_hashes: Sequence[str]) -> list[bool]:
        """Which are new. From now on none of them is."""
        keys = digest_keys(content_hashes)
        new = np.zeros(len(keys), bool)
        new[np.unique(keys, return_index=True)[1]] = True
        with self._lock:
            new[self._index.find(keys)[0]] = False
            self._index.add(keys[new], keys[new])
        return list(new.tolist())


@dataclass(frozen=True, slots=True)
class Decoded:
    content: Seen
    picture: Picture


Prepared = Decoded | Seen | Failed


class LocalWorker:
    def __init__(self, settings: Settings, device: str, known: KnownBytes, cores: int) -> None:
        self._settings = settings
        self._device = device
        self._known = known
        self._cores = cores
        self._checkpoint = checkpoint_for(settings.space, None, holder="The store")
        if settings.fast and self._checkpoint.family not in TRANSFORMERS_TYPES:
            raise EmbedstoreError("--fast is for CLIP and SigLIP in transformers' layout. Run this model without it.")
        self._method: Method = "pillow-draft"
        if settings.precision == "float32":  # which promises the very pixels of the model's own library
            self._method = "pillow-exact" if self._checkpoint.family in TRANSFORMERS_TYPES else "pillow"
        self._decoders = Decoders(cores)
        self._appetite = Appetite()
        self._loading = threading.Lock()
        self._encoder: ImageEncoder | None = None

    def wait_until_ready(self) -> bool:
        return True

    def encode(self, tasks: Sequence[Task]) -> Results:
        seconds: dict[str, float] = dict.fromkeys(["read", "decode"], 0.0)
        prepared = self._prepare(tasks, seconds)
        outcomes: list[Outcome | None] = [None if isinstance(each, Decoded) else each for each in prepared]
        if decoded := {n: each for n, each in enumerate(prepared) if isinstance(each, Decoded)}:
            encoder = self._load(seconds)
            vectors, seconds["model"] = encoder.embed([each.picture.pixels for each in decoded.values()])
            made_by = f"{encoder.engine}/{self._method}{FAST * self._settings.fast}"
            for (n, each), vector in zip(decoded.items(), vectors, strict=True):
                content, picture = each.content, each.picture
                outcomes[n] = Encoded(
                    content.content_hash, content.size, picture.width, picture.height, vector, made_by
                )
            self._appetite = appetite_after(len(decoded), seconds, self._cores)
        return Results([outcome for outcome in outcomes if outcome], seconds, self._appetite)

    def close(self) -> None:
        self._decoders.close()

    def _prepare(self, tasks: Sequence[Task], seconds: dict[str, float], last_try: bool = False) -> list[Prepared]:
        try:
            return self._read_and_decode(tasks, seconds)
        except DecoderDied as death:
            if last_try:
                return [Failed(str(death), was_read=death.method == "decode")]
        # One at a time now, to find the image at fault. There is none if the decoder was killed from outside.
        return [self._prepare([replace(task, force=True)], seconds, last_try=True)[0] for task in tasks]

    def _read_and_decode(self, tasks: Sequence[Task], seconds: dict[str, float]) -> list[Prepared]:
        with self._decoders.borrow() as decoder:
            started = time.perf_counter()
            answers = decoder.call("read", [task.item for task in tasks])
            seconds["read"] += (read := time.perf_counter()) - started

            contents = {n: Seen(*answer) for n, answer in enumerate(answers) if not isinstance(answer, str)}
            is_new = self._known.claim([content.content_hash for content in contents.values()])
            wanted = [n for n, new in zip(contents, is_new, strict=True) if new or tasks[n].force]
            pictures = decoder.call("decode", wanted, self._checkpoint.preprocess, self._method)
            seconds["decode"] += time.perf_counter() - read

        prepared: list[Prepared] = [contents.get(n) or Failed(why, was_read=False) for n, why in enumerate(answers)]
        for n, picture in zip(wanted, pictures, strict=True):
            prepared[n] = Failed(picture, was_read=True) if isinstance(picture, str) else Decoded(contents[n], picture)
        return prepared

    def _load(self, seconds: dict[str, float]) -> "ImageEncoder":
        """Not before an image needs it: a run that meets only copies and broken files never imports torch."""
        with self._loading:
            if self._encoder is None:
                started = time.perf_counter()
                from embedstore.models.engine import Engine
                from embedstore.models.image_encoder import ImageEncoder

                settings = self._settings
                engine = Engine.choose(self._device, settings.precision)
                with engine.fitting("The model"):
                    self._encoder = ImageEncoder(self._checkpoint, engine, fast=settings.fast, compile=settings.compile)
                seconds["load"] = time.perf_counter() - started
            return self._encoder


def appetite_after(images: int, seconds: dict[str, float], cores: int) -> Appetite:
    """Batches of about a second, so that little is ever unsaved, and enough at once that the model never waits."""
    model, preparing = max(seconds["model"], 1e-6), seconds["read"] + seconds["decode"]
    wanted, allowed = max(images / model, EFFICIENT_BATCH), images * LONGEST_STAGE / max(model, preparing)
    batch = 2 ** round(math.log2(min(wanted, allowed)))
    return Appetite(min(max(batch, SMALLEST_BATCH), LARGEST_BATCH), min(math.ceil(preparing / model), cores) + 2)


def local_workers(settings: Settings, devices: str, known: Indices) -> list[LocalWorker]:
    """One for each of `cuda:0,cuda:1`, or of `all`, with the cores shared out among them."""
    names = [name.strip() for name in devices.split(",")]
    if names == ["all"]:
        import torch

        names = [f"cuda:{n}" for n in range(torch.cuda.device_count())] or ["auto"]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    shared = KnownBytes(known)
    return [LocalWorker(settings, name, shared, math.ceil(cores / len(names))) for name in names]
