"""FAISS, loaded so that it can share a process with torch. Import it from here, and never directly.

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


def _import_on_macos() -> Any:
    torch = importlib.util.find_spec("torch")  # which does not import it
    if not (torch and torch.origin and (runtime := Path(torch.origin).parent / "lib/libomp.dylib").exists()):
        return importlib.import_module("faiss")  # conda's packages share one runtime
    os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")
    ctypes.CDLL(str(runtime)).omp_get_max_threads()  # a runtime reads its settings at its first call

    users_threads = os.environ.get("OMP_NUM_THREADS")
    os.environ["OMP_NUM_THREADS"] = "1"
    try:
        module = importlib.import_module("faiss")
        module.omp_get_max_threads()
        return module
    finally:
        if users_threads is None:
            del os.environ["OMP_NUM_THREADS"]
        else:
            os.environ["OMP_NUM_THREADS"] = users_threads


faiss: Any = _import_on_macos() if sys.platform == "darwin" else importlib.import_module("faiss")
