"""Reads the bytes of stored images, from wherever they are. A frame, a page or a box comes as a PNG."""

import io
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import BinaryIO

from embedstore.errors import EmbedstoreError
from embedstore.formats.legacy.store import zip_name
from embedstore.formats.store.fragments import Kind, split_name
from embedstore.sources import containers
from embedstore.sources.columns import USUAL, ColumnNames
from embedstore.sources.feeds import images_in
from embedstore.sources.items import MAX_BYTES, Item, suffix
from embedstore.sources.source import kind_by_name
from embedstore.storage.credentials import without_credentials
from embedstore.storage.locations import absolute, request_each, storage_for
from embedstore.tables.reading import NoHeader, in_chunks, read_all, read_lines, read_rows

CHUNK_FILES = 32  # the single files that are requested, and held in memory, at once


def container_of(uri: str) -> str | None:
    """Returns the container that holds the image, or None for a single file. Any name may itself have a `#`."""
    for mark in re.finditer("#", uri):
        root = uri[: mark.start()]
        if kind_by_name(root) in containers.KINDS:
            return root
    return None


def file_and_fragment(uri: str) -> tuple[str, str]:
    """Splits a row's uri into its file's and its fragment, which is empty if the row is the whole file."""
    file, fragment = split_name(uri)
    is_only_named_so = fragment and (container_of(uri) == file or os.path.lexists(uri))
    return (uri, "") if is_only_named_so else (file, fragment)


def fetch(uris: Collection[str]) -> Iterator[tuple[str, bytes]]:
    """Yields each uri that can still be read with its bytes, in any order. Each file and container is opened once."""
    whole_files: dict[str, None] = {}  # as an ordered set
    fragments_by_file = defaultdict(list)
    for uri in uris:
        file, fragment = file_and_fragment(uri)
        if fragment:
            fragments_by_file[file].append(fragment)
        else:
            whole_files[file] = None

    members = dict.fromkeys(filter(container_of, fragments_by_file))
    for uri, data in _read_files(whole_files | members):
        if uri in whole_files:
            yield uri, data
        if uri in members:
            yield from _read_fragments(uri, io.BytesIO(data), fragments_by_file[uri])
    for uri, fragments in fragments_by_file.items():
        if uri not in members:
            with suppress(OSError, EmbedstoreError), storage_for(uri).open(uri) as stream:
                yield from _read_fragments(uri, stream, fragments)


def _read_fragments(uri: str, file: BinaryIO, fragments: list[str]) -> Iterator[tuple[str, bytes]]:
    from embedstore.images.fragments import fragment_pngs  # the codecs take a while to import

    for fragment, png in fragment_pngs(file, fragments):
        yield f"{uri}#{fragment}", png


def _read_files(uris: Iterable[str]) -> Iterator[tuple[str, bytes]]:
    """Yields each whole file that can be read with its bytes."""
    single_files = []
    uris_by_container = defaultdict(list)
    for uri in uris:
        if root := container_of(uri):
            uris_by_container[root].append(uri)
        else:
            single_files.append(uri)
    for chunk in in_chunks(iter(single_files), CHUNK_FILES):
        for uri, data in zip(chunk, request_each(_read_file, chunk, chunk), strict=True):
            if data:
                yield uri, data
    for root, member_uris in uris_by_container.items():
        yield from _read_members(root, member_uris)


def _read_file(uri: str) -> bytes | None:
    limit = MAX_BYTES if "://" in uri else None
    try:
        return storage_for(uri).read(uri, limit)
    except (OSError, EmbedstoreError):
        return None


def _read_members(root: str, uris: list[str]) -> Iterator[tuple[str, bytes]]:
    """Yields some members of one container. A data set is read once for each choice of columns in the uris."""
    kind = kind_by_name(root)
    name_start = len(root) + 1  # after the #
    wanted_by_columns: dict[ColumnNames, dict[str, str]] = defaultdict(dict)  # each is member -> uri
    for uri in uris:
        member = zip_name(uri[name_start:])
        columns = ColumnNames.of_member(member) if kind == "dataset" else USUAL
        wanted_by_columns[columns][member] = uri

    for columns, wanted in wanted_by_columns.items():
        with suppress(EmbedstoreError):  # a named column is gone
            for item in containers.list_container(root, kind, columns, list(Kind)):
                if not isinstance(item, Item) or not item.data:
                    continue
                member = zip_name(item.uri[name_start:])
                if member in wanted:
                    yield wanted.pop(member), item.data
                if not wanted:
                    break


def recall_credentials(sources: Iterable[str]) -> None:
    """Reads local manifests again for the credentials in their signed links, since a store holds none."""
    for root in sources:
        if kind_by_name(root) not in ("manifest", "dataset") or "://" in root:
            continue
        with suppress(EmbedstoreError):
            for link in _possible_links(root):
                if without_credentials(link) != link:
                    absolute(link)  # which remembers the credentials


def _possible_links(manifest: str) -> Iterator[str]:
    """Returns the cells of a manifest that may hold links."""
    if suffix(manifest) == "txt":
        return read_lines(manifest)
    try:
        rows = read_rows(manifest, [USUAL.manifest_addresses])
    except NoHeader:  # the links are in a column that only --path-column knew
        rows = read_all(manifest, [])[1]
    return (link for cell in chain.from_iterable(rows) for link in images_in(cell, manifest))
