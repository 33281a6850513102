"""A whole run of encode-images: what happens to the store before the coordinator's work, and after it."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace

from embedstore.encoding.addresses import update_addresses
from embedstore.encoding.annotations import COMMAND, join_manifests, label_by_sources, label_from_file
from embedstore.encoding.catalog import Catalog
from embedstore.encoding.coordinator import Coordinator, Progress, Workers
from embedstore.encoding.cuts import CutPlanner, remember_options
from embedstore.encoding.extras import default_extras, required_extras
from embedstore.encoding.link_checks import LinkChecker
from embedstore.encoding.messages import Settings
from embedstore.encoding.moves import MoveDetector
from embedstore.encoding.pending_writes import PendingWrites
from embedstore.encoding.placeholders import drop_placeholders
from embedstore.encoding.plan import Planner
from embedstore.encoding.prune import prune_failures, prune_rows
from embedstore.encoding.relocation import warn_of_copied_sources
from embedstore.encoding.superseded import replace_superseded
from embedstore.encoding.unread import read_unread_rows
from embedstore.encoding.workers.devices import local_workers
from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.store.failures import FailureLog
from embedstore.formats.store.folding import fold, writing
from embedstore.formats.store.restore import restore_work
from embedstore.formats.store.rows import VectorRequirements
from embedstore.formats.store.writer import Writer
from embedstore.sources.attachments import warn_of_renamed_columns
from embedstore.sources.boxes import BoxFile
from embedstore.sources.items import is_unreadable_picture, option_hint
from embedstore.sources.labels import FileLabels, FolderLabels, Labels
from embedstore.sources.source import Source, no_image_error
from embedstore.sources.splits import record_splits
from embedstore.sources.stubs import STUB_ERRORS

log = logging.getLogger(__name__)

MAX_SKIPPED_KINDS = 20  # that the log names


@dataclass(frozen=True)
class EncodeSummary:
    """What a run did. Each image of the sources is in exactly one of the first four counts."""

    encoded: int
    unchanged: int
    reused: int
    failed: int
    relabelled: int
    moved: int
    pruned: int
    seconds: dict[str, float]
    """By stage, summed over threads. Stages overlap, so they add up to more than the run took."""
    skipped: dict[str, int] = field(default_factory=dict)
    """What was not taken for an image: files by suffix, folders by their name and a slash, and "excluded"."""


@dataclass(frozen=True)
class Run:
    """The options of one run. Calling it brings the store at `root` up to date with the sources."""

    sources: Sequence[Source]
    root: str
    settings: Settings
    device: str
    ray: str | None = None
    labels: Labels | None = None
    boxes: BoxFile | None = None
    prune: bool = False
    strict: bool = False
    refresh: bool = False
    only_required_extras: bool = False  # as after --no-layers

    def __call__(self, progress: Progress | None, paths: dict[str, str] | None = None) -> EncodeSummary:
        """Carries out the run. `paths` is as for `Planner`, and afterwards has only the images that did not fail."""
        extras = required_extras(self.root, self.settings)
        requirements = VectorRequirements(self.settings.fast, extras, self.settings.cuts.pages)
        with writing(self.root, self.settings.space) as writer:
            remember_options(self.settings.cuts, writer, may_turn_off=paths is None)
            catalog, moved_rows = self._catalog(writer, requirements, is_for_predict=paths is not None)
            pending = PendingWrites(writer, catalog, MoveDetector(catalog, self.sources))
            failures = FailureLog(writer)
            link_checker = LinkChecker(catalog, writer)
            planner = self._planner(catalog, link_checker, paths)

            with self._workers(self._worker_settings(catalog)) as workers:
                coordinator = Coordinator(planner, pending, failures, workers)
                try:
                    coordinator.run(self.sources, progress)
                except KeyboardInterrupt:
                    restore_work(writer, fold)
                    raise

            link_checker.finish(coordinator.incomplete)
            if pending.counts["redirected"]:
                coordinator.record_failures(drop_placeholders(writer, catalog, pending, failures.errors))
            prune_failures(failures, [*self._fully_read_roots(coordinator), *moved_rows], coordinator, catalog)
            has_new_rows = pending.counts["encoded"] + pending.counts["reused"] > 0
            replace_superseded(writer, catalog, planner.cut_files, has_new_rows=has_new_rows)
            pruned = prune_rows(self.sources, coordinator, catalog, writer) if self.prune else 0
            edited_uris = restore_work(writer, fold, ends_run=True)
            self._apply_labels(writer, catalog, pending)
            join_manifests(writer, self._manifest_counts(planner, coordinator))

        if paths:
            for uri in coordinator.failed:
                paths.pop(uri, None)
        _warn_of_kept_labels(pending.counts["overruled"], edited_uris)
        _log_omissions(coordinator, pending)
        _warn_of_stubs(coordinator)
        planner.cuts.report(coordinator.box_counts)
        summary = _summary(pending, coordinator, moved=sum(moved_rows.values()), pruned=pruned)
        self._check_outcome(summary, coordinator)
        return summary

    def _catalog(
        self, writer: Writer, requirements: VectorRequirements, *, is_for_predict: bool
    ) -> tuple[Catalog, dict[str, int]]:
        """Brings the stored rows' addresses and hashes up to date. Returns what `update_addresses` does."""
        catalog, moved_rows = update_addresses(self.sources, writer, requirements)
        catalog = read_unread_rows(self.sources, catalog, writer)
        if not is_for_predict:  # which shares one store among all folders
            warn_of_copied_sources(self.sources, catalog)
        return catalog, moved_rows

    def _planner(self, catalog: Catalog, link_checker: LinkChecker, paths: dict[str, str] | None) -> Planner:
        cuts = CutPlanner(catalog, self.settings.cuts, self.boxes, refresh=self.refresh)
        label_by_folder = isinstance(self.labels, FolderLabels)
        return Planner(catalog, link_checker, cuts, label_by_folder=label_by_folder, refresh=self.refresh, paths=paths)

    def _worker_settings(self, catalog: Catalog) -> Settings:
        """Returns the settings with every kind of extra vectors that this run makes."""
        extras = catalog.requirements.extras
        if not self.only_required_extras:
            extras |= default_extras(self.root, len(catalog.rows))
        return replace(self.settings, extras=extras)

    @contextmanager
    def _workers(self, settings: Settings) -> Iterator[Workers]:
        """Provides the function that starts workers, on this machine or on a Ray cluster."""
        if self.ray is None:
            yield lambda _backlog: local_workers(settings, self.device)
        else:
            from embedstore.encoding.workers.cluster import Cluster

            with closing(Cluster(self.ray, settings, self.device)) as cluster:
                yield cluster.workers

    def _fully_read_roots(self, coordinator: Coordinator) -> list[str]:
        """Returns the roots of the sources that were listed completely, and not merely from the store's rows."""
        roots = []
        for source in self.sources:
            was_read = source in coordinator.backlog.containers or not source.is_container
            if was_read and source not in coordinator.incomplete:
                roots.append(source.root)
        return roots

    def _apply_labels(self, writer: Writer, catalog: Catalog, pending: PendingWrites) -> None:
        """Applies the splits, and the labels of the sources and of the label file."""
        if isinstance(self.labels, FolderLabels):
            record_splits(writer, COMMAND, [source.root for source in self.sources])
        label_by_sources(writer, pending.offers)
        if isinstance(self.labels, FileLabels):
            pending.counts.update(label_from_file(writer, self.labels, catalog))

    def _manifest_counts(self, planner: Planner, coordinator: Coordinator) -> dict[Source, int]:
        """Returns how many of each manifest's images are stored."""
        counts = {}
        for source in self.sources:
            if source.kind == "manifest":
                counts[source] = coordinator.listed[source] - planner.count_among(source, coordinator.failed)
        return counts

    def _check_outcome(self, summary: EncodeSummary, coordinator: Coordinator) -> None:
        """Raises if no image is stored, or if a strict run has missed any. Otherwise warns of what was missed."""
        if self.strict:
            kinds = [kind for kind in coordinator.skipped if is_unreadable_picture(kind)]
            if kinds:
                raise EmbedstoreError(f"Some pictures cannot be read: {a_few(kinds)}. Convert them, or use --exclude.")

        succeeded = summary.encoded + summary.unchanged + summary.reused
        if summary.failed:
            path, error = min((failure.path, failure.error) for failure in coordinator.failed.values())
            total = summary.failed + succeeded
            message = f"{summary.failed:,} of {total:,} images failed, such as {path or '.'} ({error})."
            if self.strict or not succeeded:
                raise EmbedstoreError(f"{message} The store's failures table lists them.")
            log.warning("%s The store's failures table lists them.", message)
        if not succeeded:
            raise no_image_error(self.sources)

        empty = [source.root for source in self.sources if source.kind != "file" and not coordinator.listed[source]]
        if empty:
            log.warning("No image in %s.", a_few(empty))


