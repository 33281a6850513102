"""Every way of going faster must first give the plain answer, on this machine, with this model and these inputs."""

import logging
from collections.abc import Callable
from dataclasses import replace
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


def turn_off(step: str, reason: str) -> None:
    log.warning("Going on without %s, because %s.", step, reason)


@torch.inference_mode()
def proven(
    wanted: Engine, build: Callable[[Engine], Tower], run: Callable[[Tower, Engine], Tensor]
) -> tuple[Engine, Tower]:
    """The engine `wanted` and its tower, less each step that fails or disagrees with float32 on the CPU."""
    engine, steps, towers = Engine(wanted.device, careful=wanted.careful), _steps(wanted), dict[Engine, Tower]()
    if not steps:
        return engine, build(engine)
    expected = run(build(plain := Engine(torch.device("cpu"))), plain)

    def fault(candidate: Engine, step: str) -> str | None:
        def attempt() -> Tensor:
            towers.clear()  # one at a time in memory
            towers[candidate] = build(candidate)
            return run(towers[candidate], candidate)

        return disagreement(attempt, expected, FLOORS[step if candidate.careful or step != "int8" else "FP8"])

    if not fault(wanted, list(steps)[-1]):
        return wanted, towers[wanted]
    for step, change in steps.items():  # one by one now, to find which is at fault
        if reason := fault(replace(engine, **change), step):
            turn_off(step, reason)
        else:
            engine = replace(engine, **change)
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
