"""Gives new uris to the rows of a source that has moved as a whole, before anything is listed.

The run then sees an ordinary source: what is unchanged is not read, and what was changed or deleted on the way is
updated or pruned as usual.
"""

import hashlib
import logging
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

import pyarrow.compute as pc

from embedstore.encoding.catalog import Catalog
from embedstore.formats.store.fragments import fragment_hash, split_name, split_row
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.identity import file_exists, inode
from embedstore.formats.store.labels import LABEL, origin_column
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.rows import Row, VectorRequirements
from embedstore.formats.store.writer import Writer
from embedstore.sources.source import Source, kind_by_name
from embedstore.storage.locations import storage_for

log = logging.getLogger(__name__)

MAX_SAMPLED_PARTS = 4  # the parts of a source that are read to tell whether it has moved
MAX_SAMPLED_ROWS = 16  # the rows of each such part whose files are looked for in the new place
CHUNK_BYTES = 1 << 20  # of a file that are hashed at a time


def update_addresses(
    sources: Sequence[Source], writer: Writer, requirements: VectorRequirements
) -> tuple[Catalog, dict[str, int]]:
    """Rewrites the uris of the stored sources that have moved to one of `sources`.

    Returns the catalog of the store as it then is, and the number of rows that left each old root.
    """
    catalog = Catalog(writer.store, requirements)
    named_roots = {source.root for source in sources}
    folders = [source.root for source in sources if source.kind == "folder"]
    other_roots = [root for root in catalog.sources if root not in named_roots and kind_by_name(root) == "file"]

    moved_rows: dict[str, int] = {}
    for old_root in other_roots:
        if count := _follow_folder(old_root, folders, catalog, writer):
            moved_rows[old_root] = count
            catalog = Catalog(writer.store, requirements)

    copies = _copied_containers(sources, catalog)
    for old_root, new_root in copies.items():
        parts = catalog.parts_of[old_root]
        moved_rows[old_root] = sum(_readdress(part, old_root, new_root, catalog, writer) for part in parts)
    if copies:
        catalog = Catalog(writer.store, requirements)
    return catalog, moved_rows


def _follow_folder(old_root: str, folders: list[str], catalog: Catalog, writer: Writer) -> int:
    """Moves the rows of `old_root` to the first of `folders` that holds its files now, and returns their number."""
    candidates = folders
    if _is_in_place(old_root):  # then a folder can only be a second name for it
        candidates = [folder for folder in folders if inode(old_root) == inode(folder)]
    if not candidates:
        return 0

    samples = _sample_rows(old_root, catalog)
    sample_size = sum(len(rows) for rows in samples.values())
    hash_of = cache(_hash_of)  # several of the rows may be frames of one long video
    for new_root in candidates:
        matches = {}
        for part, rows in samples.items():
            matches[part] = sum(_has_moved(row, new_root, hash_of) for row in rows)
        # Half must match, because two unrelated folders may well share a logo, and one may be merely unmounted.
        if 2 * sum(matches.values()) < sample_size:
            continue

        # The best evidence goes last, so that after a crash halfway the rest is still recognised.
        match_rates = {part: matches[part] / len(rows) for part, rows in samples.items()}
        parts = sorted(catalog.parts_of[old_root], key=lambda part: match_rates.get(part, 0))
        count = sum(_readdress(part, old_root, new_root, catalog, writer) for part in parts)
        if count:
            log.info("%s has moved to %s.", old_root, new_root)
        return count
    return 0


def _copied_containers(sources: Sequence[Source], catalog: Catalog) -> dict[str, str]:
    """Maps each stored container that is gone to its copy among `sources`, if it has one.

    A copy has the same file name, and the store holds all of the old container's members for it too.
    """
    named_roots = {source.root for source in sources if source.is_container and source.root in catalog.parts_of}
    by_file_name = {root.rpartition("/")[2]: root for root in named_roots}
    copies = {}
    for old_root in catalog.sources:
        new_root = by_file_name.get(old_root.rpartition("/")[2])
        if not new_root or old_root in named_roots or file_exists(old_root):
            continue
        if _stored_members(old_root, catalog) <= _stored_members(new_root, catalog):
            copies[old_root] = new_root
    return copies


def _stored_members(root: str, catalog: Catalog) -> set[tuple[str, str]]:
    """Returns the path and the content hash of each row of a container."""
    rows = catalog.rows_of(root, ["source", "path", "content_hash"]).to_pylist()
    return {(row["path"], row["content_hash"]) for row in rows}


