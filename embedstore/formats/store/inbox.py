"""What must be saved at once, even while an encode holds the store's lock. Each save is a small file of its own.

`STORE/inbox/` holds labels that a user set one by one, until whoever next has the lock moves them into the parts.
`STORE/suggested/` lists the images that were picked for labelling, which are therefore no random sample.
"""

import json
import time
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.files.locations import storage_for
from embedstore.formats.store.labels import Origin
from embedstore.vectors import with_columns


class Correction(NamedTuple):
    uri: str
    content_hash: str  # which finds the image if it has moved in the meantime
    label: str | None  # None takes a label back
    origin: int | None = None  # only where an earlier label is put back


def post(root: str, entries: Iterable[object], folder: str = "inbox") -> None:
    with storage_for(root).writing(f"{root}/{folder}/{time.time_ns():020}-{uuid.uuid4().hex}.json") as file:
        file.write(json.dumps(list(entries)).encode())


def posted(root: str, folder: str) -> dict[str, list[Any]]:
    """By file, oldest first."""
    storage, found = storage_for(root), {}
    for file in (uri for uri, _, _ in storage.files_in(f"{root}/{folder}") if uri.endswith(".json")):
        with suppress(FileNotFoundError):
            found[file] = json.loads(storage.read(file))
    return found


class Inbox(dict[str, Correction]):
    """The latest by uri. Open it before reading the parts, so that a label on its way is seen in one or the other."""

    def __init__(self, root: str | None = None) -> None:
        self.files = posted(root, "inbox") if root else {}
        super().__init__((row[0], Correction(*row)) for rows in self.files.values() for row in rows)


def corrected(rows: pa.Table, corrections: Mapping[str, Correction]) -> pa.Table:
    """Rows with `uri`, `label` and `origin`. A correction replaces any label."""
    if not corrections:
        return rows
    which, given = pc.index_in(rows["uri"], pa.array(list(corrections))), corrections.values()
    labels = pa.array([each.label for each in given], pa.string()).take(which)
    origins = np.int8([Origin.CORRECTION if each.origin is None else each.origin for each in given])  # type: ignore[arg-type]
    origins = pc.if_else(labels.is_valid(), pa.array(origins).take(which), np.int8(Origin.NOBODY))
    news = {"label": labels, "origin": origins}
    return with_columns(rows, **{name: pc.if_else(which.is_valid(), new, rows[name]) for name, new in news.items()})
