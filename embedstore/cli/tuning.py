"""Tunes the garbage collector and the allocator. These affect the whole process, so the library leaves them alone."""

import ctypes
import gc
import platform

# The numbers of glibc's parameters for mallopt().
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_ARENA_MAX = -8

# A run makes millions of small objects and hardly a cycle. By default Python looks for one after every 700.
GC_THRESHOLD = 200_000

# glibc hands each large tensor back to the kernel, and then takes a page fault for every 4 kB of the next one.
# Blocks smaller than this stay with the process instead.
MALLOC_THRESHOLD_BYTES = 1 << 30


def tune_process() -> None:
    """Applies the settings. Call it before any library starts a thread.

    Such a thread would get an arena of its own, which a later thread might be given too.
    """
    gc.set_threshold(GC_THRESHOLD)
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, MALLOC_THRESHOLD_BYTES)
        mallopt(M_TRIM_THRESHOLD, MALLOC_THRESHOLD_BYTES)
        mallopt(M_ARENA_MAX, 1)  # other threads' arenas are made of 64 MB pieces that heed neither setting
