"""Reads what earlier releases stored and brings it up to date, so that the rest of the package knows one format."""
