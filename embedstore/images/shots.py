"""Chooses which frames of a video to store, from tiny copies of them and before any model runs.

The video is looked at once or twice a second. Each shot gives its first frame. While its picture keeps changing, it
gives further frames at ever longer intervals. The limits were chosen on UCF101's Basketball, JumpingJack and
WalkingWithDog. Differences are in levels from 0 to 255.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from embedstore.images.video import TOLERANCE, Frame, Video

LOOKS_PER_SECOND = 2  # at most
MAX_UNSEEN_SECONDS = 1.1  # so a shot of three seconds is seen twice. A camera's keyframes alone are often enough.

GRID = 32  # a frame is reduced to GRID x GRID cells
SAMPLES = 6  # pixels that are averaged along each side of a cell
CHANGED_LEVELS = 16  # a cell has changed if a channel differs by more. Noise and compression stay below it.
CHANGED_SHARE = 0.01  # two frames differ if more of their cells have changed. A clock in the corner stays below it.
CUT_RATIO = 1.25  # a cut changes the picture this many times as much as the next step, and any step of its shot
MIN_CUT_LEVELS = 8  # and by at least this much on average,
SLIGHT_CUT_RATIO = 8  # unless it stands out by this much, as from one slide of text to the next
HELD_SECONDS = 2  # a single frame that is shown for so long is a shot by itself
COLOUR_LEVELS = 4  # of each channel, in a histogram
NEW_COLOURS = 0.25  # a frame starts a shot if this share of its colours is in none of the present shot's frames
STILL_SECONDS = 5  # whatever moves after so long a rest starts a shot, as when an animal walks up to a camera trap
FIRST_INTERVAL = 4  # seconds from a shot's first frame until it may give another
INTERVAL_GROWTH = 3  # each further interval is this many times as long as the last gap between two of them


class Look(NamedTuple):
    """A frame, with the tiny copy that it is judged by."""

    frame: Frame
    cells: NDArray[np.float32]  # [GRID, GRID, 3]
    colours: NDArray[np.float64]  # a histogram that sums to 1
    step: float  # the mean difference from the look before
    has_moved: bool  # it differs from the look before


def looked_at(video: Video, rate: float | None) -> Iterator[tuple[Frame, bool]]:
    """Yields each frame that is looked at, and whether to store it. With a `rate`, that many a second are stored."""
    if rate:
        frames = video.skim(lambda time: _next_tick(time, rate), is_exact=True)
        return ((frame, True) for frame in _shown_at_ticks(frames, rate, video))
    frames = video.skim(lambda time: time + MAX_UNSEEN_SECONDS, is_exact=False)
    return choose(looks_of(_shown_at_ticks(frames, LOOKS_PER_SECOND, video)))


def looks_of(frames: Iterable[Frame]) -> Iterator[Look]:
    """Reduces each frame to a look."""
    reformatter = VideoReformatter()
    side = GRID * SAMPLES
    previous = None
    for frame in frames:
        small = reformatter.reformat(frame.image, side, side, "rgb24", interpolation="POINT", threads=1).to_ndarray()
        rows = small.reshape(GRID, SAMPLES, side, 3).sum(1, dtype=np.float32)
        cells = rows.reshape(GRID, GRID, SAMPLES, 3).sum(2) / SAMPLES**2
        if previous is None:
            previous = cells
        step = float(np.abs(cells - previous).mean())
        yield Look(frame, cells, _histogram(cells), step, _differ(cells, previous))
        previous = cells


def choose(looks: Iterator[Look]) -> Iterator[tuple[Frame, bool]]:
    """Yields each look's frame, and whether to store it."""
    previous = next(looks, None)
    if previous is None:
        return
    shot = Shot(previous)
    yield previous.frame, True

    look = next(looks, None)
    while look:
        following = next(looks, None)
        if shot.is_ended_by(look, is_cut=_is_cut(previous, look, following)):
            shot = Shot(look)
            yield look.frame, True
        else:
            yield look.frame, shot.takes(look)
        previous = look
        look = following


