"""Recognising images that moved, so that their rows, and their labels, follow them instead of being doubled."""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

import pyarrow.compute as pc

from embedstore.jobs.encode.catalog import ABSENT, Catalog
from embedstore.sources.items import Item
from embedstore.sources.source import Source, kind_by_name
from embedstore.storage import storage_for
from embedstore.store.rows import Row
from embedstore.store.writer import Writer

log = logging.getLogger(__name__)

SAMPLED_PARTS, SAMPLED_ROWS = 4, 16


def follow_moved_folders(sources: Sequence[Source], writer: Writer) -> tuple[Catalog, dict[str, int]]:
    """Give the rows of a folder that has moved to one of `sources` their new address.

    This comes before anything is listed, so the run then sees an ordinary folder: what is unchanged is not read,
    and what was changed or deleted on the way is updated or pruned as usual. Returns the catalog of the store as it
    then is, and the number of rows that left each old root.
    """
    catalog, named, moved = Catalog(writer.store), {source.root for source in sources}, {}
    folders = [source.root for source in sources if source.kind == "folder"]
    for old in [root for root in catalog.sources if root not in named and kind_by_name(root) == "file"]:
        candidates = [new for new in folders if _is_same_folder(old, new)] if _is_in_place(old) else folders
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
                    catalog, moved[old] = Catalog(writer.store), count
                break
    return catalog, moved


def claim_left_row(item: Item, left: list[Row]) -> Row | None:
    """Of the rows with this item's bytes whose own file `has_left`, take out the one that it is, if any.

    Equal bytes are not enough, since the other file may be on a disk that is merely unmounted.
    """
    name = item.path.rpartition("/")[2]
    for row in sorted(left, key=lambda row: row["path"] != item.path):
        if row["source"] == item.source or row["path"].rpartition("/")[2] == name:
            left[:] = [other for other in left if other is not row]
            return row
    return None


def file_exists(uri: str) -> bool:
    """In doubt it does, so that its row stays where it is."""
    with suppress(OSError):
        return storage_for(uri).exists(uri)
    return True


def has_left(row: Row, new_source: str, exists: Callable[[str], bool] = file_exists) -> bool:
    """Whether the row's file, or its container, is gone, or is only a second name for `new_source`."""
    file = row["source"] if row["uri"].startswith(f"{row['source']}#") else row["uri"]
    return _is_same_folder(row["source"], new_source) or not exists(file)


def _is_same_folder(old: str, new: str) -> bool:
    """As when the old place is now a link to the new one, or one disk is mounted twice."""
    with suppress(OSError):
        return old != new and os.path.samefile(old, new)
    return False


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
        if row["uri"] != row["source"] and storage.stat(uri)[1] == row["size"] and has_left(row, root):
            return bool(hashlib.sha256(storage.read(uri)).hexdigest() == row["content_hash"])
    return False


def _readdress(part: int, old: str, new: str, catalog: Catalog, writer: Writer) -> int:
    """Where the folder was copied and encoded before the original went, the copy's row stays and inherits the label."""
    rows = writer.read(part).select(["uri", "source", "path", "label"]).filter(pc.field("source") == old).to_pylist()
    uris = [f"{new}/{row['path']}" for row in rows]
    inherited: dict[int, dict[str, Row]] = defaultdict(dict)
    edits: dict[str, Row | None] = {}
    for row, uri, found in zip(rows, uris, catalog.find(uris).tolist(), strict=True):
        if found == ABSENT:
            edits[row["uri"]] = {"uri": uri, "source": new}
        elif not row["label"] or catalog.rows["label"][found] == hash(row["label"]):
            edits[row["uri"]] = None
        elif catalog.rows["label"][found] == hash(""):
            inherited[int(catalog.rows["part"][found])][uri], edits[row["uri"]] = {"label": row["label"]}, None
    for heir, labels in inherited.items():
        writer.edit(heir, labels)
    if edits:
        writer.edit(part, edits)
    return len(edits)
