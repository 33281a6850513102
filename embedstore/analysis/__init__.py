"""Scores predictions against labels, writes reports, and sets up the views for SQL queries."""
