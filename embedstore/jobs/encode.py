"""encode-images: bring a store up to date with some sources."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from embedstore.encoding.addresses import update_addresses
from embedstore.encoding.coordinator import Coordinator, Progress, Workers
from embedstore.encoding.ledger import Ledger
from embedstore.encoding.messages import Settings
from embedstore.encoding.moves import Departures
from embedstore.encoding.plan import Planner
from embedstore.encoding.prune import prune_failures, prune_rows
from embedstore.encoding.workers.devices import local_workers
from embedstore.errors import EmbedstoreError, a_few, check_choice
from embedstore.files.locations import Location, absolute, listed, scheme_of, storage_for
from embedstore.formats.footer import Space
from embedstore.formats.store.corrections import Inbox
from embedstore.formats.store.failures import FailureLog
from embedstore.formats.store.reader import Store
from embedstore.formats.store.rows import Standard
from embedstore.formats.store.writer import Writer, lock_store
from embedstore.models import PRECISIONS
from embedstore.models.checkpoint import DEFAULT_MODEL, checkpoint_for, open_checkpoint
from embedstore.sources.columns import Columns
from embedstore.sources.labels import open_labels
from embedstore.sources.source import Source, find_sources, no_image_error

log = logging.getLogger(__name__)

METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "labels.csv")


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
    compile: bool | None = None,
    ray: str | None = None,
    prune: bool = False,
    strict: bool = False,
    refresh: bool = False,
    path_column: str | None = None,
    label_column: str | None = None,
    image_column: str | None = None,
    progress: Progress | None = None,
) -> EncodeSummary:
    """Encode whatever is new or changed in `sources` into the store `out`, creating it if need be.

    `labels` is "folders" or a table. `progress(done, total)` is called from another thread, with a total of None
    until the listing is over. After an error or an interrupt, what was encoded is kept, and the same call resumes.
    """
    check_choice("precision", precision, PRECISIONS)
    columns = Columns(path_column, label_column, image_column)
    # The path and label columns are those of the label file if there is one, and else those of the sources.
    found = find_sources(listed(sources), columns if labels in (None, "folders") else Columns(image=image_column))
    given, root = open_labels(labels, columns), absolute(out)
    settings = Settings(_space_for(root, None if model is None else str(model), found), precision, fast, compile)

    with lock_store(root) as lock, Writer(root, settings.space, lock) as writer:
        Inbox(root).empty_into(writer)
        catalog, moved = update_addresses(found, writer, Standard(fast, refresh))
        ledger, failures = Ledger(writer, catalog, Departures(catalog, found)), FailureLog(writer)
        with _workers(settings, device, ray) as workers:
            run = Coordinator(Planner(catalog, given), ledger, failures, workers)
            run.run(found, progress)
        seen_whole = [
            each.root for each in found if each not in run.incomplete and (each in run.opened or not each.is_container)
        ]
        prune_failures(failures, [*seen_whole, *moved], run, catalog)
        pruned = prune_rows(found, run, catalog, writer) if prune else 0
        Inbox(root).empty_into(writer)  # what a review saved during this run

    if given:
        given.report()
    elif ledger.counts["encoded"]:
        _hint_at_labels(found)
    _warn_of_kept_labels(ledger)
    summary = EncodeSummary(
        **{name: ledger.counts[name] for name in ("encoded", "unchanged", "reused", "relabelled")},
        failed=len(run.failed),
        moved=ledger.counts["moved"] + sum(moved.values()),
        pruned=pruned,
        seconds=dict(run.seconds),
    )
    _check(summary, found, run, strict=strict)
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
def _workers(settings: Settings, device: str, ray: str | None) -> Iterator[Workers]:
    if ray is None:
        yield lambda _: local_workers(settings, device)
    else:
        from embedstore.encoding.workers.cluster import Cluster

        with closing(Cluster(ray, settings, device)) as cluster:
            yield cluster.workers


def _hint_at_labels(sources: Sequence[Source]) -> None:
    roots = [source.root for source in sources if source.kind == "folder" and scheme_of(source.root) in ("", "hf")]
    files = (f"{root}/{split}{name}" for root in roots[:3] for split in ("", "train/") for name in METADATA_FILES)
    if file := next((file for file in files if storage_for(file).exists(file)), None):
        log.warning("%s may hold labels, and was not read. To use it, add --labels %s", file, file)


def _warn_of_kept_labels(ledger: Ledger) -> None:
    how = "To change a label, run: embedstore label STORE FILE"
    if count := ledger.counts["overruled"]:
        log.warning("%d images keep a label that you set earlier, though this run gave them another. %s", count, how)
    if paths := ledger.labelled_and_changed:
        log.warning("%d images have changed since you labelled them, such as %s. %s", len(paths), a_few(paths), how)


def _check(summary: EncodeSummary, sources: Sequence[Source], run: Coordinator, strict: bool) -> None:
    good = summary.encoded + summary.unchanged + summary.reused
    if summary.failed:
        path, error = min((each.path, each.error) for each in run.failed.values())
        message = f"{summary.failed:,} of {summary.failed + good:,} images failed, such as {path or '.'} ({error})."
        if strict or not good:
            raise EmbedstoreError(f"{message} The store's failures table lists them.")
        log.warning("%s The store's failures table lists them.", message)
    if not good:
        raise no_image_error(sources)
    if empty := [each.root for each in sources if each.kind != "file" and not run.listed[each]]:
        log.warning("No image in %s.", a_few(empty))