def _is_in_place(root: str) -> bool:
    """Returns whether a source is still on a local disk, without making any request.

    An empty folder does not count, since that is what an unmounted disk leaves behind.
    """
    with suppress(OSError), os.scandir(root) as entries:
        return any(entries)
    return os.path.isfile(root)


def _sample_rows(root: str, catalog: Catalog) -> dict[int, list[Row]]:
    """Returns a few evenly spaced rows of a source, by part."""
    store = catalog.store
    parts = catalog.parts_of[root]
    part_step = math.ceil(len(parts) / MAX_SAMPLED_PARTS)
    samples = {}
    for part in parts[::part_step]:
        table = store.read(store.parts[part], ["uri", "source", "path", "size", "version", "content_hash"])
        rows = table.filter(pc.field("source") == root).to_pylist()
        row_step = math.ceil(len(rows) / MAX_SAMPLED_ROWS)
        samples[part] = rows[::row_step]
    return samples


def _has_moved(row: Row, new_root: str, hash_of: Callable[[str], str]) -> bool:
    """Returns whether the row's file lies below `new_root` with the same bytes, and is not merely a copy."""
    storage = storage_for(new_root)
    old_uri, fragment = split_row(row["uri"], row["version"])
    path = split_name(row["path"])[0] if fragment else row["path"]
    new_uri = f"{new_root}/{path}"
    if old_uri == row["source"]:  # a file that was named on its own
        return False
    try:
        size = storage.stat(new_uri)[1]
        if size != row["size"]:
            return False
        new_inode = inode(new_root)
        is_same_folder = new_inode and new_inode == inode(row["source"])
        if not is_same_folder and file_exists(old_uri):
            return False
        content_hash = hash_of(new_uri)
    except OSError:
        return False
    if fragment:
        content_hash = fragment_hash(content_hash, fragment)
    return bool(content_hash == row["content_hash"])


def _hash_of(uri: str) -> str:
    """Returns the SHA-256 of a file, which need not fit in memory."""
    digest = hashlib.sha256()
    with storage_for(uri).open(uri) as file:
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def _readdress(part: int, old_root: str, new_root: str, catalog: Catalog, writer: Writer) -> int:
    """Moves one part's rows from `old_root` to `new_root`, and returns their number."""
    table = writer.store.read(writer.parts[part], ["uri", "source", "path"])
    addresses = {}
    for row in table.filter(pc.field("source") == old_root).to_pylist():
        if row["uri"].startswith(f"{old_root}#"):  # a member of a container
            new_uri = new_root + row["uri"].removeprefix(old_root)
        else:
            new_uri = f"{new_root}/{row['path']}"
        addresses[row["uri"]] = {"uri": new_uri, "source": new_root}
    return sum(readdress(part, addresses, catalog, writer))


def readdress(part: int, addresses: dict[str, Row], catalog: Catalog, writer: Writer) -> tuple[int, int]:
    """Gives rows of one part, by uri, these new columns. Returns the numbers of those that moved and that merged.

    Where the source was copied and encoded before the original went, the copy's row stays and inherits the work.
    If the two disagree on a value, and neither outranks the other, both rows stay.
    """
    copy_rows = catalog.find([address["uri"] for address in addresses.values()]).tolist()
    edits: dict[str, Row] = {}
    heirs: dict[str, str] = {}  # from a row's uri to that of its copy
    parts_involved = {part}
    for (uri, address), copy_row in zip(addresses.items(), copy_rows, strict=True):
        if copy_row == ABSENT:
            edits[uri] = address
        else:
            heirs[uri] = address["uri"]
            parts_involved.add(int(catalog.rows["part"][copy_row]))
    if heirs:
        heirs = _without_conflicts(writer.store, parts_involved, heirs)

    writer.remove(part, heirs, heirs)
    writer.edit(part, edits)
    return len(edits), len(heirs)


def _without_conflicts(store: Snapshot, parts: set[int], heirs: dict[str, str]) -> dict[str, str]:
    """Returns `heirs` without the pairs of rows that conflict. All the rows lie in `parts`."""
    columns = [LABEL, *store.user_columns]
    is_wanted = pc.field("uri").isin([*heirs, *heirs.values()])
    rows = {}
    for part in parts:
        table = store.read_work(store.parts[part], columns).filter(is_wanted)
        for row in table.to_pylist():
            rows[row["uri"]] = row
    return {uri: heir for uri, heir in heirs.items() if not _are_in_conflict(rows[uri], rows[heir], columns)}


def _are_in_conflict(row: Row, heir: Row, columns: list[str]) -> bool:
    """Returns whether two rows have different values of the same rank in any column."""
    differing = [name for name in columns if row[name] != heir[name]]
    return any(row[origin_column(name)] == heir[origin_column(name)] for name in differing)
