"""Brings vectors that another program made into a store."""
