"""What a loader process does: read files into a slot, or decode or cut them there.

Loaders do not compete for the worker's GIL, and an image that crashes or hangs a codec takes only a loader along.
"""

import hashlib
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any, cast

from embedstore.encoding.messages import Cut, Read, ShardRange
from embedstore.encoding.workers.slots import Slot, Span
from embedstore.errors import EmbedstoreError
from embedstore.formats.store.fragments import Kind
from embedstore.images.decode import TIFF_MAGIC, Undecodable, decode
from embedstore.images.frames import has_more_pages
from embedstore.images.perceptual_hash import perceptual_hash
from embedstore.images.plain_jpegs import PlainJpeg, plain_jpeg
from embedstore.images.preprocess import Picture, Preprocess
from embedstore.sources.items import (
    HEAD_BYTES,
    MAX_BYTES,
    TOO_LARGE,
    UNVERSIONED,
    Failure,
    Item,
    kind_of_file,
    named_as_image,
    unreadable,
)
from embedstore.sources.link_versions import link_version
from embedstore.storage.locations import request_each, storage_for

if TYPE_CHECKING:
    from embedstore.encoding.workers.cutter import Cutter
    from embedstore.storage.http import Web

MAX_DOWNLOAD_BYTES = 100 << 20  # from a web address, whose size is not known beforehand

ImageInfo = tuple[int, int, str, tuple[int, ...], dict[str, Any]]  # width, height, decoder, the pixels' shape, columns
Outcome = ImageInfo | str  # of decoding a file. A string says why it has no picture.


class Loader:
    """The object in a loader process. Between calls it keeps its place in a container, or in a file to cut."""

    def __init__(self, preprocess: Preprocess, exact: bool, kinds: frozenset[Kind]) -> None:
        """`kinds` say whether videos and documents are to be cut."""
        self._kinds = kinds
        self._cutter: Cutter | None = None
        self._preprocess = preprocess
        self._exact = exact
        self._open_root = ""  # the container that it has open
        self._listing: Iterator[Item | Failure] = iter(())
        self._next_entry = 0  # of that listing

    def read_files(self, slot: Slot, offset: int, items: Sequence[Item]) -> tuple[Read, list[Span]]:
        """Reads loose files into the slot, from `offset` on. Remote ones are requested side by side."""
        uris = [item.uri for item in items]
        is_local = not any("://" in uri for uri in uris)
        started = time.perf_counter()
        read_file = _read_unless_video if Kind.FRAMES in self._kinds else _read_file
        entries = map(read_file, items) if is_local else request_each(read_file, items, uris)
        read, spans = _write_to_slot(slot, offset, entries, self._kinds)
        return replace(read, seconds=time.perf_counter() - started), spans

    def read_shard_range(self, slot: Slot, shard_range: ShardRange) -> tuple[Read, list[Span]]:
        """Reads a range of a container's entries into the slot."""
        damage = self._skip_to(shard_range)
        self._next_entry += shard_range.count
        started = time.perf_counter()
        read, spans = _write_to_slot(slot, slot.files_start, islice(self._listing, shard_range.count), self._kinds)
        seconds = time.perf_counter() - started
        has_ended = len(read.items) + len(read.failures) < shard_range.count
        return replace(read, failures=read.failures + damage, has_ended=has_ended, seconds=seconds), spans

    def inspect(self, slot: Slot, spans: Sequence[Span]) -> list[PlainJpeg | None]:
        """Returns the header of each file that is a JPEG that a GPU could decode, and None for the others."""
        return [plain_jpeg(slot.read(span), self._preprocess) for span in spans]

    def decode(self, slot: Slot, row: int, spans: Sequence[Span]) -> list[Outcome]:
        """Decodes files and returns the outcome of each. The pictures fill the slot's rows from `row` on."""
        outcomes: list[Outcome] = []
        for span in spans:
            try:
                picture = decode(slot.read(span), self._preprocess, exact=self._exact)
            except Undecodable as error:
                outcomes.append(str(error))
            else:
                outcomes.append(_write_picture(slot, row, picture))
                row += 1
        return outcomes

    def start_cutting(self, slot: Slot, cut: Cut, span: Span, file_hash: str) -> None:
        """Begins to cut a file that lies in the slot."""
        from embedstore.encoding.workers.cutter import Cutter  # a loader of still images starts sooner without it

        self._cutter = Cutter(cut, slot.read(span), file_hash, self._preprocess, self._exact)

    def cut(self, slot: Slot, row: int, count: int) -> tuple[Read, list[ImageInfo]]:
        """Returns that file's next fragments. Their pictures fill the slot's rows from `row` on."""
        assert self._cutter
        read, pictures = self._cutter.take(count)
        if read.has_ended:
            self._cutter = None
        return read, [_write_picture(slot, row + number, picture) for number, picture in enumerate(pictures)]

    def _skip_to(self, shard_range: ShardRange) -> list[Failure]:
        """Moves to the start of a range, opening its container anew if need be. Returns any damage on the way.

        Whoever reads the skipped entries may not meet the damage that this loader does, so it is reported here too.
        """
        source = shard_range.source
        if self._open_root != source.root or self._next_entry > shard_range.start:
            self._listing = source.list()
            self._open_root = source.root
            self._next_entry = 0
        skipped = islice(self._listing, shard_range.start - self._next_entry)
        self._next_entry = shard_range.start
        return [entry for entry in skipped if isinstance(entry, Failure) and entry.hides_images]


