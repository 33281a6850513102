"""Turns images and texts into vectors. Only running a model imports torch: describing one does not."""

PRECISIONS = ("auto", "float32", "float16", "bfloat16")
