"""Runs the contenders of a benchmark in turns, so that a change in the machine's speed affects them all alike."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

Result = TypeVar("Result")


def run_interleaved(programs: Mapping[str, Callable[[], Result]], rounds: int) -> dict[str, list[Result]]:
    """Calls every program once in each round, and returns the results of each by its name."""
    results: dict[str, list[Result]] = {name: [] for name in programs}
    for _ in range(rounds):
        for name, program in programs.items():
            results[name].append(program())
    return results


def median_ratio(values: Sequence[float], baseline_values: Sequence[float]) -> float:
    """Divides each round's value by the baseline's in the same round, and returns the median."""
    return statistics.median(value / baseline for value, baseline in zip(values, baseline_values, strict=True))
