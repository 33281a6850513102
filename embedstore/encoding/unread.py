"""Rows whose bytes were never read, because import-vectors brought their vectors from elsewhere.

An *unread* row has no `size`, and a stand-in for its `content_hash`. The first encode-images that finds its file reads
that for the real hash, and keeps the vector.
"""

import hashlib
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from stat import S_ISREG

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.encoding.catalog import Catalog
from embedstore.errors import EmbedstoreError
from embedstore.formats.store.identity import stand_in_hash
from embedstore.formats.store.labels import is_set_by_user
from embedstore.formats.store.metadata import ADDED
from embedstore.formats.store.rows import UNREAD, Row
from embedstore.formats.store.writer import Writer
from embedstore.resources import usable_cores
from embedstore.sources.fetch import container_of, fetch
from embedstore.sources.items import UNVERSIONED, Item
from embedstore.sources.source import Source
from embedstore.sources.stubs import MAX_POINTER_BYTES, pointer_error
from embedstore.storage.disk import source_entry
from embedstore.storage.locations import is_link, request_each, storage_for
from embedstore.tables.reading import in_chunks
from embedstore.vectors import with_columns

log = logging.getLogger(__name__)

FILE_COLUMNS = pa.schema({"size": pa.int64(), "version": pa.string(), "content_hash": pa.string()})
CHUNK_FILES = 256  # that one thread reads in turn
READ_BYTES = 1 << 20

FileValues = tuple[int | None, str, str]  # one row of FILE_COLUMNS


def unread_columns(uris: Sequence[str]) -> pa.Table:
    """Returns FILE_COLUMNS for images that are not read."""
    return _as_table([_unread_values(uri) for uri in uris])


def read_file_columns(uris: Sequence[str], *, only_local: bool) -> pa.Table:
    """Reads single files, and returns their FILE_COLUMNS. A link, and whatever cannot be read, stays unread."""

    def values_of(uri: str) -> FileValues:
        if "://" not in uri:
            return _read_local(uri) or _unread_values(uri)
        if only_local or is_link(uri):
            return _unread_values(uri)
        return _read_remote(uri) or _unread_values(uri)

    if not only_local and any("://" in uri for uri in uris):
        return _as_table(request_each(values_of, uris, uris))
    with ThreadPoolExecutor(usable_cores(), "hash") as threads:
        chunks = threads.map(lambda chunk: list(map(values_of, chunk)), in_chunks(iter(uris), CHUNK_FILES))
        return _as_table(list(chain.from_iterable(chunks)))


def read_unread_rows(sources: Sequence[Source], catalog: Catalog, writer: Writer) -> Catalog:
    """Gives the unread rows of these sources their files' hashes, and returns the catalog as it then is.

    The run then finds them unchanged. A file that was modified after the import stays unread, and so is encoded.
    """
    parts = np.unique(catalog.rows["part"][catalog.rows["is_unread"]]).tolist()
    if not parts:
        return catalog
    belongs = SourceMatcher(sources)
    read_count = 0
    has_labels = False
    for part in parts:
        rows = catalog.store.read(catalog.store.parts[part], ["uri", "version", "origin", ADDED.name])
        is_wanted = np.asarray(pc.equal(rows["version"], UNREAD), bool).copy()
        is_wanted[is_wanted] = [belongs(uri) for uri in rows["uri"].filter(is_wanted).to_pylist()]
        wanted = rows.filter(is_wanted)
        files = _read_unmodified(wanted) if len(wanted) else wanted
        if len(files):
            _set_file_columns(writer, part, files)
            read_count += len(files)
            has_labels |= bool(is_set_by_user(files["origin"]).any())

    if not read_count:
        return catalog
    log.info("Read %d imported images for their content hashes.", read_count)
    if has_labels:
        log.warning("An index that was fitted to imported images no longer knows them. Refine and calibrate it again.")
    return Catalog(writer.store, catalog.requirements)


