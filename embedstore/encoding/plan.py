"""Compares what the sources list with what the store holds, without reading any image that is unchanged."""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, compress

import numpy as np
from numpy.typing import NDArray

from embedstore.encoding.catalog import REPEATED, Catalog, stamps
from embedstore.encoding.cuts import CutPlanner, file_of
from embedstore.encoding.link_checks import LinkChecker
from embedstore.encoding.screening import only_images, set_failures_aside, set_pointers_aside
from embedstore.formats.store.fragments import split_name
from embedstore.formats.store.hash_index import ABSENT, NOTHING, hashes
from embedstore.formats.store.identity import file_exists
from embedstore.formats.store.labels import Origin, outranks
from embedstore.formats.store.rows import Row
from embedstore.sources import containers
from embedstore.sources.items import UNVERSIONED, Failure, Item, Skipped, is_unreadable_picture
from embedstore.sources.labels import folder_of
from embedstore.sources.path_filter import PathFilter
from embedstore.sources.source import Listing, Source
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
        cuts: CutPlanner,
        *,
        label_by_folder: bool = False,
        refresh: bool = False,
        paths: dict[str, str] | None = None,
    ) -> None:
        """With `refresh`, every image is read again, whatever its version.

        If `paths` is given, the planner notes each listed uri's path in it, and takes no row from its source.
        """
        self.cuts = cuts
        self.cut_files: set[str] = set()  # the uris of stored rows whose file is now cut into fragments
        self._sources: dict[str, Source] = {}  # by root, and by uri for a listed file whose row is another source's
        self._manifest_uris: dict[Source, list[Indices]] = defaultdict(list)  # the hashes of what each has listed
        self._refresh = refresh
        self._catalog = catalog
        self._link_checker = link_checker
        self._label_by_folder = label_by_folder
        self._paths = paths
        self._source_exists = cache(file_exists)
        self._lock = threading.Lock()  # folders are planned on one thread, and containers' members on another

    def plan(self, source: Source) -> Iterator[Plan]:
        """Yields a plan for each chunk of a source's listing, or a single one for a container that must be read."""
        self._sources[source.root] = source
        listing = self._stored_listing(source) if source.is_container else source.list()
        if not listing:
            yield Plan(source, unopened_bytes=source.size() + 1)  # never 0, so that an empty file is read too
            return
        for chunk in in_chunks(listing, AT_ONCE):
            yield self.compare(source, chunk)

    def compare(self, source: Source, entries: Sequence[Item | Failure]) -> Plan:
        """Marks some entries of a source as listed, and returns the plan for them."""
        plan = Plan(source)
        items = set_failures_aside(entries, plan.failures, plan.skipped)
        with self._lock:
            if plan.failures:
                plan.failures = self._mark_failures_listed(plan.failures)
            rows = self._catalog.mark_listed([item.uri for item in items])
        if source.kind == "manifest":
            self._manifest_uris[source].append(hashes(item.uri for item in items))
        has_links = source.kind == "manifest" and any(item.version == UNVERSIONED for item in items)
        checks_links = has_links and self._link_checker.start_check(source)
        if finished := self._finished(source, items, rows, checks_links=checks_links):
            self._add_fragments(list(chain.from_iterable(finished.values())), plan)
            is_left = np.isin(np.arange(len(items)), list(finished), invert=True)
            items, rows = _select(items, is_left), rows[is_left]

        new_items = self._compare_listed(items, rows, plan, checks_links=checks_links)
        if not source.is_container:
            new_items = sorted(only_images(new_items, plan.skipped, source.kinds))
        plan.to_encode += new_items
        plan.listed += len(new_items)
        if not source.is_container:
            set_pointers_aside(plan.to_encode, plan.failures)
        if len(self._catalog.fragments):
            non_images = [entry for entry in plan.skipped if is_unreadable_picture(entry.error)]
            self.keep_fragments([entry.uri for entry in [*plan.failures, *non_images]])
        return plan

    def count_among(self, manifest: Source, uris: Collection[str]) -> int:
        """Returns how many of these uris a manifest has listed."""
        listed = np.concatenate([NOTHING, *self._manifest_uris[manifest]])
        return int(np.isin(hashes(uris), listed).sum())

    def compare_fragments(self, fragments: Sequence[Item]) -> list[Plan]:
        """Marks as listed the fragments that a worker has cut, and returns a plan for each of their sources."""
        by_source = defaultdict(list)
        for fragment in fragments:
            source = self._sources[fragment.source or split_name(fragment.uri)[0]]
            by_source[source].append(fragment._replace(source=source.root))
        plans = [Plan(source) for source in by_source]
        for plan in plans:
            self._add_fragments(by_source[plan.source], plan)
        return plans

    def keep_fragments(self, file_uris: Sequence[str]) -> None:
        """Marks as listed the stored fragments of files that could not be looked at, so that they keep their rows."""
        for position, fragments in self._catalog.fragments.of(file_uris).items():
            with self._lock:
                self._catalog.mark_listed([f"{file_uris[position]}#{fragment.name}" for fragment in fragments])

    def note_cut(self, file_uris: Sequence[str]) -> None:
        """Notes that these files are no longer stored whole."""
        self.cut_files.update(compress(file_uris, self._catalog.find(file_uris) != ABSENT))

    def _finished(
        self, source: Source, items: list[Item], rows: Indices, *, checks_links: bool
    ) -> dict[int, list[Item]]:
        """Returns by position the stored fragments of the listed files that need not be cut again."""
        if not len(self._catalog.fragments):
            return {}
        finished = {
            position: stored for position, stored in self.cuts.finished(items).items() if rows[position] != REPEATED
        }
        positions = [position for position in finished if checks_links and items[position].version == UNVERSIONED]
        if positions:  # a file's first fragment speaks for it
            links = [finished[n][0]._replace(link=items[n].link or items[n].uri) for n in positions]
            is_stale = self._link_checker.stale(source, links, self._catalog.find([link.uri for link in links]))
            for position in compress(positions, is_stale):
                del finished[position]
        return finished

    def _add_fragments(self, fragments: list[Item], plan: Plan) -> None:
        """Marks fragments as listed, and fills in the plan for them."""
        with self._lock:
            rows = self._catalog.mark_listed([fragment.uri for fragment in fragments])
        self.note_cut(list({split_name(fragment.uri)[0] for fragment in fragments}))
        new_fragments = self._compare_listed(fragments, rows, plan, are_files=False)
        plan.to_encode += new_fragments
        plan.listed += len(new_fragments)

    def _compare_listed(
        self, items: list[Item], rows: Indices, plan: Plan, *, checks_links: bool = False, are_files: bool = True
    ) -> list[Item]:
        """Fills in the plan for those of the items that have been stored or listed before. Returns the others."""
        if self._label_by_folder:
            items = _with_folder_labels(items)
        if self._paths is not None:
            self._paths.update((item.uri, item.path) for item in items)
        is_stored = rows >= 0
        if is_stored.any():
            stored_items = _select(items, is_stored)
            boxes = self.cuts.boxes_of(stored_items) if are_files else {}
            to_cut = [position for position in boxes if boxes[position]]
            self._compare_stored(stored_items, rows[is_stored], plan, to_cut, checks_links=checks_links)
        is_new = rows == ABSENT
        plan.listed += int((~is_new).sum())
        return _select(items, is_new)

    def _mark_failures_listed(self, failures: list[Failure]) -> list[Failure]:
        """Marks failures as listed, and returns those that are new to this run or that hide images.

        An image that cannot be looked at is not a deleted one, so it counts as listed and keeps its row.
        """
        rows = self._catalog.mark_listed([failure.uri for failure in failures])
        return [failure for failure, row in zip(failures, rows, strict=True) if row != REPEATED or failure.hides_images]

    def _compare_stored(
        self, items: list[Item], rows: Indices, plan: Plan, to_cut: list[int], *, checks_links: bool
    ) -> None:
        """Fills in the plan for items that are stored in those `rows`. Those at the positions `to_cut` have boxes."""
        listed = dict(zip(Item._fields, zip(*items, strict=True), strict=True))  # a tuple of values for each field
        stored = self._catalog.rows[rows]
        has_same_stamp = stored["stamp"] == stamps(listed["size"], listed["version"])
        is_unchanged = has_same_stamp & ~stored["outdated"]
        is_unchanged[to_cut] = False
        if self._refresh:
            is_unchanged[:] = False
        elif checks_links:
            is_link = is_unchanged & (np.array(listed["version"]) == UNVERSIONED)
            is_stale = self._link_checker.stale(plan.source, _select(items, is_link), rows[is_link])
            is_unchanged[is_link] = np.logical_not(is_stale)
        labels = _compare_labels(listed["label"], listed["origin"], stored)
        plan.unchanged += int(is_unchanged.sum())
        plan.relabelled += int((is_unchanged & labels.has_new_label).sum())
        plan.overruled += labels.overruled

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
                    self._sources[item.uri] = plan.source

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

        items = list(map(Item, *(rows[name].to_pylist() for name in item_columns)))
        if len(self._catalog.fragments):
            items = list(dict.fromkeys(map(file_of, items)))

        stamp = containers.finished_version(source.root, [item.version for item in items], source.columns, source.kinds)
        members = [item for item in items if item.version.partition("/")[0] == stamp]
        if not stamp or not self.cuts.are_finished(members):
            return None
        return PathFilter(source.root, source.exclude).sift(iter(members), is_container=True)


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
