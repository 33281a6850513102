"""Applies the labels and columns that a run's sources and options give.

They come last, once each row has got back the labels and columns that it had before it moved.
"""

import logging
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.encoding.catalog import Catalog
from embedstore.errors import EmbedstoreError
from embedstore.formats.store.change import About
from embedstore.formats.store.folding import fold
from embedstore.formats.store.hash_index import ABSENT
from embedstore.formats.store.labelling import Offers, offers_of, set_labels
from embedstore.formats.store.labels import LABEL, Cells, Rule
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.value_types import are_equal
from embedstore.formats.store.writer import Writer
from embedstore.sources.attachments import Attachment
from embedstore.sources.containers import stamp_of
from embedstore.sources.items import suffix
from embedstore.sources.joining import join_manifest
from embedstore.sources.labels import FileLabels
from embedstore.sources.source import Source

log = logging.getLogger(__name__)

COMMAND = "encode-images"  # as the store's history names it


def label_by_sources(writer: Writer, offers: Offers) -> None:
    """Commits the labels that folders and manifests give to stored rows, as one change."""
    if offers:
        set_labels(writer.store, offers, Rule.BY_RANK, About(COMMAND, "labels from folders or a manifest"))


def label_from_file(writer: Writer, labels: FileLabels, catalog: Catalog) -> dict[str, int]:
    """Labels the images that this run has listed, and returns the counts "relabelled" and "overruled".

    Only after the listing is it known that no name in the file fits two images.
    """
    store = writer.store

    def cells_for(rows: pa.Table) -> Cells:
        is_listed = catalog.was_listed(rows["uri"].to_pylist())
        listed_cells = labels.cells(rows.filter(is_listed))
        position_among_listed = np.where(is_listed, is_listed.cumsum() - 1, -1)
        return listed_cells.take(position_among_listed)

    offers = offers_of(store, cells_for)
    labels.report()
    first_labels = _count_first_labels(store, offers, catalog)
    counts = set_labels(store, offers, Rule.BY_RANK, About(COMMAND, labels.name))
    return {"relabelled": max(0, counts["changed"] - first_labels), "overruled": counts["overruled"]}


def _count_first_labels(store: Snapshot, offers: Offers, catalog: Catalog) -> int:
    """Counts the offers that change the label of a row that this run added. Those do not count as relabelling."""
    count = 0
    for part, offered in offers.items():
        rows = store.read(part, ["uri", LABEL])
        positions = pc.index_in(offered["uri"], rows["uri"].combine_chunks())
        is_changed = ~are_equal(rows[LABEL].take(positions), offered[LABEL])
        is_new = catalog.find(offered["uri"].to_pylist()) == ABSENT
        count += int((is_new & is_changed).sum())
    return count


def join_manifests(writer: Writer, image_counts: Mapping[Source, int]) -> None:
    """Attaches the other columns of each manifest that has changed, or that has more images stored than before."""
    for source, image_count in image_counts.items():
        if suffix(source.root) == "txt":
            continue
        stamp: list[str | int] = [stamp_of(source.root), image_count]
        if stamp == writer.state.manifests.get(source.root):
            continue

        label_column = (source.columns.label or LABEL).lower()
        try:
            attachment = Attachment(source.root, source.columns.manifest_addresses)
        except EmbedstoreError as error:
            log.warning("No column is attached. %s", error)
            continue
        attachment.take_out_labels(label_column)
        attachment.warn_of_bare_rows()
        attachment.merge_shared_images()
        fold(writer)
        join_manifest(writer.store, attachment, writer.state.dropped, About(COMMAND, attachment.name))
        writer.state.manifests[source.root] = stamp
        writer.save_state()
