"""Settings of the whole process. They are the command's to make, and not the library's."""

import ctypes
import gc
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8


def tune_process() -> None:
    """Before any library starts a thread. That thread would get an arena, which a later one might be given too."""
    # A run makes millions of small objects and hardly a cycle. By default Python looks for one after every 700.
    gc.set_threshold(200_000)

    # glibc hands each large tensor back to the kernel, and then takes a page fault for every 4 kB of the next.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 1 << 30)
        mallopt(M_TRIM_THRESHOLD, 1 << 30)
        mallopt(M_ARENA_MAX, 1)  # other threads' arenas are made of 64 MB pieces that heed neither setting
