"""What can be learnt from stored vectors, in NumPy alone."""
