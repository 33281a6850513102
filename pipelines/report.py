"""How every recipe prints its figures, and says what they were measured on."""

import os
import platform
import re
import statistics
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

INSTRUCTIONS = ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16", "asimd", "bf16")


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", cpuinfo, re.MULTILINE))
    name = fields.get("model name", platform.processor())
    if "cpu family" in fields:  # a virtual machine's name often leaves out the generation
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    flags = [flag for flag in INSTRUCTIONS if flag in fields.get("flags", fields.get("Features", "")).split()]
    versions = ", ".join(f"{each} {metadata.version(each)}" for each in ("torch", "transformers", "pillow", "pyarrow"))
    return f"{name}, {os.cpu_count()} cores, {' '.join(flags)}; {versions}"


def spread(values: Sequence[float], digits: int = 1) -> str:
    """The median, and the range in brackets."""
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f}-{max(values):,.{digits}f})"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, as the docs have it."""
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
