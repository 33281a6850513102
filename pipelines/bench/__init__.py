"""Holds the benchmarks. Those that take the product apart reach below its public API."""
