"""Cuts one file into frames, pages or boxes in a loader process, a few fragments at a time."""

import hashlib
import io
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, cast

from embedstore.encoding.messages import Cut, Read
from embedstore.errors import EmbedstoreError
from embedstore.formats.store import fragments
from embedstore.formats.store.fragments import Kind, Rectangle
from embedstore.formats.store.labels import Origin
from embedstore.images.crops import MARGIN, CropSource
from embedstore.images.decode import Undecodable, as_undecodable, for_model
from embedstore.images.pages import MAX_PAGES, open_document
from embedstore.images.preprocess import Picture, Preprocess
from embedstore.images.resize import Raster
from embedstore.resources import usable_cores
from embedstore.sources.annotations import Box
from embedstore.sources.items import UNVERSIONED, Failure, Item, unreadable
from embedstore.sources.link_versions import link_version
from embedstore.storage.locations import storage_for

if TYPE_CHECKING:
    from embedstore.storage.http import Web

MAX_SECONDS = 5.0  # after which a call returns what it has, so that it is saved and the loader is known to be alive
CHUNK_BYTES = 1 << 20  # of a video that are hashed at a time
MAX_VIDEO_DOWNLOAD_BYTES = 32 << 30  # from a web address, which may be a live stream that never ends
VIDEO_THREADS = 6  # more than a small machine has cores, since a skipped frame uses up a thread's turn too
MIN_FRAME_SECONDS = 0.001
CLIPPING_TOLERANCE = 1.5  # pixels by which a box may reach beyond its image through rounding alone


class Fragment(NamedTuple):
    """A frame, a page or a box, ready for the model."""

    name: str
    picture: Picture
    file: Item  # with what holds for this fragment alone, such as its label


Steps = Iterator[Fragment | None]  # None only marks a point at which the work may be paused


