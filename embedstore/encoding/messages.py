"""What passes between the coordinator and a worker, in this process or on another machine. Never an image's bytes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import pyarrow as pa

from embedstore.formats.footer import Space
from embedstore.formats.store.extras import Extra
from embedstore.formats.store.fragments import Kind
from embedstore.sources.items import Failure, Item
from embedstore.sources.source import Source

if TYPE_CHECKING:  # every loader imports this module, and most never meet a box
    from embedstore.sources.annotations import Box

MAX_BATCH = 256  # images. A slot has room for the pixels of this many.
MAX_SLOTS = 128  # batches in flight for one worker, however many cores it has


@dataclass(frozen=True)
class CutOptions:
    """Which files are cut into frames or pages."""

    video: bool = False
    fps: float | None = None  # None: the frames that differ
    pages: bool = False

    @property
    def kinds(self) -> frozenset[Kind]:
        return frozenset(kind for kind, is_on in ((Kind.FRAMES, self.video), (Kind.PAGES, self.pages)) if is_on)

    def recipe(self, kind: Kind) -> str:
        """Returns how a video or a document is cut."""
        return f"{kind}:{self.fps:g}" if kind is Kind.FRAMES and self.fps else str(kind)


@dataclass(frozen=True)
class Cut:
    """An order to cut one file into fragments."""

    file: Item
    position: int  # in `Read.items`
    recipe: str
    boxes: tuple["Box", ...] = ()
    box_columns: tuple[str, ...] = ()  # the names for a box's category and confidence
    labels_boxes: bool = False  # a box's category is its label too


@dataclass(frozen=True)
class Settings:
    """The model that a worker runs, and how."""

    space: Space
    precision: str
    fast: bool
    compile: bool | None  # None: only if the job is long enough
    extras: frozenset[Extra] = frozenset()  # the extra vectors to make, as far as the model can
    cuts: CutOptions = field(default_factory=CutOptions)


@dataclass(frozen=True)
class ShardRange:
    """A range of consecutive entries of a container's listing."""

    source: Source
    start: int
    count: int


@dataclass(frozen=True)
class Read:
    """The images that now lie in one of the worker's slots, and those that could not be read."""

    items: list[Item] = field(default_factory=list)
    content_hashes: list[str] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    has_ended: bool = False  # the container has nothing after this range, or the cut files have no more fragments
    seconds: float = 0
    kinds: dict[str, Kind] = field(default_factory=dict)  # by uri, of the items that are videos or documents
    counts: Counter[str] = field(default_factory=Counter)  # of the boxes that were left out or cut off

    def extend(self, other: "Read") -> None:
        """Appends what another call has read into the same slot."""
        self.items.extend(other.items)
        self.content_hashes.extend(other.content_hashes)
        self.failures.extend(other.failures)
        self.kinds.update(other.kinds)
        self.counts.update(other.counts)


@dataclass(frozen=True)
class Encoded:
    """The result of encoding one batch. Each image is named by its position in `Read.items`."""

    positions: list[int]
    columns: pa.Table  # CONTENT_COLUMNS, a row for each of `positions`
    errors: dict[int, str]  # why the others cannot be decoded
    seconds: dict[str, float]  # by stage


class WorkerLost(Exception):
    """The worker died, and what it had in hand must go to another."""


class Worker(Protocol):
    """Reads and encodes batches of images on one device.

    A batch takes two calls, so that the coordinator can leave out the bytes that it has a vector for already.
    Calls run side by side, each caller with a slot of its own, so that reading, decoding and the model overlap.
    """

    cores: int

    def is_ready(self) -> bool:
        """Returns whether the worker can be given work yet. The call may wait for a moment."""

    def read(self, slot: int, images: Sequence[Item] | ShardRange) -> Read:
        """Reads images into a slot, and hashes them."""

    def cut(self, slot: int, cuts: Sequence[Cut], count: int) -> Read:
        """Starts to cut files that the slot has read, or without `cuts` goes on. Returns at most `count` fragments.

        From then on, the positions that `encode` takes are those of these fragments.
        """

    def encode(self, slot: int, positions: Sequence[int], images_left: int) -> Encoded:
        """Encodes the images at these positions of the slot's `Read.items`.

        `images_left` is a guess at this worker's share of the rest of the run.
        """

    def close(self) -> None:
        """Stops the worker and its processes."""


def slots_for(cores: int) -> int:
    """Returns enough slots for every core to decode one batch while others are read, queued and in the model."""
    return min(cores + cores // 2 + 3, MAX_SLOTS)
