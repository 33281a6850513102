"""The bytes of stored images, from wherever they are."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from embedstore.errors import EmbedstoreError
from embedstore.files.locations import request_each, storage_for
from embedstore.files.tables import in_chunks
from embedstore.sources import containers
from embedstore.sources.archives import as_utf8
from embedstore.sources.items import MAX_BYTES, Item
from embedstore.sources.source import kind_by_name


def container_of(uri: str) -> str | None:
    heads = (uri[: mark.start()] for mark in re.finditer("#", uri))
    return next((head for head in heads if kind_by_name(head) in containers.KINDS), None)


def fetch(uris: Collection[str]) -> Iterator[tuple[str, bytes]]:
    """Each uri with its bytes, in any order, for those that can still be read. A container is gone through once."""
    holders = defaultdict(list)
    for uri in uris:
        holders[container_of(uri)].append(uri)
    for chunk in in_chunks(iter(holders.pop(None, [])), 32):
        yield from ((uri, data) for uri, data in zip(chunk, request_each(_read, chunk, chunk), strict=True) if data)
    for root, members in holders.items():
        yield from _members(str(root), members)


def _read(uri: str) -> bytes | None:
    try:
        return storage_for(uri).read(uri, MAX_BYTES if "://" in uri else None)
    except (OSError, EmbedstoreError):
        return None


def _members(root: str, uris: list[str]) -> Iterator[tuple[str, bytes]]:
    wanted = {as_utf8(uri[len(root) + 1 :]): uri for uri in uris}  # the first release misspelt some names in zip files
    for item in containers.list_container(root, kind_by_name(root)):
        if isinstance(item, Item) and item.data and (uri := wanted.pop(as_utf8(item.path), None)):
            yield uri, item.data
        if not wanted:
            return
