"""Defines the errors that a user can put right. Any other exception is a bug, and keeps its traceback."""

from collections.abc import Collection
from itertools import islice

# The advice in any message about stored images that cannot be read.
IF_MOVED = "If the images have moved, run `embedstore relocate STORE PLACE`"


class EmbedstoreError(Exception):
    """Says, in one line, what was found, what was expected and what to do."""


class SpaceMismatch(EmbedstoreError):
    """Vectors of two different models were about to be mixed or compared."""


class Locked(EmbedstoreError):
    """Another run is writing to the store."""

    def __init__(self, root: str) -> None:
        super().__init__(f"Another run is writing to {root}. Wait for it to finish.")


class NoPromise(EmbedstoreError):
    """Calibration found no threshold that can promise the requested precision.

    `trade_off` is an Arrow table of thresholds, with the coverage and the accuracy of each.
    """

    def __init__(self, message: str, trade_off: object = None) -> None:
        super().__init__(message)
        self.trade_off = trade_off


class Damaged(EmbedstoreError):
    """A file's bytes are at fault, rather than the disk or the network on the way to them."""

    def __init__(self, file: str, reason: str, fix: str = "") -> None:
        super().__init__(file, reason, fix)
        self.file = file
        self.reason = reason
        self.fix = fix

    def __str__(self) -> str:
        return f"Cannot use {self.file}: {self.reason}. {self.fix}".strip()


def first_line(error: BaseException) -> str:
    """Returns the first line of another library's error, to quote in one of ours."""
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        text = error.strerror  # which leaves out the error number and the file name
    line, _, _ = text.strip().partition("\n")
    return line or type(error).__name__


def a_few(names: Collection[str], limit: int = 3) -> str:
    """Lists the first names for a message, as in `'a', 'b', 'c' and 7 more`."""
    shown = ", ".join(repr(name) for name in islice(names, limit))
    if len(names) <= limit:
        return shown
    return f"{shown} and {len(names) - limit:,} more"


def check_count(option: str, value: int) -> None:
    """Refuses a value below 1."""
    if value < 1:
        raise EmbedstoreError(f"{option} is {value}. Expected 1 or more.")


def check_fraction(option: str, value: float | None, *, ends: bool = True) -> None:
    """Refuses a value outside the range from 0 to 1. With `ends=False`, it refuses 0 and 1 too. None is accepted."""
    if value is None:
        return
    if ends and not 0 <= value <= 1:
        raise EmbedstoreError(f"{option} is {value}. Expected a number from 0 to 1.")
    if not ends and not 0 < value < 1:
        raise EmbedstoreError(f"{option} is {value}. Expected a number between 0 and 1.")


def check_choice(option: str, value: str, choices: Collection[str]) -> None:
    """Refuses a value that is not among `choices`."""
    if value not in choices:
        raise EmbedstoreError(f"{option} is {value!r}. Choose one of: {', '.join(choices)}.")
