"""Checks each speed-up on this machine and with this model, and turns it off unless it is both right and faster.

A speed-up, such as int8 or compilation, is called a step. Its vectors are compared with those of plain float32.
"""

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
MIN_COSINES = {
    "oneDNN": 0.9999,
    "half precision": 0.995,
    "int8": 0.998,
    "FP8": 0.97,
    "compilation": 0.995,
    "GPU decoding": 0.999,
}
MIN_FAST_COSINE = 0.97  # rounding decides which tokens --fast merges, so two sound runs of it differ this much
NOISE = 0.002  # seconds by which a step may seem slower and still pass
MAX_TIMINGS = 5  # the most times that a step is timed
TIMING_BUDGET = 2.0  # seconds after which a step that has been timed twice is not timed again
GPU_TIMING_BATCH = 16  # So many inputs keep a GPU busy, and take about 1 GiB in the largest models.


def disagreement(attempt: Callable[[], Tensor], expected: Tensor, floor: float) -> str | None:
    """Returns what is wrong with the attempt's vectors, or None if their mean cosine reaches `floor`."""
    try:
        cosine = float(F.cosine_similarity(attempt().float().cpu(), expected.float().cpu()).mean())
    except EmbedstoreError:
        raise
    except Exception as error:  # a kernel that is missing or broken may raise anything
        if is_out_of_memory(error):
            raise
        return f"it failed ({first_line(error)})"
    if cosine >= floor:
        return None
    return f"its vectors have a cosine of {cosine:.4f} to the plain ones"


def best_seconds(attempt: Callable[[], Tensor], *, to_beat: float = 0) -> float:
    """Times an attempt, and stops early once it is quicker than `to_beat`.

    The best of a few tries counts, because a first one plans its kernels, and any may lose its core for a while.
    """
    times: list[float] = []
    while len(times) < MAX_TIMINGS:
        started = time.perf_counter()
        attempt().cpu()  # which waits for the device
        times.append(time.perf_counter() - started)
        if times[-1] < to_beat or (len(times) >= 2 and sum(times) > TIMING_BUDGET):
            break
    return min(times)


def slowness(attempt: Callable[[], Tensor], baseline_seconds: float) -> str | None:
    """Returns a reason if the attempt is slower than the baseline, and otherwise None."""
    seconds = best_seconds(attempt, to_beat=baseline_seconds + NOISE)
    if seconds > baseline_seconds + NOISE:
        return f"it is slower ({seconds * 1000:.0f} ms against {baseline_seconds * 1000:.0f})"
    return None


def turn_off(step: str, reason: str) -> None:
    """Warns that the run goes on without a step."""
    log.warning("Going on without %s, because %s.", step, reason)


@torch.inference_mode()
def verify_engine(
    wanted: Engine,
    build: Callable[[Engine], Tower],
    run: Callable[[Tower, Engine, int], Tensor],
    *,
    inputs: int,
    name: str,
    fast: bool = False,
) -> tuple[Engine, Tower]:
    """Returns the engine `wanted` and its tower, less each step that fails, is slower, or disagrees with float32.

    `run(tower, engine, n)` gives the vectors of n inputs, which repeat after the first `inputs`. A full pass is
    remembered under the tower's `name`, so a later start only checks that the tower runs.
    """
    trial = Trial(wanted, build, run, inputs, fast)
    key = f"{name} {wanted} {wanted.careful} {fast} {_machine_key(wanted.device)}"
    if not _speedups(wanted):
        return wanted, trial.tower(wanted)
    if Cache("proofs").get([key]) and trial.runs(wanted):
        return wanted, trial.tower(wanted)
    engine = trial.best_engine()
    if engine == wanted:
        Cache("proofs").put({key: b"passed"})
    return engine, trial.tower(engine)


