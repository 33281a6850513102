"""Rows of a store in memory: all of them, or an even sample of a bounded size."""

import logging
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.store.corrections import NONE_OF_THESE, Inbox
from embedstore.formats.store.origins import Origin
from embedstore.formats.store.reader import Store
from embedstore.sources.labels import Labels, labels_for
from embedstore.vectors import Indices

log = logging.getLogger(__name__)

OTHER = -1  # the class of an image whose label is none of the classes
COLUMNS = ["uri", "path", "label", "content_hash"]

Choice = Callable[[pa.Table], pa.Table]  # a part's rows -> those that may be sampled, with any further columns


def sample(store: Store, limit: int, choose: Choice | None = None) -> pa.Table:
    """COLUMNS, `origin` and `embedding`, with each content once.

    A row's lot comes from its content, and the lowest lots are taken, in order. So every start of the table is an even
    sample too, and stays much the same as the store grows.
    """
    inbox, kept = Inbox(store.root), list[pa.Table]()
    for n, file in enumerate(store.parts):
        rows = inbox.applied_to(store.read(file, COLUMNS))
        rows = choose(rows) if choose else rows
        lots = pa.array([zlib.crc32(each.encode()) for each in rows["content_hash"].to_pylist()], pa.uint32())
        kept.append(rows.append_column("lot", lots).append_column("part", pa.repeat(n, len(rows))))
        if sum(map(len, kept)) > 4 * limit:
            kept = [_lowest(kept, limit)]
    chosen = _lowest(kept, limit)

    def with_vectors(part: int) -> pa.Table:
        rows = chosen.filter(pc.field("part") == part)
        stored = store.read(store.parts[part], ["content_hash", "embedding"])
        places = pc.index_in(rows["content_hash"], stored["content_hash"])  # a writer may have changed it meanwhile
        return rows.append_column("embedding", stored["embedding"].take(places)).filter(places.is_valid())

    with ThreadPoolExecutor(2, "sample") as readers:
        found = pa.concat_tables(readers.map(with_vectors, chosen["part"].unique().to_pylist() or [0]))
    return found.sort_by("lot").drop_columns(["lot", "part"])


def sample_all(store: Store, limit: int) -> pa.Table:
    if not len(rows := sample(store, limit)):
        raise EmbedstoreError(f"{store.root} holds no image. Run encode-images first.")
    return rows


def sample_labelled(store: Store, labels: Labels | None, limit: int) -> pa.Table:
    """Rows with a label. Given `labels`, the store's own are not used."""
    disputed: list[str] = []

    def labelled(part: pa.Table) -> pa.Table:
        if labels:
            given = labels_for(part, labels)
            differs = (pc.field("origin") >= Origin.FILE.value) & (pc.field("label") != pc.field("given"))
            disputed.extend(
                part.append_column("given", pa.array(given, pa.string())).filter(differs)["path"].to_pylist()
            )
            part = with_labels(part, given, [labels.origin] * len(part))
        return part.filter(part["label"].is_valid())

    rows = sample(store, limit, labelled)
    if labels:
        labels.report()
    if disputed:
        message = "In the store, %d of these images keep another label that you set, such as %s. `label` changes those."
        log.warning(message, len(disputed), a_few(disputed))
    return rows


def classes_of(labels: Sequence[str], ids: Sequence[str], fate: str) -> Indices:
    """Each label's position in `ids`, or OTHER. `fate` is what becomes of those, for the warning."""
    position = {key: n for n, key in enumerate(ids)}
    if unknown := Counter(label for label in labels if label not in position and label != NONE_OF_THESE):
        log.warning("%d images have labels that are not classes, and %s: %s.", unknown.total(), fate, a_few(unknown))
    if position.keys().isdisjoint(labels):
        raise EmbedstoreError(f"No image is labelled with one of the classes {a_few(ids)}.")
    return np.array([position.get(label, OTHER) for label in labels])


def labels_in(store: Store, labels: Labels | None = None) -> list[str]:
    """Every label that an image of the store has, or is given."""
    parts = store.scan(["uri", "path"] if labels else ["label"])
    found = (labels_for(part, labels) if labels else part["label"].unique().to_pylist() for part in parts)
    return sorted({label for part in found for label in part if label is not None})


def with_labels(rows: pa.Table, labels: Sequence[str | None], origins: Sequence[int]) -> pa.Table:
    for name, values in (("label", labels), ("origin", origins)):
        rows = rows.set_column(rows.column_names.index(name), name, pa.array(values, rows[name].type))
    return rows


def once_each(rows: pa.Table) -> pa.Table:
    """The first row with each content."""
    return rows.take(pc.index_in(rows["content_hash"].unique(), rows["content_hash"]))


def _lowest(tables: list[pa.Table], limit: int) -> pa.Table:
    return once_each(pa.concat_tables(tables).sort_by([("lot", "ascending"), ("origin", "descending")]))[:limit]
