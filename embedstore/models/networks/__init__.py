"""The forward passes, for inference."""