class SourceMatcher:
    """Tells whether a uri is that of an image of some sources. A manifest is listed only if that takes it."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._manifests = [source for source in sources if source.kind == "manifest"]
        self._files = {source.root for source in sources}
        self._folders = tuple(f"{source.root}/" for source in sources if source.kind == "folder")

    def __call__(self, uri: str) -> bool:
        if container := container_of(uri):
            return container in self._files
        if uri.startswith(self._folders):
            return True
        while self._manifests:
            self._files.update(entry.uri for entry in self._manifests.pop().list() if isinstance(entry, Item))
        return uri in self._files


def _read_unmodified(rows: pa.Table) -> pa.Table:
    """Returns those of the rows whose images can be read and are not newer than the row, with their FILE_COLUMNS."""
    uris = rows["uri"].to_pylist()
    is_member = np.array([container_of(uri) is not None for uri in uris])
    single_uris = rows["uri"].filter(~is_member).to_pylist()
    member_uris = rows["uri"].filter(is_member).to_pylist()
    files = pa.concat_tables([read_file_columns(single_uris, only_local=False), _read_members(member_uris)])

    rows = pa.concat_tables([rows.filter(~is_member), rows.filter(is_member)])
    rows = with_columns(rows, **{name: files[name] for name in FILE_COLUMNS.names})
    rows = rows.filter(rows["size"].is_valid())
    is_unmodified = [not _is_modified(row) for row in rows.select(["uri", ADDED.name]).to_pylist()]
    return rows.filter(pa.array(is_unmodified, pa.bool_()))


def _is_modified(row: Row) -> bool:
    """Returns whether a local file was modified after its row was imported. An object in a bucket is taken on trust."""
    if "://" in row["uri"] or not row[ADDED.name]:
        return False
    try:
        return bool(os.path.getmtime(container_of(row["uri"]) or row["uri"]) > row[ADDED.name].timestamp())
    except OSError:
        return True


def _set_file_columns(writer: Writer, part: int, files: pa.Table) -> None:
    """Overwrites FILE_COLUMNS in some rows of a part. Unlike an edit, this does not count as new bytes."""
    table = writer.read(part)
    positions = pc.index_in(table["uri"], files["uri"].combine_chunks())
    columns = {name: pc.coalesce(files[name].take(positions), table[name]) for name in FILE_COLUMNS.names}
    writer.replace(part, with_columns(table, **columns))


def _read_local(uri: str) -> FileValues | None:
    """Hashes a local file. With a million small files, Python's file objects would take longer than the hashing."""
    try:
        descriptor = os.open(uri, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would block for ever
    except (OSError, ValueError):
        return None
    try:
        stat = os.fstat(descriptor)
        if not S_ISREG(stat.st_mode) or not stat.st_size:
            return None
        block = os.read(descriptor, min(stat.st_size, READ_BYTES))
        if stat.st_size <= MAX_POINTER_BYTES and pointer_error(block):
            return None
        digest = hashlib.sha256(block)
        remaining = stat.st_size - len(block)
        while remaining > 0 and (block := os.read(descriptor, READ_BYTES)):
            digest.update(block)
            remaining -= len(block)
    except OSError:
        return None
    finally:
        os.close(descriptor)
    _, size, version = source_entry(uri, stat)
    return size, version, digest.hexdigest()


def _read_remote(uri: str) -> FileValues | None:
    try:
        storage = storage_for(uri)
        _, size, version = storage.stat(uri)
        return size, version, hashlib.sha256(storage.read(uri)).hexdigest()
    except (OSError, EmbedstoreError):
        return None


def _read_members(uris: list[str]) -> pa.Table:
    """Returns FILE_COLUMNS for members of containers. They get their versions when the run reads the container."""
    values = {uri: (len(data), "", hashlib.sha256(data).hexdigest()) for uri, data in fetch(uris)}
    return _as_table([values.get(uri) or _unread_values(uri) for uri in uris])


def _unread_values(uri: str) -> FileValues:
    is_single_link = is_link(uri) and not container_of(uri)
    return None, UNVERSIONED if is_single_link else UNREAD, stand_in_hash(uri)


def _as_table(rows: Sequence[FileValues]) -> pa.Table:
    if not rows:
        return FILE_COLUMNS.empty_table()
    return pa.table(list(zip(*rows, strict=True)), schema=FILE_COLUMNS)
