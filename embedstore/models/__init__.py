"""From a model's name to vectors. Only running a model imports torch: describing one does not."""

PRECISIONS = ("auto", "float32", "float16", "bfloat16")
