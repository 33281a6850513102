"""Sets aside the listed files that need no worker: failures, files that are no pictures, and mere pointers."""

from collections.abc import Collection, Sequence

from embedstore.formats.store.fragments import Kind
from embedstore.sources.items import (
    HEAD_BYTES,
    UNVERSIONED,
    Failure,
    Item,
    Skipped,
    begins_as_image,
    is_opened,
    kind_of_file,
    may_be_image,
    named_as_image,
    skipped_file,
    unreadable_format,
)
from embedstore.sources.stubs import MAX_POINTER_BYTES, pointer_error
from embedstore.storage.locations import request_each, storage_for


def set_failures_aside(
    entries: Sequence[Item | Failure], failures: list[Failure], skipped: list[Skipped]
) -> list[Item]:
    """Returns the items among the entries, and adds the rest to `failures` or `skipped`.

    An image also fails if Parquet's UTF-8 cannot hold its name.
    """
    items = []
    for entry in entries:
        if not entry.uri.isascii() and (printable_uri := _printable(entry.uri)) != entry.uri:
            if named_as_image(printable_uri) or kind_of_file(printable_uri):
                failure = Failure(printable_uri, _printable(entry.path), "its name is not UTF-8: rename it")
                failures.append(failure)
        elif isinstance(entry, Item):
            items.append(entry)
        elif isinstance(entry, Skipped):
            skipped.append(entry)
        else:
            failures.append(entry)
    return items


def _printable(name: str) -> str:
    """Returns the name with backslash escapes for whatever is not UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def only_images(items: list[Item], skipped: list[Skipped], kinds: Collection[Kind]) -> list[Item]:
    """Returns the items whose name or first bytes show them to be images or of `kinds`. The others are `skipped`."""
    doubtful = [item.uri for item in items if not named_as_image(item.uri) and item.version != UNVERSIONED]
    doubtful = [uri for uri in doubtful if not is_opened(uri, kinds)]
    non_images = set()
    for item in items:  # a link is taken on trust, unless it is named as a video or a PDF
        if item.version == UNVERSIONED and (kind := kind_of_file(item.uri)) and kind not in kinds:
            non_images.add(item.uri)
            skipped.append(skipped_file(item.uri.partition("?")[0]))
    for uri, head in zip(doubtful, request_each(_read_head, doubtful, doubtful), strict=True):
        if not begins_as_image(head) and not is_opened(uri, kinds, head):
            non_images.add(uri)
            skipped.append(skipped_file(uri, unreadable_format(head)))
    if not non_images:
        return items
    return [item for item in items if item.uri not in non_images]


def set_pointers_aside(items: list[Item], failures: list[Failure]) -> None:
    """Moves the files that only point to an image from `items` to `failures`, so that their rows stay."""
    tiny_items = [item for item in items if 0 < item.size <= MAX_POINTER_BYTES]
    uris = [item.uri for item in tiny_items]
    pointers = set()
    for item, head in zip(tiny_items, request_each(_read_start, uris, uris), strict=True):
        if error := pointer_error(head):
            pointers.add(item.uri)
            failures.append(Failure(item.uri, item.path, error))
    if pointers:
        items[:] = [item for item in items if item.uri not in pointers]


def _read_head(uri: str) -> bytes:
    """Returns a file's first bytes. There are none if it cannot be read, or if its name rules out an image."""
    return _read_start(uri) if may_be_image(uri) else b""


def _read_start(uri: str) -> bytes:
    try:
        return storage_for(uri).read(uri, HEAD_BYTES)
    except OSError:
        return b""
