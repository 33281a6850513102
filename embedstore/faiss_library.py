"""Loads FAISS so that it can share a process with torch. Import FAISS from here, and never directly.

On macOS, each of the two wheels has its own copy of the OpenMP runtime. The second copy to start aborts the process.
If it is told to go on, its worker threads crash, because they call into the first copy (pytorch/pytorch#149201). The
maintainers' cure is a single runtime, which pip's wheels cannot give. So torch's copy is loaded first, and FAISS's
never starts a worker thread.
"""

import ctypes
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

__all__ = ["faiss"]


def _find_torch_openmp() -> Path | None:
    """Returns the OpenMP runtime that torch's wheel includes, if there is one. It does not import torch."""
    torch_spec = importlib.util.find_spec("torch")
    if torch_spec is None or not torch_spec.origin:
        return None
    runtime = Path(torch_spec.origin).parent / "lib/libomp.dylib"
    return runtime if runtime.exists() else None


def _import_on_macos() -> Any:
    """Starts torch's OpenMP runtime, and then imports FAISS with its runtime limited to one thread."""
    runtime = _find_torch_openmp()
    if runtime is None:
        return importlib.import_module("faiss")  # conda's packages share one runtime
    os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")
    ctypes.CDLL(str(runtime)).omp_get_max_threads()  # a runtime reads its settings at its first call

    previous_threads = os.environ.get("OMP_NUM_THREADS")
    os.environ["OMP_NUM_THREADS"] = "1"
    try:
        module = importlib.import_module("faiss")
        module.omp_get_max_threads()  # so that it reads the limit before the variable is restored
        return module
    finally:
        if previous_threads is None:
            del os.environ["OMP_NUM_THREADS"]
        else:
            os.environ["OMP_NUM_THREADS"] = previous_threads


faiss: Any = _import_on_macos() if sys.platform == "darwin" else importlib.import_module("faiss")
