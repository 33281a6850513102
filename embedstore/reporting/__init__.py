"""The pieces of the HTML report."""
