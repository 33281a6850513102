"""Timing a whole process, and weighing it together with its children."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Measured:
    seconds: float
    megabytes: float  # the peak of the resident memory of the process tree, sampled ten times a second
    output: str


def measure(*arguments: object, python: str = sys.executable) -> Measured:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen([python, *map(str, arguments)], stdout=output, stderr=errors)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=0.1)
        seconds = time.perf_counter() - started
        for stream in (output, errors):
            stream.seek(0)
        if process.returncode:
            raise RuntimeError(f"{arguments} failed:\n{errors.read()[-3000:]}")
        return Measured(seconds, peak / 1e6, output.read())
