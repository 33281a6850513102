"""Improves an index from a collection and from a few labels."""