class Trial(Generic[Tower]):
    """Compares engines with float32 on the CPU, with one tower in memory at a time."""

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
        """Returns the engine's tower. Any other tower is dropped before this one is built."""
        if engine not in self._towers:
            self._towers.clear()
            self._towers[engine] = self._build(engine)
        return self._towers[engine]

    def runs(self, engine: Engine) -> bool:
        """Says whether the engine gives a finite vector at all."""
        try:
            return bool(self._vectors(engine, 1).isfinite().all())
        except Exception:  # the full trial meets it again, and says what it is
            return False

    def best_engine(self) -> Engine:
        """Returns the wanted engine with only those steps that pass."""
        plain = Engine(torch.device("cpu"))
        self.tower(plain)
        started = time.perf_counter()
        expected = self._vectors(plain, self._inputs)
        plain_seconds = time.perf_counter() - started

        steps = _speedups(self._wanted)
        # A CPU takes seconds over each step, so it tries them all at once first.
        last_step = list(steps)[-1]
        if self._wanted.device.type == "cpu" and not self._disagreement(self._wanted, last_step, expected):
            attempt = partial(self._vectors, self._wanted, self._inputs)
            if not slowness(attempt, plain_seconds):
                return self._wanted
        return self._add_one_by_one(steps, expected)

    def _add_one_by_one(self, steps: dict[str, dict[str, Any]], expected: Tensor) -> Engine:
        """Starts from float32 on the device, and keeps each step that agrees with `expected` and is no slower."""
        engine = Engine(self._wanted.device, careful=self._wanted.careful)
        for step, changes in steps.items():
            candidate = replace(engine, **changes)
            if step == "half precision" and not self._wanted.automatic:
                count = 1
                baseline_seconds = math.inf  # the user asked for it, so it need not be faster
            else:
                count, baseline_seconds = self._time_baseline(engine)
            reason = self._disagreement(candidate, step, expected) or self._slowness(candidate, count, baseline_seconds)
            if reason:
                turn_off(step, reason)
            else:
                engine = candidate
        return engine

    def _vectors(self, engine: Engine, count: int) -> Tensor:
        return self._run(self.tower(engine), engine, count)

    def _disagreement(self, engine: Engine, step: str, expected: Tensor) -> str | None:
        """Checks the engine's vectors on all the inputs or, if those do not fit in memory, on the first."""
        floor = MIN_FAST_COSINE if self._fast else MIN_COSINES[step]
        try:
            return disagreement(partial(self._vectors, engine, len(expected)), expected, floor)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        return disagreement(partial(self._vectors, engine, 1), expected[:1], floor)

    def _time_baseline(self, engine: Engine) -> tuple[int, float]:
        """Returns the size of a batch that fits in memory, and its seconds. Those are infinite if none fits."""
        count = self._inputs if engine.device.type == "cpu" else GPU_TIMING_BATCH
        while count:
            try:
                return count, best_seconds(partial(self._vectors, engine, count))
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                count //= 2
        return 1, math.inf

    def _slowness(self, engine: Engine, count: int, baseline_seconds: float) -> str | None:
        try:
            return slowness(partial(self._vectors, engine, count), baseline_seconds)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return "it needs more memory"


def _speedups(engine: Engine) -> dict[str, dict[str, Any]]:
    """Returns the steps from plain float32 to this engine: each one's name, and the fields that it sets."""
    steps: dict[str, dict[str, Any]] = {}
    if engine.packed:
        steps["oneDNN"] = {"packed": True}
    if engine.dtype != torch.float32:
        steps["half precision"] = {"dtype": engine.dtype}
    if engine.eight_bits:
        name = "int8" if engine.device.type == "cpu" else "FP8"
        steps[name] = {"eight_bits": True}
    return steps


def _machine_key(device: torch.device) -> str:
    """Names all that a pass depends on besides the model: the host, the processor, torch and this installation."""
    is_cuda = device.type == "cuda"
    processor = torch.cuda.get_device_name(device) if is_cuda else torch.backends.cpu.get_cpu_capability()
    return f"{platform.node()} {processor} {torch.__version__} {Path(__file__).stat().st_mtime_ns}"
