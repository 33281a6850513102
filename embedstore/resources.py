"""How many CPU cores and how much memory this process can really use."""

import math
import os
from contextlib import suppress
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def visible_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def usable_cores() -> int:
    """The visible cores, or fewer under a CPU quota: a container may see 64 and be allowed the time of 4."""
    limits: list[float] = [visible_cores()]
    for group in _control_groups():
        version_2 = _numbers_in(CGROUPS / group / "cpu.max")
        folder = CGROUPS / "cpu" / group
        version_1 = _numbers_in(folder / "cpu.cfs_quota_us") + _numbers_in(folder / "cpu.cfs_period_us")
        match version_2 or version_1:
            case [quota, period] if quota > 0:
                limits.append(quota / period)
    return max(1, math.ceil(min(limits)))


def usable_memory() -> int:
    """The machine's memory in bytes, or a container's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups():
        limits += _numbers_in(CGROUPS / group / "memory.max")
        limits += _numbers_in(CGROUPS / "memory" / group / "memory.limit_in_bytes")
    return min(limits)


def _control_groups() -> set[Path]:
    """This process's control groups and all the groups above them, each of which may set a limit."""
    groups = {Path()}
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            groups.update([group, *group.parents])
    return groups


def _numbers_in(file: Path) -> list[int]:
    """The numbers in a control group's file. There are none if it is missing or says "max"."""
    try:
        return [int(word) for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
