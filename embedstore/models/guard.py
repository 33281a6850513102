"""Every way of going faster must first give the plain answer, and give it sooner: on this machine, with this model."""

import logging
import math
import platform
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from embedstore.errors import EmbedstoreError, first_line
from embedstore.models.engine import Engine, is_out_of_memory
from embedstore.storage.cache import Cache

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
NOISE = 0.002  # seconds by which a step may seem slower and still pass
TRIES = 5  # the most times that a step is timed
TIMING_BUDGET = 2.0  # seconds after which a step that has been timed twice is not timed again
TIMED_ON_A_GPU = 16  # inputs. So many keep a GPU busy, and take about 1 GiB in the largest models.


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
    times: list[float] = []
    while len(times) < TRIES:
        started = time.perf_counter()
        attempt().cpu()  # which waits for the device
        times.append(time.perf_counter() - started)
        if times[-1] < to_beat or (len(times) >= 2 and sum(times) > TIMING_BUDGET):
            break
    return min(times)


def slowness(attempt: Callable[[], Tensor], usual: float) -> str | None:
    """Why the attempt is no gain over one of `usual` seconds, or None if it is."""
    seconds = seconds_of(attempt, to_beat=usual + NOISE)
    return f"it is slower ({seconds * 1000:.0f} ms against {usual * 1000:.0f})" if seconds > usual + NOISE else None


def turn_off(step: str, reason: str) -> None:
    log.warning("Going on without %s, because %s.", step, reason)


@torch.inference_mode()
def proven(
    wanted: Engine,
    build: Callable[[Engine], Tower],
    run: Callable[[Tower, Engine, int], Tensor],
    *,
    inputs: int,
    name: str,
    fast: bool = False,
) -> tuple[Engine, Tower]:
    """The engine `wanted` and its tower, less each step that fails, is slower, or disagrees with float32 on the CPU.

    `run(tower, engine, n)` gives the vectors of n inputs, which repeat after the first `inputs`. A full pass is
    remembered under the tower's `name`, so a later start only checks that the tower runs.
    """
    trial = Trial(wanted, build, run, inputs, fast)
    key = f"{name} {wanted} {wanted.careful} {fast} {_machine(wanted.device)}"
    if not _steps(wanted) or (Cache("proofs").get([key]) and trial.runs(wanted)):
        return wanted, trial.tower(wanted)
    engine = trial.best_engine()
    if engine == wanted:
        Cache("proofs").put({key: b"passed"})
    return engine, trial.tower(engine)


class Trial(Generic[Tower]):
    """Sets engines against float32 on the CPU, with one tower in memory at a time."""

    def __init__(
        self,
        wanted: Engine,
        build: Callable[[Engine], Tower],
        run: Callable[[Tower, Engine, int], Tensor],
        inputs: int,
        fast: bool,
    ) -> None:
        self._wanted = wanted
        self._build = build
        self._run = run
        self._inputs = inputs
        self._fast = fast
        self._towers: dict[Engine, Tower] = {}

    def tower(self, engine: Engine) -> Tower:
        if engine not in self._towers:
            self._towers.clear()
            self._towers[engine] = self._build(engine)
        return self._towers[engine]

    def runs(self, engine: Engine) -> bool:
        """Whether the engine gives a finite vector at all."""
        try:
            return bool(self._vectors(engine, 1).isfinite().all())
        except Exception:  # the full trial meets it again, and says what it is
            return False

    def best_engine(self) -> Engine:
        plain = Engine(torch.device("cpu"))
        self.tower(plain)
        started = time.perf_counter()
        expected = self._vectors(plain, self._inputs)
        plain_seconds = time.perf_counter() - started

        steps = _steps(self._wanted)
        # A CPU takes seconds over each step, so it tries them all at once first.
        if self._wanted.device.type == "cpu" and not self._disagreement(self._wanted, list(steps)[-1], expected):
            timed = partial(self._vectors, self._wanted, self._inputs)
            if not slowness(timed, plain_seconds):
                return self._wanted

        engine = Engine(self._wanted.device, careful=self._wanted.careful)
        for step, change in steps.items():
            candidate = replace(engine, **change)
            is_asked_for = step == "half precision" and not self._wanted.automatic
            count, usual = (1, math.inf) if is_asked_for else self._timing(engine)
            if reason := self._disagreement(candidate, step, expected) or self._slowness(candidate, count, usual):
                turn_off(step, reason)
            else:
                engine = candidate
        return engine

    def _vectors(self, engine: Engine, count: int) -> Tensor:
        return self._run(self.tower(engine), engine, count)

    def _disagreement(self, engine: Engine, step: str, expected: Tensor) -> str | None:
        floor = FAST_FLOOR if self._fast else FLOORS[step]
        try:
            return disagreement(partial(self._vectors, engine, len(expected)), expected, floor)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        return disagreement(partial(self._vectors, engine, 1), expected[:1], floor)

    def _timing(self, engine: Engine) -> tuple[int, float]:
        """The size of a batch that fits in memory, and its seconds. They are infinite if no batch fits."""
        count = self._inputs if engine.device.type == "cpu" else TIMED_ON_A_GPU
        while count:
            try:
                return count, seconds_of(partial(self._vectors, engine, count))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                count //= 2
        return 1, math.inf

    def _slowness(self, engine: Engine, count: int, usual: float) -> str | None:
        try:
            return slowness(partial(self._vectors, engine, count), usual)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return "it needs more memory"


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


def _machine(device: torch.device) -> str:
    """All that a proof depends on besides the model: the host, the processor, torch, and this installation."""
    is_cuda = device.type == "cuda"
    processor = torch.cuda.get_device_name(device) if is_cuda else torch.backends.cpu.get_cpu_capability()
    return f"{platform.node()} {processor} {torch.__version__} {Path(__file__).stat().st_mtime_ns}"
