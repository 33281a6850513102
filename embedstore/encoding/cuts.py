"""Decides which files are cut into fragments and how, and which of them the store has whole already.

A file is listed, read and hashed like any image. A worker then cuts it, and its fragments are compared with the store
like the members of a container.
"""

import hashlib
import logging
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from embedstore.encoding.backlog import Job
from embedstore.encoding.catalog import Catalog, stamps
from embedstore.encoding.messages import Cut, CutOptions, Read
from embedstore.encoding.stored_fragments import StoredFragment
from embedstore.errors import EmbedstoreError
from embedstore.formats.store.fragments import (
    Kind,
    file_version,
    fragment_version,
    kind_of,
    rectangle_of,
    split_name,
    split_row,
)
from embedstore.formats.store.history import State
from embedstore.formats.store.writer import Writer
from embedstore.images.crops import MARGIN
from embedstore.sources.annotations import Box
from embedstore.sources.boxes import BoxFile
from embedstore.sources.items import UNVERSIONED, Item, kind_of_file, named_as_image

log = logging.getLogger(__name__)

LABELLED = ":labelled"  # ends the recipe of boxes whose categories became their labels
MAX_FPS = 120
BOX_COLUMNS = ("category", "confidence")


class CutPlanner:
    """Answers for the listing and for the workers' threads alike. It never changes the catalog."""

    def __init__(self, catalog: Catalog, options: CutOptions, boxes: BoxFile | None, *, refresh: bool) -> None:
        self.counts: Counter[str] = Counter()  # of what the run should mention
        self._catalog = catalog
        self._options = options
        self._boxes = boxes
        self._refresh = refresh
        self._box_columns = _box_column_names(catalog) if boxes else BOX_COLUMNS
        self._lock = threading.Lock()

    def boxes_of(self, files: Sequence[Item]) -> dict[int, tuple[Box, ...]]:
        """Returns the boxes, perhaps none, of each image that --boxes names, by its position."""
        if not self._boxes:
            return {}
        named = self._boxes.of(files)
        return {position: boxes for position, boxes in named.items() if not kind_of_file(files[position].uri)}

    def finished(self, files: Sequence[Item]) -> dict[int, list[Item]]:
        """Returns by position the fragments of each file that need not be cut again, as a listing would give them."""
        if self._refresh or not len(self._catalog.fragments):
            return {}
        stored_by_file = self._catalog.fragments.of([file.uri for file in files])
        boxes_by_file = self.boxes_of(files)
        finished = {}
        for position, stored in stored_by_file.items():
            file = files[position]
            for last in stored:
                if not last.total or not self._is_wanted(file, last.recipe, boxes_by_file.get(position)):
                    continue
                fragments = self._current(file, [other for other in stored if other.recipe == last.recipe])
                if len(fragments) == last.total and last.name in fragments:
                    finished[position] = list(fragments.values())
        return finished

    def are_finished(self, files: Sequence[Item]) -> bool:
        """Returns whether none of these files, each of which has rows, has to be cut."""
        to_cut = {position for position, boxes in self.boxes_of(files).items() if boxes}
        to_cut.update(self._catalog.fragments.of([file.uri for file in files]))
        return to_cut.issubset(self.finished(files))

    def choose(self, read: Read, job: Job) -> tuple[list[Cut], set[int]]:
        """Returns the cuts to make of what a job has read, and the positions of all that are not encoded whole."""
        if not (read.kinds or self._boxes or len(self._catalog.fragments)):
            return [], set()
        boxes_by_file = self.boxes_of(read.items)
        stored_by_file = self._catalog.fragments.of([item.uri for item in read.items])
        if job.items is None:  # members that nothing has compared with the store yet
            unwanted = set(self.finished(read.items))
        else:
            planned = {item.uri for item in job.items}
            unwanted = {position for position, item in enumerate(read.items) if item.uri not in planned}

        cuts = []
        for position, item in enumerate(read.items):
            if position not in unwanted:
                boxes = boxes_by_file.get(position)
                stored = stored_by_file.get(position, [])
                if cut := self._cut_for(item, position, read.kinds.get(item.uri), boxes, stored):
                    cuts.append(cut)
        return cuts, unwanted | {cut.position for cut in cuts}

    def report(self, counts: Counter[str]) -> None:
        """Says what became of the boxes. `counts` are the workers'."""
        counts = counts + self.counts
        messages = {
            "outside": "%d boxes lie outside their image, and are left out.",
            "clipped": "%d boxes reach beyond their image, and are cut off at its edge.",
            "repeated": "%d boxes have the same edges as a more confident one, and are left out.",
            "not in images": "%d boxes are in videos or PDFs, and are left out.",
        }
        for name, message in messages.items():
            if counts[name]:
                log.warning(message, counts[name])
        if counts["without boxes"]:
            log.info("%d images have no box, and are stored whole.", counts["without boxes"])
        if counts["old boxes"]:
            log.info(
                "%d images were read again, and keep their boxes. To change those, give --boxes.", counts["old boxes"]
            )
        if self._boxes:
            self._boxes.report()

    def _cut_for(
        self, item: Item, position: int, kind: Kind | None, boxes: tuple[Box, ...] | None, stored: list[StoredFragment]
    ) -> Cut | None:
        """Returns how to cut a file of that kind, or None if it is one picture."""
        if boxes and kind is not Kind.FRAMES:
            is_labelled = bool(self._boxes and self._boxes.as_labels)
            return Cut(item, position, self._box_recipe(boxes), boxes, self._box_columns, is_labelled)
        stored_boxes = [_box_of(fragment.name) for fragment in stored if kind_of(fragment.recipe) is Kind.BOXES]
        if stored_boxes and boxes is None:
            self._count("old boxes")
            return Cut(item, position, Kind.BOXES, tuple(stored_boxes))
        if kind:
            if self._boxes:
                self._count("not in images", len(self._boxes.of([item]).get(0, ())))
            return Cut(item, position, self._options.recipe(kind))
        if self._boxes:
            self._count("without boxes")
        return None

    def _is_wanted(self, file: Item, recipe: str, boxes: tuple[Box, ...] | None) -> bool:
        """Returns whether fragments that were cut by a recipe will do. They do unless this run asks for others."""
        if boxes:
            wanted = self._box_recipe(boxes)
            return recipe in (wanted, wanted + LABELLED)
        kind = kind_of(recipe)
        if kind is Kind.BOXES:
            return boxes is None
        if kind in self._options.kinds:
            return recipe == self._options.recipe(kind)
        return not named_as_image(file.uri)  # a TIFF goes back to its first page

    def _current(self, file: Item, stored: list[StoredFragment]) -> dict[str, Item]:
        """Returns by name those stored fragments that are of the file as it is now, and that have good vectors."""
        items = []
        for fragment in stored:
            version = fragment_version(file.version, fragment.recipe, fragment.total)
            items.append(file.fragment(fragment.name, UNVERSIONED if file.version == UNVERSIONED else version))
        rows = self._catalog.rows[[fragment.row for fragment in stored]]
        has_same_stamp = rows["stamp"] == stamps([file.size] * len(items), [item.version for item in items])
        is_current = has_same_stamp & ~rows["outdated"]
        return {fragment.name: item for fragment, item, ok in zip(stored, items, is_current, strict=True) if ok}

    def _box_recipe(self, boxes: tuple[Box, ...]) -> str:
        """Returns a recipe that changes whenever an image's boxes do."""
        digest = hashlib.sha256(repr([MARGIN, *map(tuple, boxes)]).encode()).hexdigest()[:12]
        recipe = f"{Kind.BOXES}:{digest}"
        return recipe + LABELLED if self._boxes and self._boxes.as_labels else recipe

    def _count(self, name: str, count: int = 1) -> None:
        with self._lock:
            self.counts[name] += count


