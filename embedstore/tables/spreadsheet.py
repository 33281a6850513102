"""Escapes CSV cells that a spreadsheet would run as a formula, such as a file named =cmd(...)."""

import re

# A formula starts with =, @, a tab, a carriage return, or a sign that does not begin a plain number. Apostrophes may
# come first, so that a value which already looks escaped is escaped again and reads back unchanged.
FORMULA = re.compile(r"'*([=@\t\r]|[-+](?![\d.]*$))")


def as_text(value: str) -> str:
    """Puts an apostrophe, a spreadsheet's mark for text, before a value that looks like a formula."""
    return f"'{value}" if FORMULA.match(value) else value


def unescape_formula(cell: str) -> str:
    """Undoes `as_text`, so that a CSV of ours reads back as what was written."""
    return cell[1:] if cell[:1] == "'" and FORMULA.match(cell) else cell
