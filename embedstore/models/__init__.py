"""From a model's name to vectors. `checkpoint`, `files`, `preprocess` and `decode` work without torch."""

import os

# The hub's client reads this once, when it is imported, and every import of it that we cause comes after this line.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

PRECISIONS = ("auto", "float32", "float16", "bfloat16")
