"""Opening a store for writing, and changing its labels. A change is checked whole before any of it is written."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.files.locations import storage_for
from embedstore.files.records import as_records
from embedstore.formats.footer import Space
from embedstore.formats.store.identity import most_like
from embedstore.formats.store.inbox import Inbox, corrected
from embedstore.formats.store.labels import Origin, settled
from embedstore.formats.store.writer import Writer, lock_store
from embedstore.vectors import with_columns

log = logging.getLogger(__name__)


@contextmanager
def writing(root: str, space: Space) -> Iterator[Writer]:
    """Under the store's lock. The inbox is emptied into the parts before, and again after."""
    with lock_store(root) as lock, Writer(root, space, lock) as writer:
        _take_inbox(writer)
        yield writer
        _take_inbox(writer)


def change_labels(
    writer: Writer, offer: Callable[[pa.Table], pa.Array], origin: Origin, *, correcting: bool = False
) -> Counter[str]:
    """`offer` gives labels or nulls for a part's rows. Counts those that were `same`, `changed`, or `overruled`."""
    store, counts, changes = writer.store, Counter[str](), {}
    for part, file in enumerate(store.parts):
        rows = store.read(file, ["uri", "path", "label", "origin"])
        after = settled(rows, labels := offer(rows), origin, correcting=correcting)
        same, taken = (np.count_nonzero(pc.equal(labels, each["label"]).fill_null(False)) for each in (rows, after))
        counts.update(same=int(same), changed=int(taken - same), overruled=len(labels) - labels.null_count - int(taken))
        if not after.equals(rows):
            changes[part] = after.select(["label", "origin"])
    for part, after in changes.items():
        writer.replace(part, with_columns(writer.read(part), label=after["label"], origin=after["origin"]))
    return counts


def _take_inbox(writer: Writer) -> None:
    if not (inbox := Inbox(writer.root)).files:
        return
    store, storage, copies = writer.store, storage_for(writer.root), defaultdict[str, dict[str, int]](dict)
    is_wanted = pc.field("uri").isin(list(inbox)) | pc.field("content_hash").isin([c[1] for c in inbox.values()])
    for part, file in enumerate(store.parts if inbox else ()):
        for row in store.read(file, ["uri", "content_hash"]).filter(is_wanted).to_pylist():
            copies[row["content_hash"]][row["uri"]] = part
    parts = {uri: part for rows in copies.values() for uri, part in rows.items()}
    places = {uri: uri if uri in parts else most_like(uri, copies[each.content_hash]) for uri, each in inbox.items()}
    placed = {new: inbox[old] for old, new in places.items() if new} | {u: inbox[u] for u in inbox if u in parts}
    for part in sorted({parts[uri] for uri in placed}):
        writer.replace(part, corrected(writer.read(part), placed))
    if lost := [{"uri": uri, "label": inbox[uri].label} for uri in inbox if inbox[uri].label and not places[uri]]:
        with storage.writing(file := f"{writer.root}/dropped/labels-{time.time_ns()}.csv") as kept:
            kept.writelines(as_records(file, [pa.Table.from_pylist(lost)]))
        log.warning("%d labels from review match no image of the store any more. They are kept in %s.", len(lost), file)
    writer.wait()
    for file in inbox.files:  # oldest first, so that after a crash no older label is left to undo a newer one
        storage.remove(file)
