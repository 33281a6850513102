"""Reads a store's rows into memory: all of them, or an even sample of a bounded size."""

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
from embedstore.formats.store.extras import LAYERS
from embedstore.formats.store.folding import fold_if_unlocked
from embedstore.formats.store.labelling import offers_of, set_labels
from embedstore.formats.store.labels import NONE_OF_THESE, Rule, is_set_by_user
from embedstore.formats.store.reader import Snapshot, condition_of
from embedstore.sources.labels import FileLabels, Labels
from embedstore.vectors import Indices, with_columns

log = logging.getLogger(__name__)

OTHER = -1  # the class of an image whose label is none of the classes
COLUMNS = ["uri", "path", "label", "content_hash", "origin"]
VECTOR_COLUMNS = ["embedding", LAYERS.column]  # the second is null for an image that has no layer vector

RowFilter = Callable[[pa.Table], pa.Table]  # a part's rows -> those that may be sampled, with any further columns


def sample(
    store: Snapshot, limit: int, choose: RowFilter | None = None, where: str | None = None, *, regions: bool = False
) -> pa.Table:
    """Returns up to `limit` distinct images, with COLUMNS and VECTOR_COLUMNS.

    Each row gets a sort key from its content, and the lowest keys are taken, in order. So every prefix of the table is
    an even sample too, and stays much the same as the store grows.
    """
    chosen = _choose_rows(store, limit, choose, where)
    vector_columns = [*VECTOR_COLUMNS, "regions"] if regions else VECTOR_COLUMNS

    def with_vectors(part_number: int) -> pa.Table:
        rows = chosen.filter(pc.field("part") == part_number)
        stored = store.read(store.parts[part_number], ["content_hash", *vector_columns])
        # Rows are matched by content, because a writer may have changed the part meanwhile.
        positions = pc.index_in(rows["content_hash"], stored["content_hash"])
        vectors = {name: stored[name].take(positions) for name in stored.column_names[1:]}
        return with_columns(rows, **vectors).filter(positions.is_valid())

    part_numbers = chosen["part"].unique().to_pylist() or [0]  # an empty sample still needs its columns
    with ThreadPoolExecutor(2, "sample") as readers:
        sampled = pa.concat_tables(readers.map(with_vectors, part_numbers))
    return sampled.sort_by("sort_key").drop_columns(["sort_key", "part"])


def _choose_rows(store: Snapshot, limit: int, choose: RowFilter | None, where: str | None) -> pa.Table:
    """Returns the sample without its vectors, but with each row's `sort_key` and the number of its `part`."""
    condition = condition_of(where)
    candidates: list[pa.Table] = []
    for part_number, part in enumerate(store.parts):
        rows = store.read(part, COLUMNS, condition)
        if choose:
            rows = choose(rows)
        keys = [zlib.crc32(content_hash.encode()) for content_hash in rows["content_hash"].to_pylist()]
        rows = rows.append_column("sort_key", pa.array(keys, pa.uint32()))
        candidates.append(rows.append_column("part", pa.repeat(part_number, len(rows))))
        if sum(map(len, candidates)) > 4 * limit:  # to bound the memory
            candidates = [_lowest_keys(candidates, limit)]
    return _lowest_keys(candidates, limit)


def _lowest_keys(tables: list[pa.Table], limit: int) -> pa.Table:
    """Returns the distinct images with the lowest keys. Among copies, the one with the highest origin is kept."""
    rows = pa.concat_tables(tables).sort_by([("sort_key", "ascending"), ("origin", "descending")])
    return drop_copies(rows)[:limit]


def drop_copies(rows: pa.Table) -> pa.Table:
    """Keeps the first row with each content hash."""
    content_hashes = rows["content_hash"]
    return rows.take(pc.index_in(content_hashes.unique(), content_hashes))


def sample_all(store: Snapshot, limit: int, where: str | None = None) -> pa.Table:
    """Samples images whether or not they have labels, and raises an error if there are none."""
    rows = sample(store, limit, where=where)
    if not len(rows):
        raise store.no_image(where)
    return rows


def sample_labelled(store: Snapshot, labels: Labels | None, limit: int, classes: Mapping[str, str]) -> pa.Table:
    """Samples the images that have a label. A label that means one of `classes` becomes that class's id.

    Given `labels`, those in the store are not used.
    """
    stored_matcher = ClassMatcher(classes, store.labels)
    matcher = ClassMatcher(classes, partial(labels_in, store, labels)) if labels else stored_matcher
    conflicting_paths: list[str] = []

    def labelled_rows(part: pa.Table) -> pa.Table:
        if labels:
            new_labels = labels.of(part)
            differs = pc.not_equal(stored_matcher.column(part["label"]), matcher.column(new_labels))
            is_conflict = pc.and_(is_set_by_user(part["origin"]), differs)
            conflicting_paths.extend(part["path"].filter(is_conflict).to_pylist())
            part = with_columns(part, label=new_labels, origin=np.full(len(part), labels.origin, np.int8))
        return part.filter(part["label"].is_valid())

    rows = sample(store, limit, labelled_rows)
    if labels:
        labels.report()
    if conflicting_paths:
        message = "In the store, %d of these images keep another label that you set, such as %s. `label` changes those."
        log.warning(message, len(conflicting_paths), a_few(conflicting_paths))
    return with_columns(rows, label=matcher.column(rows["label"]))


def class_numbers(rows: pa.Table, classes: Mapping[str, str], consequence: str) -> Indices:
    """Returns each label's position among `classes`, or OTHER. Raises an error if no label is a class.

    `consequence` completes the warning about other labels, as in "are left out".
    """
    position = {class_id: number for number, class_id in enumerate(classes)}
    labels = rows["label"].to_pylist()
    if position.keys().isdisjoint(labels):
        reason = ClassMatcher(classes).mismatch(dict.fromkeys(labels)) if labels else "Set some with `label`."
        raise EmbedstoreError(f"No image is labelled with one of the classes. {reason}")
    unknown = Counter(label for label in labels if label not in position and label != NONE_OF_THESE)
    if unknown:
        message = "%d images have labels that are not classes, and %s: %s."
        log.warning(message, unknown.total(), consequence, a_few(unknown))
    return np.array([position.get(label, OTHER) for label in labels])


def labels_in(store: Snapshot, labels: Labels | None = None) -> list[str]:
    """Returns every label that an image has in the store or, given `labels`, gets from those."""
    if not labels:
        return store.labels()
    distinct: set[str] = set()
    for part in store.scan(["uri", "path"]):
        distinct.update(labels.of(part).unique().drop_null().to_pylist())
    return sorted(distinct)


def save_labels(store: Snapshot, labels: FileLabels, command: str) -> None:
    """Saves in the store the labels that an index is fitted on, for each image that the user has not labelled there."""
    try:
        counts = set_labels(store, offers_of(store, labels.cells), Rule.UNLESS_USERS, About(command, labels.name))
    except EmbedstoreError as error:
        log.warning("%s So these labels are only in %s and in the index.", error, labels.file)
        return
    fold_if_unlocked(store.root)
    if counts["changed"]:
        log.info("%d labels are now saved in the store too. `undo` takes that back.", counts["changed"])