class Shot:
    """What has been stored of the present shot."""

    def __init__(self, first: Look) -> None:
        self._cells = [first.cells]
        self._colours = [first.colours]
        self._interval: float = FIRST_INTERVAL
        self._stored_at = first.frame.time
        self._moved_at = first.frame.time
        self._largest_step = 0.0

    def is_ended_by(self, look: Look, *, is_cut: bool) -> bool:
        """Returns whether a look is the first of another shot. `is_cut` is what the steps around it suggest."""
        starts_to_move = look.has_moved and look.frame.time - self._moved_at >= STILL_SECONDS
        is_cut = is_cut and look.has_moved and look.step > CUT_RATIO * self._largest_step
        new_colours = min(1 - np.minimum(look.colours, colours).sum() for colours in self._colours)
        if is_cut or starts_to_move or new_colours > NEW_COLOURS:
            return all(_differ(look.cells, cells) for cells in self._cells)
        return False

    def takes(self, look: Look) -> bool:
        """Adds a look to the shot, and returns whether its frame is to be stored."""
        time = look.frame.time
        self._largest_step = max(self._largest_step, look.step)
        if look.has_moved:
            self._moved_at = time
        if time - self._stored_at < self._interval or not _differ(look.cells, self._cells[-1]):
            return False
        self._cells.append(look.cells)
        self._colours.append(look.colours)
        self._interval = INTERVAL_GROWTH * (time - self._stored_at)
        self._stored_at = time
        return True


def _is_cut(previous: Look, look: Look, following: Look | None) -> bool:
    """Returns whether the step to a look stands out from the steps around it."""
    if look.frame.time - previous.frame.time >= HELD_SECONDS:
        return True
    if following is None:
        return False
    if following.frame.time - look.frame.time >= HELD_SECONDS:
        return True
    usual_step = max(previous.step, following.step)
    ratio = CUT_RATIO if look.step >= MIN_CUT_LEVELS else SLIGHT_CUT_RATIO
    return look.step > ratio * usual_step


def _differ(cells: NDArray[np.float32], others: NDArray[np.float32]) -> bool:
    has_changed = (np.abs(cells - others) > CHANGED_LEVELS).any(axis=2)
    return bool(has_changed.mean() > CHANGED_SHARE)


def _histogram(cells: NDArray[np.float32]) -> NDArray[np.float64]:
    """Returns each colour's share. A cell is divided among its nearest colours, so a slight change counts little."""
    positions = cells.reshape(-1, 3, 1) * ((COLOUR_LEVELS - 1) / 255)
    weights = (1 - np.abs(positions - np.arange(COLOUR_LEVELS))).clip(min=0)  # [cells, channels, levels]
    counts = np.einsum("cr,cg,cb->rgb", weights[:, 0], weights[:, 1], weights[:, 2])
    return np.asarray(counts.ravel() / len(positions))


def _shown_at_ticks(frames: Iterator[Frame], rate: float, video: Video) -> Iterator[Frame]:
    """Yields the first frame, and each that is on the screen at a multiple of 1 / rate. None is yielded twice."""
    shown = next(frames, None)
    is_first = True
    for frame in frames:
        assert shown
        if frame.time < shown.time + TOLERANCE:
            continue
        if is_first or _spans_a_tick(shown.time, frame.time, rate):
            yield shown
        shown = frame
        is_first = False
    if shown and (is_first or _spans_a_tick(shown.time, video.end, rate)):
        yield shown


def _spans_a_tick(start: float, end: float, rate: float) -> bool:
    return math.ceil((start - TOLERANCE) * rate) < math.ceil((end - TOLERANCE) * rate)


def _next_tick(time: float, rate: float) -> float:
    """Returns the first multiple of 1 / rate that is clearly after a time."""
    return (math.floor((time + TOLERANCE) * rate) + 1) / rate