def _write_picture(slot: Slot, row: int, picture: Picture) -> ImageInfo:
    slot.write(picture.pixels.data, row * slot.stride)
    columns = picture.exif | {"perceptual_hash": perceptual_hash(picture.pixels)}
    return picture.width, picture.height, picture.decoder, picture.pixels.shape, columns


def _write_to_slot(
    slot: Slot, offset: int, entries: Iterable[Item | Failure], kinds: frozenset[Kind]
) -> tuple[Read, list[Span]]:
    """Writes each item's bytes into the slot, one after another, and hashes them. The items go back without bytes."""
    read = Read()
    spans = []
    for entry in entries:
        if isinstance(entry, Failure):
            read.failures.append(entry)
            continue
        if entry.data is None:  # a video, which is read as it is cut
            read.items.append(entry)
            read.content_hashes.append("")
            read.kinds[entry.uri] = Kind.FRAMES
            spans.append((offset, 0))
            continue
        data = entry.data
        if kinds and (kind := _kind_among(kinds, entry.uri, data)):
            read.kinds[entry.uri] = kind
        slot.write(data, offset)
        read.items.append(entry._replace(size=len(data), data=None))
        read.content_hashes.append(hashlib.sha256(data).hexdigest())
        spans.append((offset, len(data)))
        offset += len(data)
    return read, spans


def _kind_among(kinds: frozenset[Kind], uri: str, data: bytes) -> Kind | None:
    """Returns which of `kinds` a file is to be cut into, or None if it is taken as one picture."""
    if Kind.PAGES in kinds and data.startswith(TIFF_MAGIC) and has_more_pages(data):
        return Kind.PAGES
    kind = kind_of_file(uri, data[:HEAD_BYTES])
    return kind if kind in kinds else None


def _read_unless_video(item: Item) -> Item | Failure:
    """Reads a file as `_read_file` does, but returns a video as it is, since it may not fit in memory."""
    head = b""
    if not kind_of_file(item.uri) and not named_as_image(item.uri) and item.version != UNVERSIONED:
        with suppress(OSError, EmbedstoreError):
            head = storage_for(item.uri).read(item.link or item.uri, HEAD_BYTES)
    return item if kind_of_file(item.uri, head) is Kind.FRAMES else _read_file(item)


def _read_file(item: Item) -> Item | Failure:
    """Returns the item with its bytes, or why they cannot be had."""
    if item.size > MAX_BYTES:
        return Failure(item.uri, item.path, TOO_LARGE)
    try:
        if item.version == UNVERSIONED:
            return _download(item)
        return item._replace(data=storage_for(item.uri).read(item.link or item.uri))
    except (OSError, EmbedstoreError) as error:
        return Failure(item.uri, item.path, unreadable(error))


def _download(item: Item) -> Item | Failure:
    """Fetches a web address. Only now does the item get its version."""
    web = cast("Web", storage_for(item.uri))
    data, revision = web.download(item.link or item.uri, MAX_DOWNLOAD_BYTES + 1)
    if len(data) > MAX_DOWNLOAD_BYTES:
        error = f"too large: over the limit of {MAX_DOWNLOAD_BYTES >> 20} MiB for a download"
        return Failure(item.uri, item.path, error)
    return item._replace(data=data, version=link_version(revision))
