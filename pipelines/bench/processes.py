"""Measures the time of a whole process, and the memory that it takes together with its children."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import psutil

from pipelines.bench.rounds import run_interleaved
from pipelines.report import print_table, spread


@dataclass(frozen=True)
class Measured:
    """Holds what a finished process cost, and what it printed."""

    seconds: float
    megabytes: float  # the peak of the resident memory of the process tree, sampled ten times a second
    output: str


def measure(*arguments: object, python: str = sys.executable) -> Measured:
    """Runs Python with these arguments until it ends. Raises an error with the end of its stderr if it fails."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        peak_bytes = 0
        started = time.perf_counter()
        process = psutil.Popen([python, *map(str, arguments)], stdout=stdout, stderr=stderr)
        while process.poll() is None:
            with suppress(psutil.Error):  # a process may end while it is being looked at
                peak_bytes = max(peak_bytes, _resident_bytes(process))
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=0.1)
        seconds = time.perf_counter() - started

        if process.returncode:
            stderr.seek(0)
            raise RuntimeError(f"{arguments} failed:\n{stderr.read()[-3000:]}")
        stdout.seek(0)
        return Measured(seconds, peak_bytes / 1e6, stdout.read())


def measure_command(*arguments: object) -> Measured:
    """Runs and measures a command of embedstore's."""
    return measure("-m", "embedstore", *arguments)


def compare(title: str, programs: Mapping[str, Callable[[], Measured]], rounds: int) -> None:
    """Runs the programs in interleaved rounds, and prints the time and the peak memory of each."""
    rows = []
    for name, runs in run_interleaved(programs, rounds).items():
        seconds = [run.seconds for run in runs]
        peak_megabytes = max(run.megabytes for run in runs)
        rows.append([name, spread(seconds), f"{peak_megabytes:,.0f}"])
    print_table([title, "Seconds", "Peak MB"], rows)


def _resident_bytes(root: psutil.Process) -> int:
    """Returns the resident memory of a process and all its descendants."""
    processes = [root, *root.children(recursive=True)]
    return sum(process.memory_info().rss for process in processes)
