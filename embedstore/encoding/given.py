"""The labels and columns that a run's sources and options give. They come last, once each row has its own work."""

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
from embedstore.formats.store.value_types import are_equal
from embedstore.formats.store.writer import Writer
from embedstore.sources.attachments import Attachment
from embedstore.sources.containers import stamp_of
from embedstore.sources.items import suffix
from embedstore.sources.joining import join_manifest
from embedstore.sources.labels import FileLabels
from embedstore.sources.source import Source

log = logging.getLogger(__name__)

COMMAND = "encode-images"


def label_by_sources(writer: Writer, offers: Offers) -> None:
    if offers:
        set_labels(writer.store, offers, Rule.BY_RANK, About(COMMAND, "labels from folders or a manifest"))


def label_from_file(writer: Writer, labels: FileLabels, catalog: Catalog) -> dict[str, int]:
    """Labels the images that this run has listed. Only now is it known that no name in the file fits two of them."""
    store = writer.store

    def offer(rows: pa.Table) -> Cells:
        is_listed = catalog.was_listed(rows["uri"].to_pylist())
        return labels.cells(rows.filter(is_listed)).take(np.where(is_listed, is_listed.cumsum() - 1, -1))

    offers = offers_of(store, offer)
    labels.report()
    first_labels = 0  # those of new rows, which do not count as relabelled
    for part, offered in offers.items():
        rows = store.read(part, ["uri", LABEL])
        present = rows[LABEL].take(pc.index_in(offered["uri"], rows["uri"].combine_chunks()))
        is_new = catalog.find(offered["uri"].to_pylist()) == ABSENT
        first_labels += int((is_new & ~are_equal(present, offered[LABEL])).sum())
    counts = set_labels(store, offers, Rule.BY_RANK, About(COMMAND, labels.name))
    return {"relabelled": max(0, counts["changed"] - first_labels), "overruled": counts["overruled"]}


def join_manifests(writer: Writer, images: Mapping[Source, int]) -> None:
    """Attaches the other columns of each manifest that has changed, or that has more `images` stored than before."""
    for source, count in images.items():
        if source.kind != "manifest" or suffix(source.root) == "txt":
            continue
        stamp: list[str | int] = [stamp_of(source.root), count]
        if stamp == writer.state.manifests.get(source.root):
            continue
        try:
            table = Attachment(source.root, source.columns.addresses, [(source.columns.label or LABEL).lower()])
        except EmbedstoreError as error:
            log.warning("No column is attached. %s", error)
            continue
        fold(writer)
        join_manifest(writer.store, table, writer.state.dropped, About(COMMAND, table.name))
        writer.state.manifests[source.root] = stamp
        writer.save_state()
