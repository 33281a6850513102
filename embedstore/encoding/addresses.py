"""Giving a whole source's rows new addresses, before anything is listed.

The run then sees an ordinary source: what is unchanged is not read, and what was changed or deleted on the way is
updated or pruned as usual.
"""

import hashlib
import logging
import os
from collections.abc import Sequence
from contextlib import suppress

import pyarrow.compute as pc

from embedstore.encoding.catalog import Catalog
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.identity import file_exists, inode
from embedstore.formats.store.labels import LABEL, origin_column
from embedstore.formats.store.reader import Store
from embedstore.formats.store.rows import Row, VectorRequirements
from embedstore.formats.store.writer import Writer
from embedstore.sources.source import Source, kind_by_name
from embedstore.storage.locations import storage_for

log = logging.getLogger(__name__)

SAMPLED_PARTS, SAMPLED_ROWS = 4, 16


def update_addresses(
    sources: Sequence[Source], writer: Writer, standard: VectorRequirements
) -> tuple[Catalog, dict[str, int]]:
    """Returns the catalog of the store as it then is, and the number of rows that left each source that has moved."""
    catalog, named, moved = Catalog(writer.store, standard), {source.root for source in sources}, {}
    folders = [source.root for source in sources if source.kind == "folder"]
    for old in [root for root in catalog.sources if root not in named and kind_by_name(root) == "file"]:
        candidates = [new for new in folders if inode(old) == inode(new)] if _is_in_place(old) else folders
        samples = _sample(old, catalog) if candidates else {}
        for new in candidates:
            votes = {part: [_has_moved(row, new) for row in rows] for part, rows in samples.items()}
            # Half, because two unrelated folders may well share a logo, and one of them may be merely unmounted.
            if 2 * sum(map(sum, votes.values())) >= sum(map(len, votes.values())):
                # The best evidence goes last, so that after a crash halfway the rest is still recognised.
                share = {part: sum(each) / len(each) for part, each in votes.items()}
                parts = sorted(catalog.parts_of[old], key=lambda part: share.get(part, 0))
                if count := sum(_readdress(part, old, new, catalog, writer) for part in parts):
                    log.info("%s has moved to %s.", old, new)
                    catalog, moved[old] = Catalog(writer.store, standard), count
                break
    merged = {
        old: sum(_readdress(part, old, new, catalog, writer) for part in catalog.parts_of[old])
        for old, new in _copied_containers(sources, catalog).items()
    }
    return Catalog(writer.store, standard) if merged else catalog, moved | merged


def _copied_containers(sources: Sequence[Source], catalog: Catalog) -> dict[str, str]:
    """Those that are gone, each with a named one of the same file name that the store holds the same members of."""

    def members(root: str) -> set[tuple[str, str]]:
        rows = catalog.rows_of(root, ["source", "path", "content_hash"]).to_pylist()
        return {(row["path"], row["content_hash"]) for row in rows}

    stored = {source.root for source in sources if source.is_container and source.root in catalog.parts_of}
    by_name = {root.rpartition("/")[2]: root for root in stored}
    alike = {old: new for old in catalog.sources if old not in stored and (new := by_name.get(old.rpartition("/")[2]))}
    return {old: new for old, new in alike.items() if not file_exists(old) and members(old) <= members(new)}


def _is_in_place(root: str) -> bool:
    """Known without a request. An empty folder is what an unmounted disk leaves behind."""
    with suppress(OSError), os.scandir(root) as entries:
        return any(entries)
    return os.path.isfile(root)


def _sample(source: str, catalog: Catalog) -> dict[int, list[Row]]:
    parts, samples = catalog.parts_of[source], {}
    for part in parts[:: -(-len(parts) // SAMPLED_PARTS)]:
        table = catalog.store.read(catalog.store.parts[part], ["uri", "source", "path", "size", "content_hash"])
        rows = table.filter(pc.field("source") == source).to_pylist()
        samples[part] = rows[:: -(-len(rows) // SAMPLED_ROWS)]
    return samples


def _has_moved(row: Row, root: str) -> bool:
    storage, uri = storage_for(root), f"{root}/{row['path']}"
    with suppress(OSError):
        is_there = row["uri"] != row["source"] and storage.stat(uri)[1] == row["size"]
        if is_there and ((inode(root) and inode(root) == inode(row["source"])) or not file_exists(row["uri"])):
            return bool(hashlib.sha256(storage.read(uri)).hexdigest() == row["content_hash"])
    return False


def _readdress(part: int, old: str, new: str, catalog: Catalog, writer: Writer) -> int:
    """Where the source was copied and encoded before the original went, the copy's row stays and inherits the work.

    If the two disagree on a value, and neither outranks the other, both rows stay.
    """
    store = writer.store
    rows = store.read(writer.parts[part], ["uri", "source", "path"]).filter(pc.field("source") == old).to_pylist()
    uris = [new + r["uri"][len(old) :] if r["uri"].startswith(f"{old}#") else f"{new}/{r['path']}" for r in rows]
    edits: dict[str, Row] = {}
    heirs: dict[str, str] = {}
    parts = {part}
    for row, uri, found in zip(rows, uris, catalog.find(uris).tolist(), strict=True):
        if found == ABSENT:
            edits[row["uri"]] = {"uri": uri, "source": new}
        else:
            heirs[row["uri"]] = uri
            parts.add(int(catalog.rows["part"][found]))
    heirs = _without_disputes(store, parts, heirs) if heirs else {}
    writer.remove(part, heirs, heirs)
    writer.edit(part, edits)
    return len(edits) + len(heirs)


def _without_disputes(store: Store, parts: set[int], heirs: dict[str, str]) -> dict[str, str]:
    """Leaves out each pair of rows, which lie in those parts, that has two values of one rank for some column."""
    columns = [LABEL, *store.users_columns]
    is_wanted = pc.field("uri").isin([*heirs, *heirs.values()])
    tables = (store.read_work(store.parts[part], columns).filter(is_wanted) for part in parts)
    work = {row["uri"]: row for table in tables for row in table.to_pylist()}

    def disagree(one: Row, other: Row) -> bool:
        differing = (name for name in columns if one[name] != other[name])
        return any(one[origin_column(name)] == other[origin_column(name)] for name in differing)

    return {uri: heir for uri, heir in heirs.items() if not disagree(work[uri], work[heir])}
