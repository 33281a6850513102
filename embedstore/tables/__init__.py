"""Reads and writes tables: Parquet, CSV, JSON Lines and DuckDB."""
