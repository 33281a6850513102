"""Exports answers as rows for a spreadsheet, or as images sorted into folders."""
