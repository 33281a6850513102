"""Gives classes and tags to stored vectors."""
