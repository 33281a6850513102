"""What a loader process does: read files into a slot, or decode them there.

Loaders are clear of the GIL, and an image that crashes or hangs a codec takes only a loader along.
"""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any, cast

from embedstore.encoding.messages import Read, ShardRange
from embedstore.encoding.workers.slots import Slot, Span
from embedstore.errors import EmbedstoreError
from embedstore.images.decode import Undecodable, decode
from embedstore.images.plain_jpegs import PlainJpeg, plain_jpeg
from embedstore.images.preprocess import Preprocess
from embedstore.sources.items import MAX_BYTES, TOO_LARGE, UNVERSIONED, Failure, Item, unreadable
from embedstore.storage.locations import request_each, storage_for

if TYPE_CHECKING:
    from embedstore.storage.http import Web

MAX_DOWNLOAD = 100 << 20  # from a web address, whose size is not known beforehand

Facts = tuple[int, int, str, tuple[int, ...], dict[str, Any]]  # width, height, decoder, the pixels' shape, EXIF


class Loader:
    def __init__(self, preprocess: Preprocess, exact: bool) -> None:
        self._preprocess, self._exact = preprocess, exact
        self._listing: Iterator[Item | Failure] = iter(())
        self._at: tuple[str, int] = ("", 0)  # the container that it has open, and the next entry

    def read_files(self, slot: Slot, offset: int, items: Sequence[Item]) -> tuple[Read, list[Span]]:
        uris = [item.uri for item in items]
        is_local = not any("://" in uri for uri in uris)
        return _lay_out(slot, offset, lambda: map(_read, items) if is_local else request_each(_read, items, uris))

    def read_stretch(self, slot: Slot, stretch: ShardRange) -> tuple[Read, list[Span]]:
        root, position = self._at
        if root != stretch.source.root or position > stretch.start:
            self._listing, position = stretch.source.list(), 0
        self._at = stretch.source.root, stretch.start + stretch.count
        # Whoever reads the skipped entries may not meet the damage that this loader does.
        damage = [
            each
            for each in islice(self._listing, stretch.start - position)
            if isinstance(each, Failure) and each.hides_images
        ]
        read, spans = _lay_out(slot, slot.files_start, lambda: islice(self._listing, stretch.count))
        has_ended = len(read.items) + len(read.failures) < stretch.count
        return replace(read, failures=read.failures + damage, has_ended=has_ended), spans

    def inspect(self, slot: Slot, spans: Sequence[Span]) -> list[PlainJpeg | None]:
        return [plain_jpeg(slot.read(span), self._preprocess) for span in spans]

    def decode(self, slot: Slot, row: int, spans: Sequence[Span]) -> list[Facts | str]:
        """Each file's facts, or why it has no picture. The pictures fill the slot's rows from `row` on."""
        outcomes: list[Facts | str] = []
        for span in spans:
            try:
                picture = decode(slot.read(span), self._preprocess, exact=self._exact)
            except Undecodable as error:
                outcomes.append(str(error))
            else:
                slot.write(picture.pixels.data, row * slot.stride)
                outcomes.append((picture.width, picture.height, picture.decoder, picture.pixels.shape, picture.exif))
                row += 1
        return outcomes


def _lay_out(slot: Slot, offset: int, entries: Callable[[], Iterable[Item | Failure]]) -> tuple[Read, list[Span]]:
    started, read, spans = time.perf_counter(), Read(), []
    for entry in entries():
        if isinstance(entry, Failure):
            read.failures.append(entry)
            continue
        slot.write(data := entry.data or b"", offset)
        read.items.append(entry._replace(size=len(data), data=None))
        read.content_hashes.append(hashlib.sha256(data).hexdigest())
        spans.append((offset, len(data)))
        offset += len(data)
    return replace(read, seconds=time.perf_counter() - started), spans


def _read(item: Item) -> Item | Failure:
    if item.size > MAX_BYTES:
        return Failure(item.uri, item.path, TOO_LARGE)
    try:
        if item.version != UNVERSIONED:
            return item._replace(data=storage_for(item.uri).read(item.uri))
        data, target = cast("Web", storage_for(item.uri)).download(item.link or item.uri, MAX_DOWNLOAD + 1)
    except (OSError, EmbedstoreError) as error:
        return Failure(item.uri, item.path, unreadable(error))
    if len(data) > MAX_DOWNLOAD:
        return Failure(item.uri, item.path, f"too large: over the limit of {MAX_DOWNLOAD >> 20} MiB for a download")
    return item._replace(data=data, version=f"{UNVERSIONED} {target}" if target else UNVERSIONED)
