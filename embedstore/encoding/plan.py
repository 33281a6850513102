"""Compares what the sources list with what the store holds, without reading any image that is unchanged."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from numpy.typing import NDArray

from embedstore.encoding.catalog import REPEATED, Catalog, stamps
from embedstore.encoding.link_checks import LinkChecker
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
    unreadable_format,
)
from embedstore.sources.labels import folder_of
from embedstore.sources.path_filter import PathFilter
from embedstore.sources.source import Listing, Source
from embedstore.sources.stubs import MAX_POINTER_BYTES, pointer_error
from embedstore.storage.locations import request_each, storage_for
from embedstore.tables.reading import in_chunks
from embedstore.vectors import Indices

AT_ONCE = 4096  # entries of a listing that are compared with the catalog in one go


@dataclass
class Plan:
    """What to do about one chunk of one source's listing."""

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
    """Decides which listed images need encoding, which need only an edit, and which are unchanged."""

    def __init__(
        self,
        catalog: Catalog,
        link_checker: LinkChecker,
        *,
        label_by_folder: bool = False,
        refresh: bool = False,
        paths: dict[str, str] | None = None,
    ) -> None:
        """With `refresh`, every image is read again, whatever its version.

        If `paths` is given, the planner notes each listed uri's path in it, and takes no row from its source.
        """
        self._refresh = refresh
        self._catalog = catalog
        self._link_checker = link_checker
        self._label_by_folder = label_by_folder
        self._paths = paths
        self._source_exists = cache(file_exists)
        self._lock = threading.Lock()  # folders are planned on one thread, and containers' members on another

    def plan(self, source: Source) -> Iterator[Plan]:
        """Yields a plan for each chunk of a source's listing, or a single one for a container that must be read."""
        listing = self._stored_listing(source) if source.is_container else source.list()
        if not listing:
            yield Plan(source, unopened_bytes=source.size() + 1)  # never 0, so that an empty file is read too
            return
        for chunk in in_chunks(listing, AT_ONCE):
            yield self.compare(source, chunk)

    def compare(self, source: Source, entries: Sequence[Item | Failure]) -> Plan:
        """Marks some entries of a source as listed, and returns the plan for them."""
        plan = Plan(source)
        items = _set_failures_aside(entries, plan)
        with self._lock:
            if plan.failures:
                plan.failures = self._mark_failures_listed(plan.failures)
            rows = self._catalog.mark_listed([item.uri for item in items])
        if self._label_by_folder:
            items = _with_folder_labels(items)
        if self._paths is not None:
            self._paths.update((item.uri, item.path) for item in items)

        has_links = source.kind == "manifest" and any(item.version == UNVERSIONED for item in items)
        checks_links = has_links and self._link_checker.start_check(source)
        is_stored = rows >= 0
        if is_stored.any():
            self._compare_stored(_select(items, is_stored), rows[is_stored], plan, checks_links=checks_links)

        is_new = rows == ABSENT
        new_items = _select(items, is_new)
        if not source.is_container:
            new_items = sorted(_only_images(new_items, plan.skipped))
        plan.to_encode += new_items
        if not source.is_container:
            _set_pointers_aside(plan)
        plan.listed = len(new_items) + int((~is_new).sum())
        return plan

    def _mark_failures_listed(self, failures: list[Failure]) -> list[Failure]:
        """Marks failures as listed, and returns those that are new to this run or that hide images.

        An image that cannot be looked at is not a deleted one, so it counts as listed and keeps its row.
        """
        rows = self._catalog.mark_listed([failure.uri for failure in failures])
        return [failure for failure, row in zip(failures, rows, strict=True) if row != REPEATED or failure.hides_images]

    def _compare_stored(self, items: list[Item], rows: Indices, plan: Plan, *, checks_links: bool) -> None:
        """Fills in the plan for items that the store has already, in those `rows` of the catalog."""
        listed = dict(zip(Item._fields, zip(*items, strict=True), strict=True))  # a tuple of values for each field
        stored = self._catalog.rows[rows]
        has_same_stamp = stored["stamp"] == stamps(listed["size"], listed["version"])
        is_unchanged = has_same_stamp & ~stored["outdated"]
        if self._refresh:
            is_unchanged[:] = False
        elif checks_links:
            is_link = is_unchanged & (np.array(listed["version"]) == UNVERSIONED)
            is_stale = self._link_checker.stale(plan.source, _select(items, is_link), rows[is_link])
            is_unchanged[is_link] = np.logical_not(is_stale)
        labels = _compare_labels(listed["label"], listed["origin"], stored)
        plan.unchanged = int(is_unchanged.sum())
        plan.relabelled = int((is_unchanged & labels.has_new_label).sum())
        plan.overruled = labels.overruled

        # Only the exceptions are handled one by one.
        has_other_source = stored["source"] != self._catalog.source_code(plan.source.root)
        for position in np.flatnonzero(~is_unchanged | has_other_source | labels.needs_edit).tolist():
            item = items[position]
            edit: Row = {}
            if has_other_source[position]:
                old_root = self._catalog.sources[stored["source"][position]]
                if self._adopts(plan.source, old_root):
                    edit = {"source": item.source, "path": item.path}
                elif not is_unchanged[position]:
                    item = item._replace(source="")  # so that its row keeps its source and path

            if not is_unchanged[position]:
                plan.to_encode.append(item)
                continue
            if labels.needs_edit[position]:
                edit |= {"label": item.label, "origin": item.origin}
            if edit:
                plan.edits.append((int(stored["part"][position]), item.uri, edit))

    def _adopts(self, source: Source, old_root: str) -> bool:
        """Returns whether `source` takes over a row that it lists, and that belongs to `old_root`.

        A row stays with its source, whose listing decides when it is pruned. It passes only to a folder that is
        not inside that source, or to any source once its own is gone.
        """
        if self._paths is not None:
            return False
        if source.kind == "folder" and not source.root.startswith(f"{old_root}/"):
            return True
        return not self._source_exists(old_root)

    def _stored_listing(self, source: Source) -> Listing | None:
        """Returns a container's listing as the store has it, if that is complete and current."""
        if self._refresh or source.root not in self._catalog.parts_of:
            return None
        requirements = self._catalog.requirements
        item_columns = ["uri", "source", "path", "size", "version"]
        other_columns = [name for name in requirements.columns if name not in item_columns]
        rows = self._catalog.rows_of(source.root, item_columns + other_columns)
        rows = rows.filter(~requirements.outdated(rows))

        stamp = containers.finished_version(source.root, rows["version"].to_pylist(), source.columns)
        if not stamp:
            return None
        values_by_column = [rows[name].to_pylist() for name in item_columns]
        items = map(Item, *values_by_column)
        current_items = (item for item in items if item.version.partition("/")[0] == stamp)
        return PathFilter(source.root, source.exclude).sift(current_items, is_container=True)


