"""Holds the models' forward passes, for inference."""