def _summary(pending: PendingWrites, coordinator: Coordinator, *, moved: int, pruned: int) -> EncodeSummary:
    """Sums up a run. `moved` counts the rows of the sources that moved as a whole."""
    return EncodeSummary(
        encoded=pending.counts["encoded"],
        unchanged=pending.counts["unchanged"],
        reused=pending.counts["reused"],
        failed=len(coordinator.failed),
        relabelled=pending.counts["relabelled"],
        moved=pending.counts["moved"] + moved,
        pruned=pruned,
        seconds=dict(coordinator.seconds),
        skipped=dict(coordinator.skipped.most_common()),
    )


def _warn_of_kept_labels(overruled: int, edited_uris: list[str]) -> None:
    """Warns of the user's labels that stayed, though the run gave another label or the image has new bytes."""
    fix = "To change a label, run: embedstore label STORE FILE"
    if overruled:
        message = "%d images keep a label that you set earlier, though this run gave them another. %s"
        log.warning(message, overruled, fix)
    if edited_uris:
        message = "%d images have changed since you labelled them, and keep their labels, such as %s. %s"
        log.warning(message, len(edited_uris), a_few(edited_uris), fix)


def _warn_of_stubs(coordinator: Coordinator) -> None:
    """Warns of the files that only stand in for an image, with a count for each kind."""
    error_counts = Counter(failure.error for failure in coordinator.failed.values())
    for error in STUB_ERRORS:
        if count := error_counts[error]:
            log.warning("%d files are not downloaded. Each is %s.", count, error)


def _log_omissions(coordinator: Coordinator, pending: PendingWrites) -> None:
    """Logs what the store does not hold as the sources had it: skipped files, column names and further pages."""
    if coordinator.skipped:
        kinds = [f"{kind} ({count:,})" for kind, count in coordinator.skipped.most_common(MAX_SKIPPED_KINDS)]
        log.info("Skipped: %s.%s", ", ".join(kinds), option_hint(coordinator.skipped))
    warn_of_renamed_columns(pending.column_names)
    if count := pending.counts["pages"]:
        message = "%d files have more than one page. Only the first page of each was encoded. For all, add --pages."
        log.warning(message, count)
