"""Rows of a store in memory: all of them, or an even sample of a bounded size."""

import logging
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.store.change import About
from embedstore.formats.store.folding import fold_if_free
from embedstore.formats.store.labelling import offers_of, set_labels
from embedstore.formats.store.labels import NONE_OF_THESE, Rule, is_users
from embedstore.formats.store.reader import Store, condition_of
from embedstore.sources.labels import FileLabels, Labels
from embedstore.vectors import Indices, with_columns

log = logging.getLogger(__name__)

OTHER = -1  # the class of an image whose label is none of the classes
COLUMNS = ["uri", "path", "label", "content_hash", "origin"]

Choice = Callable[[pa.Table], pa.Table]  # a part's rows -> those that may be sampled, with any further columns


def sample(
    store: Store, limit: int, choose: Choice | None = None, where: str | None = None, *, regions: bool = False
) -> pa.Table:
    """COLUMNS and `embedding`, with each content once.

    A row's lot comes from its content, and the lowest lots are taken, in order. So every start of the table is an even
    sample too, and stays much the same as the store grows.
    """
    kept, condition = list[pa.Table](), condition_of(where)
    for n, file in enumerate(store.parts):
        rows = store.read(file, COLUMNS, condition)
        rows = choose(rows) if choose else rows
        lots = pa.array([zlib.crc32(each.encode()) for each in rows["content_hash"].to_pylist()], pa.uint32())
        kept.append(rows.append_column("lot", lots).append_column("part", pa.repeat(n, len(rows))))
        if sum(map(len, kept)) > 4 * limit:
            kept = [_lowest(kept, limit)]
    chosen = _lowest(kept, limit)

    def with_vectors(part: int) -> pa.Table:
        rows = chosen.filter(pc.field("part") == part)
        stored = store.read(store.parts[part], ["content_hash", "embedding", *["regions"] * regions])
        places = pc.index_in(rows["content_hash"], stored["content_hash"])  # a writer may have changed it meanwhile
        vectors = {name: stored[name].take(places) for name in stored.column_names[1:]}
        return with_columns(rows, **vectors).filter(places.is_valid())

    with ThreadPoolExecutor(2, "sample") as readers:
        found = pa.concat_tables(readers.map(with_vectors, chosen["part"].unique().to_pylist() or [0]))
    return found.sort_by("lot").drop_columns(["lot", "part"])


def sample_all(store: Store, limit: int, where: str | None = None) -> pa.Table:
    if not len(rows := sample(store, limit, where=where)):
        raise store.no_image(where)
    return rows


def sample_labelled(store: Store, labels: Labels | None, limit: int, classes: Mapping[str, str]) -> pa.Table:
    """Rows with a label, which is an id of `classes` where it means one. Given `labels`, the store's are not used."""
    disputed: list[str] = []
    stored = ClassMatcher(classes, store.labels)
    matcher = ClassMatcher(classes, partial(labels_in, store, labels)) if labels else stored

    def labelled(part: pa.Table) -> pa.Table:
        if labels:
            given = labels.of(part)
            differs = pc.not_equal(stored.column(part["label"]), matcher.column(given))
            disputed.extend(part["path"].filter(pc.and_(is_users(part["origin"]), differs)).to_pylist())
            part = with_columns(part, label=given, origin=np.full(len(part), labels.origin, np.int8))
        return part.filter(part["label"].is_valid())

    rows = sample(store, limit, labelled)
    if labels:
        labels.report()
    if disputed:
        message = "In the store, %d of these images keep another label that you set, such as %s. `label` changes those."
        log.warning(message, len(disputed), a_few(disputed))
    return with_columns(rows, label=matcher.column(rows["label"]))


def classes_of(rows: pa.Table, classes: Mapping[str, str], fate: str) -> Indices:
    """Each label's position among `classes`, or OTHER. `fate` is what becomes of those, for the warning."""
    position, labels = {key: n for n, key in enumerate(classes)}, rows["label"].to_pylist()
    if position.keys().isdisjoint(labels):
        reason = ClassMatcher(classes).mismatch(dict.fromkeys(labels)) if labels else "Set some with `label`."
        raise EmbedstoreError(f"No image is labelled with one of the classes. {reason}")
    if unknown := Counter(label for label in labels if label not in position and label != NONE_OF_THESE):
        log.warning("%d images have labels that are not classes, and %s: %s.", unknown.total(), fate, a_few(unknown))
    return np.array([position.get(label, OTHER) for label in labels])


def labels_in(store: Store, labels: Labels | None = None) -> list[str]:
    """Every label that an image of the store has, or is given."""
    if not labels:
        return store.labels()
    found = (labels.of(part) for part in store.scan(["uri", "path"]))
    return sorted({label for part in found for label in part.unique().drop_null().to_pylist()})


def keep_labels(store: Store, labels: FileLabels, command: str) -> None:
    """Saves in the store the labels that an index is fitted on, for each image that the user has not labelled there."""
    try:
        counts = set_labels(store, offers_of(store, labels.cells), Rule.UNLESS_USERS, About(command, labels.name))
    except EmbedstoreError as error:
        log.warning("%s So these labels are only in %s and in the index.", error, labels.file)
        return
    fold_if_free(store.root)
    if counts["changed"]:
        log.info("%d labels are now saved in the store too. `undo` takes that back.", counts["changed"])


def once_each(rows: pa.Table) -> pa.Table:
    """The first row with each content."""
    return rows.take(pc.index_in(rows["content_hash"].unique(), rows["content_hash"]))


def _lowest(tables: list[pa.Table], limit: int) -> pa.Table:
    return once_each(pa.concat_tables(tables).sort_by([("lot", "ascending"), ("origin", "descending")]))[:limit]
