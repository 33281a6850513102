"""Every way of going faster must first give the plain answer, and give it sooner: on this machine, with this model."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from embedstore.errors import EmbedstoreError, first_line
from embedstore.models.engine import Engine, is_out_of_memory

log = logging.getLogger(__name__)

Tower = TypeVar("Tower")

# The least mean cosine to the plain step's vectors. Each is well below what a sound step gives.
FLOORS = {
    "oneDNN": 0.9999,
    "half precision": 0.995,
    "int8": 0.998,
    "FP8": 0.97,
    "compilation": 0.995,
    "GPU decoding": 0.999,
}
FAST_FLOOR = 0.97  # rounding decides which tokens --fast merges, so two sound runs of it differ this much
NOISE = 0.002  # seconds
TRIES = 5


def disagreement(attempt: Callable[[], Tensor], expected: Tensor, floor: float) -> str | None:
    """What is wrong with the attempt's vectors, or None if nothing is."""
    try:
        cosine = float(F.cosine_similarity(attempt().float().cpu(), expected.float().cpu()).mean())
    except EmbedstoreError:
        raise
    except Exception as error:  # a kernel that is missing or broken may raise anything
        if is_out_of_memory(error):
            raise
        return f"it failed ({first_line(error)})"
    return None if cosine >= floor else f"its vectors have a cosine of {cosine:.4f} to the plain ones"


def seconds_of(attempt: Callable[[], Tensor], *, to_beat: float = 0) -> float:
    """The best of a few tries, because a first one plans its kernels, and any may lose its core for a while."""
    best = float("inf")
    for _ in range(TRIES):
        started = time.perf_counter()
        attempt().cpu()  # which waits for the device
        if (best := min(best, time.perf_counter() - started)) < to_beat:
            break
    return best


def slowness(attempt: Callable[[], Tensor], usual: float) -> str | None:
    """Why the attempt is no gain over one of `usual` seconds, or None if it is."""
    seconds = seconds_of(attempt, to_beat=usual + NOISE)
    return f"it is slower ({seconds * 1000:.0f} ms against {usual * 1000:.0f})" if seconds > usual + NOISE else None


def turn_off(step: str, reason: str) -> None:
    log.warning("Going on without %s, because %s.", step, reason)


@torch.inference_mode()
def proven(
    wanted: Engine, build: Callable[[Engine], Tower], run: Callable[[Tower, Engine, int], Tensor], *, fast: bool = False
) -> tuple[Engine, Tower]:
    """The engine `wanted` and its tower, less each step that fails, is slower, or disagrees with float32 on the CPU.

    `run(tower, engine, n)` gives the vectors of a few inputs, repeated n times.
    """
    engine, steps = Engine(wanted.device, careful=wanted.careful), _steps(wanted)
    if not steps:
        return engine, build(engine)
    towers = dict[Engine, Tower]()

    def attempt(candidate: Engine, times: int = 1 if wanted.device.type == "cpu" else 32) -> Tensor:
        if candidate not in towers:
            towers.clear()  # one at a time in memory
            towers[candidate] = build(candidate)
        return run(towers[candidate], candidate, times)

    plain = Engine(torch.device("cpu"))
    towers[plain] = build(plain)
    started, expected = time.perf_counter(), attempt(plain, 1)
    usual = time.perf_counter() - started

    def wrong(candidate: Engine, step: str) -> str | None:
        return disagreement(partial(attempt, candidate, 1), expected, FAST_FLOOR if fast else FLOORS[step])

    # A CPU takes seconds over each step, so it tries them all at once first.
    if wanted.device.type == "cpu" and not (wrong(wanted, [*steps][-1]) or slowness(partial(attempt, wanted), usual)):
        return wanted, towers[wanted]
    for step, change in steps.items():
        candidate, is_asked_for = replace(engine, **change), step == "half precision" and not wanted.automatic
        usual = float("inf") if is_asked_for else seconds_of(partial(attempt, engine))
        if reason := wrong(candidate, step) or slowness(partial(attempt, candidate), usual):
            turn_off(step, reason)
        else:
            engine = candidate
    return engine, towers.get(engine) or build(engine)


def _steps(engine: Engine) -> dict[str, dict[str, Any]]:
    """What sets the engine apart from plain float32, by name."""
    steps: dict[str, dict[str, Any]] = {}
    if engine.packed:
        steps["oneDNN"] = {"packed": True}
    if engine.dtype != torch.float32:
        steps["half precision"] = {"dtype": engine.dtype}
    if engine.eight_bits:
        steps["int8" if engine.device.type == "cpu" else "FP8"] = {"eight_bits": True}
    return steps
