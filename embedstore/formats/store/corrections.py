"""Labels that a user sets one by one.

They must be saved at once, even while an encode holds the store's lock. So they first go into `STORE/inbox/`, a small
file for each save, and whoever next has the lock moves them into the parts.
"""

import json
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.files.locations import storage_for
from embedstore.formats.store.origins import Origin, read_origins
from embedstore.formats.store.writer import Writer

NONE_OF_THESE = "(none)"  # the label of an image that is of no class


class Correction(NamedTuple):
    uri: str
    content_hash: str  # which finds the image if it has moved in the meantime
    label: str | None  # None takes a label back
    origin: int = Origin.CORRECTION.value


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
        left = dict(self._latest)
        for column in ("uri", "content_hash"):
            wanted = {getattr(each, column): each for each in left.values()}
            for n, file in enumerate(writer.parts if wanted else ()):
                if found := _found(writer.store.read(file, [column])[column], wanted):
                    writer.replace(n, relabelled(writer.read(n), found))
                    for each in found.values():
                        left.pop(each.uri, None)
        writer.wait()
        for file in self._files:  # oldest first, so that after a crash no older label is left to undo a newer one
            self._storage.remove(file)


def relabelled(part: pa.Table, rows: Mapping[int, Correction]) -> pa.Table:
    if not rows:
        return part
    labels, origins = part["label"].to_pylist(), part["origin"].to_pylist()
    for n, correction in rows.items():
        labels[n], origins[n] = correction.label, correction.origin
    for name, values in (("label", labels), ("origin", origins)):
        part = part.set_column(part.column_names.index(name), name, pa.array(values, part[name].type))
    return part


def _found(keys: pa.ChunkedArray, wanted: Mapping[str, Correction]) -> dict[int, Correction]:
    rows = np.flatnonzero(pc.is_in(keys, pa.array(list(wanted), pa.string()))) if wanted else np.empty(0, int)
    return {n: wanted[key] for n, key in zip(rows.tolist(), keys.take(rows).to_pylist(), strict=True)}
