"""The objects for interactive work: a store whose methods return tables, and pictures of any such table."""
