"""A whole run of encode-images: what happens to the store before the coordinator's work, and after it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, fields, replace

from embedstore.encoding.addresses import update_addresses
from embedstore.encoding.coordinator import Coordinator, Progress, Workers
from embedstore.encoding.given import join_manifests, label_by_sources, label_from_file
from embedstore.encoding.messages import Settings
from embedstore.encoding.moves import MoveDetector
from embedstore.encoding.pending_writes import PendingWrites
from embedstore.encoding.placeholders import drop_placeholders
from embedstore.encoding.plan import Planner
from embedstore.encoding.prune import prune_failures, prune_rows
from embedstore.encoding.workers.devices import local_workers
from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.store.failures import FailureLog
from embedstore.formats.store.folding import fold, writing
from embedstore.formats.store.reader import parquet_files
from embedstore.formats.store.restore import restore_work
from embedstore.formats.store.rows import VectorRequirements
from embedstore.models.checkpoint import checkpoint_for
from embedstore.sources.items import UNREADABLE_SUFFIXES
from embedstore.sources.labels import FileLabels, FolderLabels, Labels
from embedstore.sources.source import Source, no_image_error

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EncodeSummary:
    """Each image of the sources is in exactly one of the first four counts."""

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
    sources: Sequence[Source]
    root: str
    settings: Settings
    device: str
    ray: str | None = None
    labels: Labels | None = None
    prune: bool = False
    strict: bool = False

    def __call__(self, progress: Progress | None, paths: dict[str, str] | None = None) -> EncodeSummary:
        """`paths` is as for `Planner`. Afterwards it has only the images that did not fail."""
        settings = self._checked()
        with writing(self.root, settings.space) as writer:
            catalog, moved = update_addresses(
                self.sources, writer, VectorRequirements(self.settings.fast, settings.regions)
            )
            ledger, failures = PendingWrites(writer, catalog, MoveDetector(catalog, self.sources)), FailureLog(writer)
            planner = Planner(catalog, label_by_folder=isinstance(self.labels, FolderLabels), paths=paths)
            with self._workers(settings) as workers:
                run = Coordinator(planner, ledger, failures, workers)
                try:
                    run.run(self.sources, progress)
                except KeyboardInterrupt:
                    restore_work(writer, fold)
                    raise
            if ledger.counts["redirected"]:
                run.fail(drop_placeholders(writer, catalog, ledger, failures.errors))
            read = [each for each in self.sources if each in run.backlog.opened or not each.is_container]
            prune_failures(
                failures, [*(each.root for each in read if each not in run.incomplete), *moved], run, catalog
            )
            pruned = prune_rows(self.sources, run, catalog, writer) if self.prune else 0
            edited = restore_work(writer, fold, ends_run=True)
            label_by_sources(writer, ledger.offers)
            if isinstance(self.labels, FileLabels):
                ledger.counts.update(label_from_file(writer, self.labels, catalog))
            join_manifests(writer, {source: run.listed[source] - len(run.failed) for source in self.sources})
        for uri in run.failed.keys() & (paths or {}):
            del (paths or {})[uri]
        self._report(run, ledger, edited)
        ledger.counts.update(failed=len(run.failed), moved=sum(moved.values()), pruned=pruned)
        counts = {each.name: ledger.counts[each.name] for each in fields(EncodeSummary) if each.type is int}
        return EncodeSummary(**counts, seconds=dict(run.seconds), skipped=dict(run.skipped.most_common()))

    def _checked(self) -> Settings:
        """A store that has regions keeps them up to date."""
        if not (self.settings.regions or parquet_files(f"{self.root}/regions")):
            return self.settings
        if self.settings.fast:
            raise EmbedstoreError("--fast merges the patches that regions are made of. Leave it out for this store.")
        if self.settings.regions:
            model = checkpoint_for(self.settings.space, None, holder="The store", growing=True)
            network = model.vision_network
            if not network or network.kind != "siglip" or model.preprocess.fit == "crop":
                raise EmbedstoreError(f"--regions needs a SigLIP model that does not crop, and not {model.space}.")
        return replace(self.settings, regions=True)

    @contextmanager
    def _workers(self, settings: Settings) -> Iterator[Workers]:
        if self.ray is None:
            yield lambda _: local_workers(settings, self.device)
        else:
            from embedstore.encoding.workers.cluster import Cluster

            with closing(Cluster(self.ray, settings, self.device)) as cluster:
                yield cluster.workers

    def _report(self, run: Coordinator, ledger: PendingWrites, edited: list[str]) -> None:
        """`edited` are the uris whose new bytes have kept a label of the user's."""
        how = "To change a label, run: embedstore label STORE FILE"
        if count := ledger.counts["overruled"]:
            log.warning(
                "%d images keep a label that you set earlier, though this run gave them another. %s", count, how
            )
        if edited:
            message = "%d images have changed since you labelled them, and keep their labels, such as %s. %s"
            log.warning(message, len(edited), a_few(edited), how)
        good, failed = sum(ledger.counts[name] for name in ("encoded", "unchanged", "reused")), len(run.failed)
        if run.skipped:
            log.info("Skipped: %s.", ", ".join(f"{kind} ({count:,})" for kind, count in run.skipped.most_common(20)))
        if renamed := [f"{old} is {new}" for old, new in ledger.names.items() if old.lower() != new.lower()]:
            log.warning("Columns that are named like embedstore's own are renamed: %s.", ", ".join(renamed))
        if count := ledger.counts["pages"]:
            log.warning("%d files have more than one page. Only the first page of each was encoded.", count)
        if self.strict and (kinds := [kind for kind in run.skipped if kind[1:] in UNREADABLE_SUFFIXES]):
            raise EmbedstoreError(f"Some pictures cannot be read: {a_few(kinds)}. Convert them, or use --exclude.")
        if failed:
            path, error = min((each.path, each.error) for each in run.failed.values())
            message = f"{failed:,} of {failed + good:,} images failed, such as {path or '.'} ({error})."
            if self.strict or not good:
                raise EmbedstoreError(f"{message} The store's failures table lists them.")
            log.warning("%s The store's failures table lists them.", message)
        if not good:
            raise no_image_error(self.sources)
        if empty := [each.root for each in self.sources if each.kind != "file" and not run.listed[each]]:
            log.warning("No image in %s.", a_few(empty))
