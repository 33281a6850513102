"""encode-images: bring a store up to date with some sources."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np

from embedstore.errors import EmbedstoreError, a_few, check_choice
from embedstore.footer import Space
from embedstore.jobs.encode.coordinator import Coordinator, Progress, Recruit
from embedstore.jobs.encode.ledger import Ledger
from embedstore.jobs.encode.moves import follow_moved_folders
from embedstore.jobs.encode.plan import Planner
from embedstore.labels import open_labels
from embedstore.models import PRECISIONS
from embedstore.models.checkpoint import DEFAULT_MODEL, checkpoint_for, open_checkpoint
from embedstore.sources.source import Source, find_sources, no_image_error
from embedstore.storage import Location, absolute, listed
from embedstore.store.reader import Store
from embedstore.store.writer import Writer, lock_store
from embedstore.workers.local import local_workers
from embedstore.workers.messages import Settings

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


def encode_images(
    sources: Sequence[Location] | Location,
    *,
    out: Location,
    model: Location | None = None,
    labels: Location | None = None,
    device: str = "auto",
    precision: str = "auto",
    fast: bool = False,
    compile: bool = False,
    ray: str | None = None,
    prune: bool = False,
    strict: bool = False,
    progress: Progress | None = None,
) -> EncodeSummary:
    """Encode whatever is new or changed in `sources` into the store `out`, creating it if need be.

    `labels` is "folders" or a table. `progress(done, total)` is called from another thread, with a total of None
    until the listing is over. After an error or an interrupt, what was encoded is kept, and the same call resumes.
    """
    check_choice("precision", precision, PRECISIONS)
    found = find_sources(listed(sources))
    label_source, root = open_labels(labels), absolute(out)
    space = _space_for(root, None if model is None else str(model), found)

    with lock_store(root) as lock, Writer(root, space, lock) as writer:
        catalog, moved = follow_moved_folders(found, writer)
        ledger = Ledger(writer, fast=fast)
        ledger.counts["moved"] = sum(moved.values())
        with _recruiting(Settings(space, precision, fast, compile), device, ray) as recruit:
            run = Coordinator(Planner(catalog, label_source, fast=fast), ledger, recruit, progress)
            run.run(found)

        complete = [source.root for source in found if source not in run.incomplete]
        below = tuple(f"{each}{mark}" for each in [*complete, *moved] for mark in "/#")
        ledger.forget_failures(
            lambda uris: catalog.was_listed(uris) | np.array([f"{uri}/".startswith(below) for uri in uris], bool)
        )
        ledger.checkpoint()
        if prune:
            ledger.prune(_prunable(found, run), catalog)

    if label_source:
        label_source.report()
    counts = ledger.counts
    summary = EncodeSummary(
        **{name: counts[name] for name in ("encoded", "unchanged", "reused", "relabelled", "moved", "pruned")},
        failed=len(ledger.failures),
        seconds=dict(run.seconds),
    )
    _check(summary, found, run, ledger, strict=strict)
    return summary


def _space_for(root: str, model: str | None, sources: Sequence[Source]) -> Space:
    """Looks at the model only if it may be another than the store's, so that an idle rerun hashes no weights."""
    if not (store := Store.find(root)):
        if not any(source.has_files() for source in sources):  # before a download, and before leaving a store behind
            raise no_image_error(sources)
        return open_checkpoint(model or DEFAULT_MODEL).space
    if model is None or store.space.model in (model, absolute(model)):
        return store.space
    return checkpoint_for(store.space, model, holder=root).space


@contextmanager
def _recruiting(settings: Settings, device: str, ray: str | None) -> Iterator[Recruit]:
    if ray is None:
        yield lambda known: local_workers(settings, device, known)
    else:
        from embedstore.workers.cluster import Cluster

        with closing(Cluster(ray, settings, device)) as cluster:
            yield cluster.workers


def _prunable(sources: Sequence[Source], run: Coordinator) -> list[str]:
    for source in sources:
        if source in run.incomplete or not run.listed[source]:
            why = "could not be listed whole" if source in run.incomplete else "lists no image, as if it were unmounted"
            log.warning("Nothing is pruned from %s: it %s.", source.root, why)
    return [source.root for source in sources if run.listed[source] and source not in run.incomplete]


def _check(summary: EncodeSummary, sources: Sequence[Source], run: Coordinator, ledger: Ledger, strict: bool) -> None:
    good = summary.encoded + summary.unchanged + summary.reused
    if summary.failed:
        path, error = min(ledger.failures.values())
        message = f"{summary.failed:,} of {summary.failed + good:,} images failed, such as {path or '.'} ({error})."
        if strict or not good:
            raise EmbedstoreError(f"{message} The store's failures table lists them.")
        log.warning("%s The store's failures table lists them.", message)
    if not good:
        raise no_image_error(sources)
    if empty := [each.root for each in sources if each.kind != "file" and not run.listed[each]]:
        log.warning("No image in %s.", a_few(empty))
