"""SQL, statistics and the HTML report."""
