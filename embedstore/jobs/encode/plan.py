"""Sets what the sources list against what the store holds, without reading any image that is unchanged."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.jobs.encode.catalog import ABSENT, REPEATED, Catalog, stamps
from embedstore.labels import Labels
from embedstore.sources import containers
from embedstore.sources.items import HEAD_BYTES, Failure, Item, begins_as_image, named_as_image
from embedstore.sources.source import Listing, Source
from embedstore.storage import storage_for
from embedstore.store.hash_index import hashes
from embedstore.store.rows import FAST, Row
from embedstore.workers.messages import Task

FILES_AT_ONCE, MEMBERS_AT_ONCE = 4096, 64  # members carry their bytes


@dataclass
class Plan:
    """For one stretch of one source's listing."""

    source: Source
    listed: int = 0
    unchanged: int = 0
    tasks: list[Task] = field(default_factory=list)
    edits: list[tuple[int, str, Row]] = field(default_factory=list)  # part, uri, columns: no need to read the image
    failures: list[Failure] = field(default_factory=list)


class Planner:
    def __init__(self, catalog: Catalog, labels: Labels | None, *, fast: bool) -> None:
        self._catalog = catalog
        self._labels = labels
        self._fast = fast

    def plan(self, source: Source) -> Iterator[Plan]:
        finished = self._finished(source) if source.is_container else None
        listing = finished or source.list()
        while chunk := list(
            islice(listing, MEMBERS_AT_ONCE if source.is_container and not finished else FILES_AT_ONCE)
        ):
            plan = Plan(source)
            items = _checked(chunk, plan.failures)
            # An image that cannot be looked at is not a deleted one, so it counts as listed and keeps its row.
            first_seen = self._catalog.claim([failure.uri for failure in plan.failures]) != REPEATED
            plan.failures = [failure for failure, first in zip(plan.failures, first_seen, strict=True) if first]
            if items:
                self._compare(items, plan)
            yield plan

    def _compare(self, items: list[Item], plan: Plan) -> None:
        uris, _, paths, sizes, versions, labels, _ = zip(*items, strict=True)
        rows = self._catalog.claim(uris)
        present = np.flatnonzero(rows >= 0)
        stored = self._catalog.rows[rows[present]]
        same = (stored["stamp"] == stamps(sizes, versions)[present]) & (self._fast | ~stored["fast"])
        if plan.source.is_container:  # its labels were taken when it was new, and may have been corrected since
            settled = set(present[same].tolist())
            labels = tuple(None if n in settled else label for n, label in enumerate(labels))
        if self._labels:
            given = [
                self._labels.get(uri, path) if new else None
                for uri, path, new in zip(uris, paths, (rows != REPEATED).tolist(), strict=True)
            ]
            labels = tuple(label or own for label, own in zip(given, labels, strict=True))

        differs = stored["source"] != self._catalog.code(plan.source.root)
        if any(labels):
            wanted = hashes(label or "" for label in labels)[present]
            differs |= (wanted != stored["label"]) & (wanted != hash(""))

        # Only the exceptions are handled one by one.
        for n, row, is_same in zip(
            present[differs | ~same], stored[differs | ~same], same[differs | ~same], strict=True
        ):
            item = self._rehomed(items[n]._replace(label=labels[n]), self._catalog.sources[row["source"]])
            if not is_same:
                plan.tasks.append(Task(item, int(row["part"])))
            elif edit := _edit(item, row["label"], self._catalog.sources[row["source"]]):
                plan.edits.append((int(row["part"]), item.uri, edit))
        new = _images([Item(*items[n][:5], labels[n], items[n].data) for n in np.flatnonzero(rows == ABSENT).tolist()])
        plan.tasks += [Task(item, None) for item in new]
        plan.tasks.sort(key=lambda task: task.item.uri)
        plan.unchanged = int(same.sum())
        plan.listed = len(present) + len(new) + int((rows == REPEATED).sum())

    def _rehomed(self, item: Item, stored_source: str) -> Item:
        """Naming a file, or a subfolder, of a stored folder leaves its rows with that folder."""
        if item.source.startswith(f"{stored_source}/") and item.uri.startswith(item.source):
            return item._replace(source=stored_source, path=item.uri[len(stored_source) + 1 :])
        return item

    def _finished(self, source: Source) -> Listing | None:
        """A container's listing as the store has it, if that is complete and current."""
        store, columns = self._catalog.store, ["uri", "source", "path", "size", "version"]
        if not (parts := self._catalog.parts_of.get(source.root)):
            return None
        rows = pa.concat_tables(store.read(store.parts[part], [*columns, "encoder"]) for part in parts)
        rows = rows.filter(pc.field("source") == source.root)
        if not self._fast:
            rows = rows.filter(~pc.ends_with(pc.field("encoder"), FAST))
        if not (stamp := containers.finished_version(source.root, rows["version"].to_pylist())):
            return None
        items = map(Item, *(rows[column].to_pylist() for column in columns))
        return (item for item in items if item.version.partition("/")[0] == stamp)


def _checked(chunk: list[Item | Failure], failures: list[Failure]) -> list[Item]:
    """The items, with failures set aside, among them any name that Parquet's UTF-8 cannot hold."""
    items = []
    for entry in chunk:
        if not entry.uri.isascii() and (uri := _printable(entry.uri)) != entry.uri:
            if named_as_image(uri):
                failures.append(Failure(uri, _printable(entry.path), "its name is not UTF-8: rename it"))
        elif isinstance(entry, Item):
            items.append(entry)
        else:
            failures.append(entry)
    return items


def _printable(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def _edit(item: Item, stored_label: int, stored_source: str) -> Row:
    edit: Row = {} if item.source == stored_source else {"source": item.source, "path": item.path}
    return edit | ({"label": item.label} if item.label and hash(item.label) != stored_label else {})


def _images(items: list[Item]) -> list[Item]:
    """Without the files that neither their name nor their first bytes show to be images."""

    def is_other(uri: str) -> bool:
        try:
            return not begins_as_image(storage_for(uri).read(uri, HEAD_BYTES))
        except OSError:
            return True

    if not (doubtful := [item.uri for item in items if item.data is None and not named_as_image(item.uri)]):
        return items
    verdicts = storage_for(doubtful[0]).map(is_other, doubtful)
    others = {uri for uri, other in zip(doubtful, verdicts, strict=True) if other}
    return [item for item in items if item.uri not in others]
