"""Finds how many CPU cores and how much memory this process can really use."""

import math
import os
from contextlib import suppress
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def visible_cores() -> int:
    """Returns the number of cores that this process may be scheduled on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def usable_cores() -> int:
    """Returns the visible cores, or fewer under a CPU quota: a container may see 64 and be allowed the time of 4."""
    limits: list[float] = [visible_cores()]
    for group in _control_groups():
        match _cpu_quota(group):
            case [quota, period] if quota > 0:  # cgroup v1 writes -1 for no limit
                limits.append(quota / period)
    return max(1, math.ceil(min(limits)))


def usable_memory() -> int:
    """Returns the machine's memory in bytes, or a container's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups():
        limits += _numbers_in(CGROUPS / group / "memory.max")  # cgroup v2
        limits += _numbers_in(CGROUPS / "memory" / group / "memory.limit_in_bytes")  # cgroup v1
    return min(limits)


def _cpu_quota(group: Path) -> list[int]:
    """Returns the CPU time that a control group may use in each period, and that period, if its files give them."""
    if numbers := _numbers_in(CGROUPS / group / "cpu.max"):  # cgroup v2
        return numbers
    folder = CGROUPS / "cpu" / group  # cgroup v1
    return _numbers_in(folder / "cpu.cfs_quota_us") + _numbers_in(folder / "cpu.cfs_period_us")


def _control_groups() -> set[Path]:
    """Returns this process's control groups and all the groups above them, each of which may set a limit."""
    groups = {Path()}
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _hierarchy, _controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            groups.update([group, *group.parents])
    return groups


def _numbers_in(file: Path) -> list[int]:
    """Returns the numbers in a control group's file. There are none if it is missing or says "max"."""
    try:
        return [int(word) for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
