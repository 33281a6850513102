"""What is computed from stored vectors alone."""
