"""Prints the figures of every recipe, and says what they were measured on."""

import os
import platform
import re
import statistics
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

# The instruction sets that are named if the CPU has them.
INSTRUCTIONS = ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16", "asimd", "bf16")

# The packages whose versions are named.
PACKAGES = ("torch", "transformers", "pillow", "pyarrow")

# The colours of the charts: one for the result that a chart is about, and one for what it is compared with.
BLUE = "#2563eb"
GREY = "#9ca3af"


def machine() -> str:
    """Describes the CPU and the versions of the main packages, in one line."""
    cpuinfo_file = Path("/proc/cpuinfo")
    cpuinfo = cpuinfo_file.read_text() if cpuinfo_file.exists() else ""
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", cpuinfo, re.MULTILINE))

    name = fields.get("model name", platform.processor())
    if "cpu family" in fields:  # a virtual machine's name often leaves out the generation
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    cpu_flags = fields.get("flags", fields.get("Features", "")).split()  # x86 has "flags", and Arm has "Features"
    instructions = " ".join(flag for flag in INSTRUCTIONS if flag in cpu_flags)
    versions = ", ".join(f"{package} {metadata.version(package)}" for package in PACKAGES)
    return f"{name}, {os.cpu_count()} cores, {instructions}; {versions}"


def spread(values: Sequence[float], digits: int = 1) -> str:
    """Formats the median of some measurements, with their range in brackets."""
    style = f",.{digits}f"
    return f"{statistics.median(values):{style}} ({min(values):{style}}-{max(values):{style}})"


def one_decimal(values: Iterable[float]) -> list[str]:
    """Formats numbers for the cells of a table."""
    return [f"{value:.1f}" for value in values]


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table in Markdown, ready for the docs."""
    print()
    rule = ["---"] * len(header)
    for row in (header, rule, *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
