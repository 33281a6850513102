"""Answers as others receive them: rows for a spreadsheet, or images sorted into folders."""