def file_of(row: Item) -> Item:
    """Returns the file of a stored row, as a listing would give it."""
    uri, fragment = split_row(row.uri, row.version)
    if not fragment:
        return row
    return Item(uri, row.source, split_name(row.path)[0], row.size, file_version(row.version))


def _box_of(fragment: str) -> Box:
    x, y, width, height = rectangle_of(fragment)
    return Box("", (x, y, x + width, y + height))


def _box_column_names(catalog: Catalog) -> tuple[str, str]:
    """Returns the columns for a box's category and confidence. Names that the user had before get `box_` in front."""
    taken = {name.lower() for name in catalog.store.user_columns}
    has_boxes = Kind.BOXES in catalog.store.fragment_kinds
    names = []
    for name in BOX_COLUMNS:
        is_the_users = f"box_{name}" in taken or (name in taken and not has_boxes)
        names.append(f"box_{name}" if is_the_users else name)
        if is_the_users and not has_boxes:
            log.warning("You have a column %r, so that of the boxes is called %r.", name, names[-1])
    return names[0], names[1]


def cut_options(root: str, video: bool | None, fps: float | None, pages: bool | None) -> CutOptions:
    """Returns the options that were given, and for the others what the store at `root` remembers."""
    if fps is not None and not 0 <= fps <= MAX_FPS:
        raise EmbedstoreError(
            f"--fps is {fps:g}. Expected up to {MAX_FPS} frames a second, or 0 for those that differ."
        )
    if fps and video is False:
        raise EmbedstoreError("--fps is for videos, and --no-video leaves them out. Give only one of the two.")
    state = State()
    with suppress(OSError):  # opening the store says what is wrong
        state = State.read(root)
    if video is None:
        video = state.video or fps is not None
    return CutOptions(video, state.fps if fps is None else fps or None, state.pages if pages is None else pages)


def remember_options(options: CutOptions, writer: Writer, *, may_turn_off: bool) -> None:
    """Records the options in the store before any work is done, so that a run that is killed leaves them too."""
    state = writer.state
    if not may_turn_off:
        options = CutOptions(options.video or state.video, state.fps, options.pages or state.pages)
    if options != CutOptions(state.video, state.fps, state.pages):
        state.video = options.video
        state.fps = options.fps
        state.pages = options.pages
        writer.save_state()
