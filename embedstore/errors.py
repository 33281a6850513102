"""The errors that a user can put right. Any other exception is a bug and keeps its traceback."""

from collections.abc import Collection


class EmbedstoreError(Exception):
    """Says, in one line, what was found, what was expected and what to do."""


class SpaceMismatch(EmbedstoreError):
    """Vectors of two different models were about to be mixed or compared."""


class Locked(EmbedstoreError):
    """Another run is writing to the store."""

    def __init__(self, root: str) -> None:
        super().__init__(f"Another run is writing to {root}. Wait for it to finish.")


class NoPromise(EmbedstoreError):
    """`trade_off` is an Arrow table of thresholds, with the coverage and the accuracy of each."""

    def __init__(self, message: str, trade_off: object = None) -> None:
        super().__init__(message)
        self.trade_off = trade_off


class Damaged(EmbedstoreError):
    """A file's own bytes are at fault, rather than the disk or the network on the way to them."""

    def __init__(self, file: str, reason: str, fix: str = "") -> None:
        super().__init__(file, reason, fix)
        self.file, self.reason, self.fix = file, reason, fix

    def __str__(self) -> str:
        return f"Cannot use {self.file}: {self.reason}. {self.fix}".strip()


def first_line(error: BaseException) -> str:
    """Another library's error, cut to fit in one of ours."""
    text = (error.strerror if isinstance(error, OSError) else None) or str(error)
    return text.strip().partition("\n")[0] or type(error).__name__


def a_few(names: Collection[str], limit: int = 3) -> str:
    """`'a', 'b', 'c' and 7 more`, for a message."""
    shown = ", ".join(repr(name) for name, _ in zip(names, range(limit), strict=False))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def check_count(option: str, value: int) -> None:
    if value < 1:
        raise EmbedstoreError(f"{option} is {value}. Expected 1 or more.")


def check_share(option: str, value: float | None, *, ends: bool = True) -> None:
    if value is not None and not (0 <= value <= 1 if ends else 0 < value < 1):
        raise EmbedstoreError(f"{option} is {value}. Expected a number {'from 0 to' if ends else 'between 0 and'} 1.")


def check_choice(option: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise EmbedstoreError(f"{option} is {value!r}. Choose one of: {', '.join(choices)}.")
