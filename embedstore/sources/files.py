"""Lists the images in folders and single files."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from embedstore.formats.store.fragments import Kind
from embedstore.sources.items import Failure, Item, is_opened, may_be_image, named_as_image, skipped_file, unreadable
from embedstore.sources.path_filter import PathFilter
from embedstore.storage.disk import ICLOUD_STUB, Disk, NotDownloaded
from embedstore.storage.interface import Entry, is_hidden
from embedstore.storage.locations import storage_for


def list_folder(root: str, path_filter: PathFilter, kinds: Collection[Kind]) -> Iterator[Item | Failure]:
    """Yields the files at any depth below `root` that the filter lets through."""
    path_start = len(root.rstrip("/")) + 1
    for entry in storage_for(root).walk(root, path_filter):
        if isinstance(entry, tuple):
            uri, size, version = entry
            # This takes half the time of Item().
            yield tuple.__new__(Item, (uri, root, uri[path_start:], size, version, None, None, None, None, None, None))
        elif isinstance(entry.error, NotDownloaded):
            yield _icloud_stub(entry.uri, entry.uri[path_start:], kinds)
        else:
            hides_images = not named_as_image(entry.uri)  # a broken link may well be a folder on an unmounted disk
            yield Failure(entry.uri, entry.uri[path_start:], unreadable(entry.error), hides_images)


def _icloud_stub(uri: str, path: str, kinds: Collection[Kind]) -> Failure:
    """Returns the entry for a file that is only in iCloud. It is skipped if its suffix is not an image's."""
    name = uri.rpartition("/")[2]
    if "." in name and not named_as_image(name) and not is_opened(name, kinds):
        return replace(skipped_file(uri), path=path)
    return Failure(uri, path, ICLOUD_STUB)


def list_file(uri: str, kinds: Collection[Kind]) -> Iterator[Item | Failure]:
    """Yields the one entry of a source that is a single file, or nothing if the file is hidden."""
    name = uri.rpartition("/")[2]
    if is_hidden(name):
        return
    if may_be_image(name) or is_opened(name, kinds):
        yield stat_file(uri, source=uri, path=name)
    else:
        yield skipped_file(uri)


def stat_source(uri: str) -> Entry:
    """Returns the entry of an image or a container, whose version changes even if an edit keeps its size and date."""
    storage = storage_for(uri)
    if isinstance(storage, Disk):
        return storage.stat_source(uri)
    return storage.stat(uri)


def stat_file(uri: str, *, source: str, path: str) -> Item | Failure:
    """Returns a file as an item with its size and version, or as a failure if those cannot be read."""
    try:
        _, size, version = stat_source(uri)
    except OSError as error:
        return Failure(uri, path, unreadable(error))
    return Item(uri, source, path, size, version)
