"""Holds runnable recipes and benchmarks. Run them from the checkout: `python -m pipelines.demo`."""
