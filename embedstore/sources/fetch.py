"""The bytes of stored images, from wherever they are."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain

from embedstore.errors import EmbedstoreError
from embedstore.formats.legacy.store import zip_name
from embedstore.sources import containers
from embedstore.sources.columns import ADDRESSES, USUAL, ColumnNames
from embedstore.sources.items import MAX_BYTES, Item, suffix
from embedstore.sources.source import kind_by_name
from embedstore.storage.credentials import without_credentials
from embedstore.storage.locations import absolute, request_each, storage_for
from embedstore.tables.reading import NoHeader, in_chunks, read_all, read_lines, read_rows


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
    kind, start, readings = kind_by_name(root), len(root) + 1, defaultdict[ColumnNames, dict[str, str]](dict)
    for uri in uris:
        member = zip_name(uri[start:])
        readings[ColumnNames.of_member(member) if kind == "dataset" else USUAL][member] = uri
    for columns, wanted in readings.items():
        with suppress(EmbedstoreError):  # a named column is gone
            for item in containers.list_container(root, kind, columns):
                if isinstance(item, Item) and item.data and (member := zip_name(item.uri[start:])) in wanted:
                    yield wanted.pop(member), item.data
                if not wanted:
                    break


def recall_credentials(sources: Iterable[str]) -> None:
    """A store holds none. So before signed links are fetched again, their manifests are read again."""
    for root in (root for root in sources if kind_by_name(root) in ("manifest", "dataset") and "://" not in root):
        with suppress(EmbedstoreError):
            for link in read_lines(root) if suffix(root) == "txt" else chain.from_iterable(_rows(root)):
                if without_credentials(link) != link:
                    absolute(link)


def _rows(manifest: str) -> Iterator[list[str]]:
    """The links may be in a column that only --path-column knew."""
    try:
        return read_rows(manifest, [ADDRESSES])
    except NoHeader:
        return read_all(manifest, [])[1]
