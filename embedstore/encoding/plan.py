"""Sets what the sources list against what the store holds, without reading any image that is unchanged."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from embedstore.encoding.backlog import Job
from embedstore.encoding.catalog import REPEATED, Catalog, stamps
from embedstore.encoding.messages import Read
from embedstore.formats.store.hash_index import ABSENT, hashes
from embedstore.formats.store.identity import file_exists
from embedstore.formats.store.labels import Origin, outranks
from embedstore.formats.store.rows import Row
from embedstore.sources import containers
from embedstore.sources.items import (
    HEAD_BYTES,
    UNVERSIONED,
    Failure,
    Item,
    Skipped,
    begins_as_image,
    may_be_image,
    named_as_image,
    skipped_file,
)
from embedstore.sources.labels import folder_of
from embedstore.sources.path_filter import PathFilter
from embedstore.sources.source import Listing, Source
from embedstore.storage.locations import request_each, storage_for
from embedstore.tables.reading import in_chunks
from embedstore.vectors import Indices

AT_ONCE = 4096


@dataclass
class Plan:
    """For one stretch of one source's listing."""

    source: Source
    listed: int = 0
    unchanged: int = 0
    relabelled: int = 0
    overruled: int = 0  # labels that the user gave in this run, and that a stored one outranks
    to_encode: list[Item] = field(default_factory=list)
    edits: list[tuple[int, str, Row]] = field(default_factory=list)  # part, uri, columns: no need to read the image
    failures: list[Failure] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    unopened_bytes: int = 0  # of a source that a worker must read, to learn what it holds


