"""A spreadsheet would run a file named =cmd(...) as a formula. An apostrophe before it is their mark for text."""

import re

FORMULA = re.compile(r"'*([=@\t\r]|[-+](?![\d.]*$))")


def as_text(value: str) -> str:
    return f"'{value}" if FORMULA.match(value) else value


def unmarked(cell: str) -> str:
    """Undoes `as_text`, so that a CSV of ours reads back as what was written."""
    return cell[1:] if cell[:1] == "'" and FORMULA.match(cell) else cell
