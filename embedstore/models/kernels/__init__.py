"""Runs the int8 forward pass on x86 CPUs: three kernels, compiled for the CPU at hand when they are first called."""