class Planner:
    def __init__(self, catalog: Catalog, *, label_by_folder: bool = False, paths: dict[str, str] | None = None) -> None:
        """Given `paths`, the run notes there what it calls each uri, and takes no row from its source."""
        self._catalog, self._label_by_folder, self._paths = catalog, label_by_folder, paths
        self._exists = cache(file_exists)
        self._lock = threading.Lock()  # folders are planned on one thread, and containers' members on another

    def plan(self, source: Source) -> Iterator[Plan]:
        if listing := self._finished(source) if source.is_container else source.list():
            yield from (self.compare(source, chunk) for chunk in in_chunks(listing, AT_ONCE))
        else:
            yield Plan(source, unopened_bytes=source.size() + 1)

    def of_job(self, job: Job, read: Read) -> Plan | None:
        """Only now that a stretch of a container has been read is it known what it holds."""
        return (
            self.compare(job.stretch.source, [*read.items, *read.failures]) if job.stretch and not job.items else None
        )

    def compare(self, source: Source, entries: Sequence[Item | Failure]) -> Plan:
        plan = Plan(source)
        items = _checked(entries, plan)
        with self._lock:
            if plan.failures:
                # An image that cannot be looked at is not a deleted one, so it counts as listed and keeps its row.
                is_first = self._catalog.claim([failure.uri for failure in plan.failures]) != REPEATED
                kept = zip(plan.failures, is_first, strict=True)
                plan.failures = [each for each, first in kept if first or each.hides_images]
            rows = self._catalog.claim([item.uri for item in items])
        if self._label_by_folder:  # a third of the time of _replace
            labelled = ((item, folder_of(item.path)) for item in items)
            items = [
                tuple.__new__(Item, (*i[:5], name, Origin.FOLDERS.value, *i[7:])) if name else i for i, name in labelled
            ]
        if self._paths is not None:
            self._paths.update((item.uri, item.path) for item in items)
        if (rows >= 0).any():
            self._compare_stored([items[n] for n in np.flatnonzero(rows >= 0).tolist()], rows[rows >= 0], plan)
        new = [items[n] for n in np.flatnonzero(rows == ABSENT).tolist()]
        new = new if source.is_container else sorted(_images(new, plan.skipped))
        plan.to_encode += new
        plan.listed = len(new) + int((rows != ABSENT).sum())
        return plan

    def _compare_stored(self, items: list[Item], rows: Indices, plan: Plan) -> None:
        _, _, _, sizes, versions, labels, origins, *_ = zip(*items, strict=True)
        stored = self._catalog.rows[rows]
        same = (stored["stamp"] == stamps(sizes, versions)) & ~stored["outdated"]
        new_label = new_origin = np.zeros(len(items), bool)
        if any(labels):
            wanted, origin = hashes(label or "" for label in labels), np.array([each or 0 for each in origins])
            differs, wins = wanted != stored["label"], outranks(origin, stored["origin"])
            new_label, new_origin = (
                (wanted != hash("")) & wins & each for each in (differs, origin != stored["origin"])
            )
            plan.overruled = int(((wanted != hash("")) & differs & ~wins & (origin > Origin.CONTAINER)).sum())
        plan.unchanged, plan.relabelled = int(same.sum()), int((same & new_label).sum())

        # Only the exceptions are handled one by one.
        elsewhere = stored["source"] != self._catalog.code(plan.source.root)
        for n in np.flatnonzero(~same | elsewhere | new_label | new_origin).tolist():
            item = items[n]
            is_adopted = elsewhere[n] and self._adopts(plan.source, self._catalog.sources[stored["source"][n]])
            edit: Row = {"source": item.source, "path": item.path} if is_adopted else {}
            edit |= {"label": item.label, "origin": item.origin} if new_label[n] or new_origin[n] else {}
            if not same[n]:
                plan.to_encode.append(item._replace(source="") if elsewhere[n] and not is_adopted else item)
            elif edit:
                plan.edits.append((int(stored["part"][n]), item.uri, edit))

    def _adopts(self, new: Source, old: str) -> bool:
        """A row stays with its source, whose listing decides when it is pruned. It passes only to a folder that is
        not inside that source, or to any source once its own is gone."""
        is_around = new.kind == "folder" and not new.root.startswith(f"{old}/")
        return self._paths is None and (is_around or not self._exists(old))

    def _finished(self, source: Source) -> Listing | None:
        """A container's listing as the store has it, if that is complete and current."""
        if source.root not in self._catalog.parts_of:
            return None
        columns = ["uri", "source", "path", "size", "version"]
        rows = self._catalog.rows_of(source.root, [*dict.fromkeys([*columns, *self._catalog.standard.columns])])
        rows = rows.filter(~self._catalog.standard.outdated(rows))
        if not (stamp := containers.finished_version(source.root, rows["version"].to_pylist(), source.columns)):
            return None
        items = map(Item, *(rows[column].to_pylist() for column in columns))
        current = (item for item in items if item.version.partition("/")[0] == stamp)
        return PathFilter(source.root, source.exclude).sift(current, is_container=True)


def _checked(entries: Sequence[Item | Failure], plan: Plan) -> list[Item]:
    """The items, with failures set aside, among them any name that Parquet's UTF-8 cannot hold."""
    items, failures = [], plan.failures
    for entry in entries:
        if not entry.uri.isascii() and (uri := _printable(entry.uri)) != entry.uri:
            if named_as_image(uri):
                failures.append(Failure(uri, _printable(entry.path), "its name is not UTF-8: rename it"))
        elif isinstance(entry, Item):
            items.append(entry)
        elif isinstance(entry, Skipped):
            plan.skipped.append(entry)
        else:
            failures.append(entry)
    return items


def _printable(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def _images(items: list[Item], skipped: list[Skipped]) -> list[Item]:
    """Without the files that neither their name nor their first bytes show to be images."""

    def is_other(uri: str) -> bool:
        try:
            return not may_be_image(uri) or not begins_as_image(storage_for(uri).read(uri, HEAD_BYTES))
        except OSError:
            return True

    doubtful = [item.uri for item in items if not named_as_image(item.uri) and item.version != UNVERSIONED]
    others = {uri for uri, other in zip(doubtful, request_each(is_other, doubtful, doubtful), strict=True) if other}
    skipped += map(skipped_file, others)
    return [item for item in items if item.uri not in others] if others else items