class Cutter:
    """One file that is being cut."""

    def __init__(self, cut: Cut, data: bytes, file_hash: str, preprocess: Preprocess, exact: bool) -> None:
        """A video that is a file of its own has not been read, and comes without bytes or a hash."""
        self._cut = cut
        self._file = cut.file
        self._data = data
        self._file_hash = file_hash
        self._preprocess = preprocess
        self._exact = exact
        self._failure: Failure | None = None
        self._counts: Counter[str] = Counter()
        self._steps = self._numbered()

    def take(self, count: int) -> tuple[Read, list[Picture]]:
        """Returns up to `count` further fragments, with their pictures. The last call has any failure."""
        read = Read()
        pictures = []
        deadline = time.monotonic() + MAX_SECONDS
        for step in self._steps:
            if step:
                read.items.append(step.file)
                read.content_hashes.append(fragments.fragment_hash(self._file_hash, step.name))
                pictures.append(step.picture)
            if len(pictures) == count or time.monotonic() > deadline:
                return read, pictures
        failures = [self._failure] if self._failure else []
        return replace(read, failures=failures, has_ended=True, counts=self._counts), pictures

    def _numbered(self) -> Steps:
        """Yields the fragments with their own items. The last says how many there are, unless the file has failed."""
        cutters = {Kind.FRAMES: self._frames, Kind.PAGES: self._pages, Kind.BOXES: self._boxes}
        latest: Fragment | None = None  # held back until it is known whether it is the last
        count = 0
        try:
            with as_undecodable():
                for step in cutters[fragments.kind_of(self._cut.recipe)]():
                    if step is None:
                        yield None
                        continue
                    if latest:
                        yield self._with_own_item(latest)
                    latest = step
                    count += 1
        except Undecodable as error:
            self._fail(str(error))
        if latest:
            yield self._with_own_item(latest, None if self._failure else count)
        else:
            self._fail("it has no picture that can be read")

    def _with_own_item(self, fragment: Fragment, count: int | None = None) -> Fragment:
        version = fragments.fragment_version(fragment.file.version, self._cut.recipe, count)
        return fragment._replace(file=fragment.file.fragment(fragment.name, version))

    def _frames(self) -> Steps:
        with ExitStack() as stack:
            video_file: BinaryIO = io.BytesIO(self._data)
            if not self._file_hash:
                try:
                    video_file = stack.enter_context(
                        storage_for(self._file.uri).open(self._file.link or self._file.uri)
                    )
                    source = video_file
                    if "://" in self._file.uri:  # it is downloaded only once, and FFmpeg may seek as it likes
                        video_file = stack.enter_context(tempfile.TemporaryFile())
                    yield from self._hash(source, video_file)
                except (OSError, EmbedstoreError) as error:
                    self._fail(unreadable(error), keeps_rows=True)
                    return
            yield from self._chosen_frames(video_file)

    def _hash(self, source: BinaryIO, copy: BinaryIO) -> Steps:
        """Hashes a video, and writes it to `copy` if that is another file. Leaves `copy` at its start."""
        is_link = self._file.version == UNVERSIONED
        digest = hashlib.sha256()
        size = 0
        while chunk := source.read(CHUNK_BYTES):
            digest.update(chunk)
            size += len(chunk)
            if copy is not source:
                copy.write(chunk)
            if self._file.uri.startswith("http") and size > MAX_VIDEO_DOWNLOAD_BYTES:
                raise OSError(f"it is over the limit of {MAX_VIDEO_DOWNLOAD_BYTES >> 30} GiB for a download")
            yield None
        copy.seek(0)
        self._file_hash = digest.hexdigest()
        self._file = self._file._replace(size=size)
        if is_link:
            _, revision = cast("Web", storage_for(self._file.uri)).download(self._file.link or self._file.uri, 1)
            self._file = self._file._replace(version=link_version(revision))

    def _chosen_frames(self, video_file: BinaryIO) -> Steps:
        """Yields the frames to store. Each lasts until the next one, or until the video ends."""
        from embedstore.images import shots, video_pixels  # FFmpeg takes a while to load
        from embedstore.images.video import Video

        _, _, rate = self._cut.recipe.partition(":")
        with Video(video_file, VIDEO_THREADS if usable_cores() > 1 else 1) as video:
            exif = video_pixels.exif_of_video(video.metadata)
            latest: tuple[float, Picture] | None = None
            for frame, is_chosen in shots.looked_at(video, float(rate) if rate else None):
                if is_chosen:
                    if latest:
                        yield self._frame(*latest, until=frame.time)
                    latest = frame.time, self._fitted(video_pixels.raster_of(frame.image, video.pixel_aspect, exif))
                yield None
            if latest:
                yield self._frame(*latest, until=video.end)
            if video.damage:
                self._fail(video.damage)

    def _frame(self, start: float, picture: Picture, until: float) -> Fragment:
        seconds = max(round(until - start, 3), MIN_FRAME_SECONDS)
        return Fragment(fragments.frame_name(start), picture, self._file._replace(frame_seconds=seconds))

    def _pages(self) -> Steps:
        with closing(open_document(self._data)) as document:
            if document.page_count > MAX_PAGES:
                self._fail(f"too large: only its first {MAX_PAGES:,} pages are stored")
            for number in range(1, min(document.page_count, MAX_PAGES) + 1):
                try:
                    picture = self._fitted(document.page(number))
                except Undecodable as error:
                    self._fail(f"page {number}: {error}")
                    yield None
                else:
                    yield Fragment(fragments.page_name(number), picture, self._file)

    def _boxes(self) -> Steps:
        image = CropSource(self._data)
        boxes = self._placed_boxes(image)
        if not boxes:
            self._fail("all of its boxes lie outside it", keeps_rows=True)
        for rectangle, box in boxes.items():
            picture = self._fitted(image.crop(rectangle, MARGIN))
            picture = replace(picture, width=rectangle.width, height=rectangle.height)
            values = zip(self._cut.box_columns, (box.category or None, box.confidence), strict=False)
            own_columns = {name: value for name, value in values if value is not None}
            file = self._file._replace(columns=(self._file.columns or {}) | own_columns)
            if self._cut.labels_boxes and box.category:
                file = file._replace(label=box.category, origin=Origin.FILE.value)
            yield Fragment(fragments.box_name(rectangle), picture, file)

    def _placed_boxes(self, image: CropSource) -> dict[Rectangle, Box]:
        """Returns the boxes by their pixels, and counts those that are left out or cut off."""
        placed: dict[Rectangle, Box] = {}
        for box in sorted(self._cut.boxes, key=lambda box: -(box.confidence or 0)):
            assert box.edges
            edges = image.place(box.edges, box.canvas)
            left, top, right, bottom = edges
            rectangle = image.inside(edges)
            if rectangle is None:
                self._counts["outside"] += 1
            elif rectangle in placed:
                self._counts["repeated"] += 1
            else:
                placed[rectangle] = box
                excess = max(-left, -top, right - image.width, bottom - image.height)
                self._counts["clipped"] += excess > CLIPPING_TOLERANCE
        return placed

    def _fitted(self, raster: Raster) -> Picture:
        return for_model(raster, self._preprocess, exact=self._exact)

    def _fail(self, error: str, *, keeps_rows: bool = False) -> None:
        """Notes the file's failure, unless it has one. With `keeps_rows`, its bytes are not at fault."""
        self._failure = self._failure or Failure(self._file.uri, self._file.path, error, hides_images=keeps_rows)
