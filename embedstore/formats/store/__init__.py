"""STORE: a folder of Parquet parts, with one row and one vector for each image."""
