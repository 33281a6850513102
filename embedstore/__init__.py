"""Classify, tag and search a pile of images without training. The names in `__init__.pyi` are the whole public API."""

import logging
import os
import sys

import lazy_loader

if sys.platform == "win32":  # the store's locks and the decoders' shared memory are those of POSIX
    raise SystemExit("embedstore does not run on Windows itself. Install it in WSL: https://aka.ms/wsl")

# These clients would report how they are used. The hub's reads its switch when imported, which is never before this.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
logging.getLogger(__name__).addHandler(logging.NullHandler())

# Each job is imported when first used, so that none pays for, or even needs, the libraries of another.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
