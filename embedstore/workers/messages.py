"""What passes between the coordinator and a worker, in this process or on another machine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from embedstore.footer import Space
from embedstore.sources.items import Item
from embedstore.vectors import Vectors


@dataclass(frozen=True)
class Settings:
    space: Space
    precision: str
    fast: bool
    compile: bool


@dataclass(frozen=True, slots=True)
class Task:
    item: Item
    part: int | None  # where the store has a row for this uri already
    force: bool = False  # encode it even if its bytes seem known


@dataclass(frozen=True, slots=True)
class Encoded:
    content_hash: str
    size: int
    width: int
    height: int
    embedding: Vectors
    encoder: str


@dataclass(frozen=True, slots=True)
class Seen:
    """The store has these bytes, or is about to. The worker did not even decode them."""

    content_hash: str
    size: int


@dataclass(frozen=True, slots=True)
class Failed:
    error: str
    was_read: bool  # then the bytes are at fault, and a row made from earlier ones is wrong


Outcome = Encoded | Seen | Failed


@dataclass(frozen=True)
class Appetite:
    """How to keep a worker busy."""

    batch: int = 8
    at_once: int = 2


@dataclass(frozen=True)
class Results:
    outcomes: list[Outcome]  # one for each task, in order
    seconds: dict[str, float]  # by stage
    appetite: Appetite


class WorkerLost(Exception):
    """The worker died with these tasks in hand. It may come back."""


class Worker(Protocol):
    def wait_until_ready(self) -> bool:
        """False if it is not yet, or not any more. It is given no tasks meanwhile."""

    def encode(self, tasks: Sequence[Task]) -> Results: ...
    def close(self) -> None: ...
