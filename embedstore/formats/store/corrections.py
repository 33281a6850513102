"""Labels that a user sets one by one.

They must be saved at once, even while an encode holds the store's lock. So they first go into `STORE/inbox/`, a small
file for each save, and whoever next has the lock moves them into the parts.
"""

import json
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from operator import eq
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.files.locations import storage_for
from embedstore.formats.store.origins import Origin, read_origins
from embedstore.formats.store.reader import Store
from embedstore.formats.store.writer import Writer

NONE_OF_THESE = "(none)"  # the label of an image that is of no class


class Correction(NamedTuple):
    uri: str
    content_hash: str  # which finds the image if it has moved in the meantime
    label: str | None  # None takes a label back
    origin: int | None = None  # only where an earlier label is put back


def post(root: str, corrections: Sequence[Correction]) -> None:
    with storage_for(root).writing(f"{root}/inbox/{time.time_ns():020}-{uuid.uuid4().hex}.json") as file:
        file.write(json.dumps(corrections).encode())


class Inbox:
    """As it is now. Open it before reading the parts, so that a label on its way is seen in one or the other."""

    def __init__(self, root: str) -> None:
        self._storage = storage_for(root)
        self._files = [uri for uri, _, _ in self._storage.files_in(f"{root}/inbox") if uri.endswith(".json")]
        self._latest: dict[str, Correction] = {}
        for file in self._files:
            with suppress(FileNotFoundError):
                self._latest |= {row[0]: Correction(*row) for row in json.loads(self._storage.read(file))}

    def __bool__(self) -> bool:
        return bool(self._files)

    @property
    def labels(self) -> dict[str, str | None]:
        return {uri: each.label for uri, each in self._latest.items()}

    def applied_to(self, part: pa.Table) -> pa.Table:
        """A whole part's rows, with at least `uri` and `label`. They gain `origin`."""
        return relabelled(part.append_column("origin", [read_origins(part)]), _found(part["uri"], self._latest))

    def empty_into(self, writer: Writer) -> None:
        if self._latest:
            store = writer.store
            parts = [_found(store.read(file, ["uri"])["uri"], self._latest) for file in store.parts]
            placed = {each.uri for found in parts for each in found.values()}
            for part, row, each in _moved(store, [each for uri, each in self._latest.items() if uri not in placed]):
                parts[part].setdefault(row, each)
            for part, found in enumerate(parts):
                if found:
                    writer.replace(part, relabelled(writer.read(part), found))
            writer.wait()
        for file in self._files:  # oldest first, so that after a crash no older label is left to undo a newer one
            self._storage.remove(file)


def relabelled(part: pa.Table, rows: Mapping[int, Correction]) -> pa.Table:
    if not rows:
        return part
    labels, origins = part["label"].to_pylist(), part["origin"].to_pylist()
    for n, correction in rows.items():
        origin = Origin.CORRECTION if labels[n] and origins[n] >= Origin.FILE else Origin.FILE
        labels[n], origins[n] = correction.label, origin if correction.origin is None else correction.origin
    for name, values in (("label", labels), ("origin", origins)):
        part = part.set_column(part.column_names.index(name), name, pa.array(values, part[name].type))
    return part


def _moved(store: Store, corrections: Sequence[Correction]) -> Iterator[tuple[int, int, Correction]]:
    """Each image's part and row. Of several copies, it is the one whose uri ends most like the old one."""
    wanted, copies = {each.content_hash: each for each in corrections}, defaultdict(list)
    for part, file in enumerate(store.parts if wanted else ()):
        rows = store.read(file, ["uri", "content_hash"])
        for row, each in _found(rows["content_hash"], wanted).items():
            old, new = (reversed(uri.split("/")) for uri in (each.uri, rows["uri"][row].as_py()))
            copies[each].append((sum(map(eq, old, new)), part, row))
    return ((*max(places)[1:], each) for each, places in copies.items())


def _found(keys: pa.ChunkedArray, wanted: Mapping[str, Correction]) -> dict[int, Correction]:
    rows = np.flatnonzero(pc.is_in(keys, pa.array(list(wanted), pa.string()))) if wanted else np.empty(0, int)
    return {n: wanted[key] for n, key in zip(rows.tolist(), keys.take(rows).to_pylist(), strict=True)}