@dataclass(frozen=True)
class LabelChanges:
    """How the labels that a listing gives differ from the stored ones."""

    has_new_label: NDArray[np.bool_]
    needs_edit: NDArray[np.bool_]  # the label is new, or its origin is
    overruled: int  # as in `Plan`


def _compare_labels(
    labels: Sequence[str | None], origins: Sequence[int | None], stored: NDArray[np.void]
) -> LabelChanges:
    """Compares listed labels with those of their catalog rows. The label whose origin outranks the other's wins."""
    if not any(labels):
        no_changes = np.zeros(len(labels), bool)
        return LabelChanges(no_changes, no_changes, overruled=0)

    label_hashes = hashes(label or "" for label in labels)
    ranks = np.array([origin or 0 for origin in origins])
    has_label = label_hashes != hash("")
    differs = has_label & (label_hashes != stored["label"])
    wins = outranks(ranks, stored["origin"])

    has_new_label = differs & wins
    has_new_origin = has_label & wins & (ranks != stored["origin"])
    is_overruled = differs & ~wins & (ranks > Origin.CONTAINER)
    return LabelChanges(has_new_label, has_new_label | has_new_origin, int(is_overruled.sum()))


def _select(items: list[Item], mask: NDArray[np.bool_]) -> list[Item]:
    return [items[position] for position in np.flatnonzero(mask).tolist()]


def _with_folder_labels(items: list[Item]) -> list[Item]:
    """Returns the items, each labelled with its folder if it lies in one."""
    origin = Origin.FOLDERS.value
    labelled = []
    for item in items:
        if label := folder_of(item.path):
            # The same as item._replace(label=label, origin=origin), in a third of the time.
            item = tuple.__new__(Item, (*item[:5], label, origin, *item[7:]))
        labelled.append(item)
    return labelled


def _set_failures_aside(entries: Sequence[Item | Failure], plan: Plan) -> list[Item]:
    """Returns the items among the entries, and adds the rest to the plan's failures or skipped files.

    An image also fails if Parquet's UTF-8 cannot hold its name.
    """
    items = []
    for entry in entries:
        if not entry.uri.isascii() and (printable_uri := _printable(entry.uri)) != entry.uri:
            if named_as_image(printable_uri):
                failure = Failure(printable_uri, _printable(entry.path), "its name is not UTF-8: rename it")
                plan.failures.append(failure)
        elif isinstance(entry, Item):
            items.append(entry)
        elif isinstance(entry, Skipped):
            plan.skipped.append(entry)
        else:
            plan.failures.append(entry)
    return items


def _printable(name: str) -> str:
    """Returns the name with backslash escapes for whatever is not UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def _only_images(items: list[Item], skipped: list[Skipped]) -> list[Item]:
    """Returns the items whose name or first bytes show them to be images, and adds the others to `skipped`."""
    doubtful = [item.uri for item in items if not named_as_image(item.uri) and item.version != UNVERSIONED]
    non_images = set()
    for uri, head in zip(doubtful, request_each(_read_head, doubtful, doubtful), strict=True):
        if not begins_as_image(head):
            non_images.add(uri)
            skipped.append(skipped_file(uri, unreadable_format(head)))
    if not non_images:
        return items
    return [item for item in items if item.uri not in non_images]


def _set_pointers_aside(plan: Plan) -> None:
    """Moves the files that only point to an image from the plan's work to its failures, so that their rows stay."""
    tiny_items = [item for item in plan.to_encode if 0 < item.size <= MAX_POINTER_BYTES]
    uris = [item.uri for item in tiny_items]
    pointers = set()
    for item, head in zip(tiny_items, request_each(_read_head, uris, uris), strict=True):
        if error := pointer_error(head):
            pointers.add(item.uri)
            plan.failures.append(Failure(item.uri, item.path, error))
    if pointers:
        plan.to_encode = [item for item in plan.to_encode if item.uri not in pointers]


def _read_head(uri: str) -> bytes:
    """Returns a file's first bytes. There are none if it cannot be read, or if its name rules out an image."""
    if not may_be_image(uri):
        return b""
    try:
        return storage_for(uri).read(uri, HEAD_BYTES)
    except OSError:
        return b""
