"""Reads and writes tables: Parquet, CSV, Excel, JSON Lines and DuckDB."""
