"""Folders and single files."""

from collections.abc import Iterator

from embedstore.sources.items import Failure, Item, may_be_image, named_as_image, skipped_file, unreadable
from embedstore.sources.path_filter import PathFilter
from embedstore.storage.interface import is_hidden
from embedstore.storage.locations import storage_for


def list_folder(root: str, sieve: PathFilter) -> Iterator[Item | Failure]:
    below = len(root.rstrip("/")) + 1
    for entry in storage_for(root).walk(root, sieve):
        if isinstance(entry, tuple):
            uri, size, version = entry
            # This takes half the time of Item().
            yield tuple.__new__(Item, (uri, root, uri[below:], size, version, None, None, None, None, None))
        else:  # a link to nowhere may well be a folder on an unmounted disk
            hides_images = not named_as_image(entry.uri)
            yield Failure(entry.uri, entry.uri[below:], unreadable(entry.error), hides_images)


def list_file(uri: str) -> Iterator[Item | Failure]:
    if not is_hidden(name := uri.rpartition("/")[2]):
        yield describe(uri, source=uri, path=name) if may_be_image(name) else skipped_file(uri)


def describe(uri: str, *, source: str, path: str) -> Item | Failure:
    try:
        _, size, version = storage_for(uri).stat(uri)
    except OSError as error:
        return Failure(uri, path, unreadable(error))
    return Item(uri, source, path, size, version)
