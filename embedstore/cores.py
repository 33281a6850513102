"""How many CPU cores this process can really use."""

import math
import os
from contextlib import suppress
from pathlib import Path

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    """A container may see 64 cores and be allowed the time of 4."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.ceil(min(visible, *_quotas(), math.inf)))


def _quotas() -> list[float]:
    """Those of this process's control group and of each group around it, in cgroup v2 and v1."""
    groups, quotas = {Path()}, []
    with suppress(OSError):
        own = [Path(line.split(":", 2)[2].lstrip("/")) for line in MEMBERSHIP.read_text().splitlines()]
        groups |= {each for group in own for each in (group, *group.parents)}
    for group in groups:
        for files in (
            [CGROUPS / group / "cpu.max"],
            [CGROUPS / "cpu" / group / f"cpu.cfs_{x}_us" for x in ("quota", "period")],
        ):
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                quotas += [quota / period] * (quota > 0)
    return quotas
