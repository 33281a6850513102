"""Tells a data set's split, such as `train` or `val`, from the class in the folders of a path."""

import logging
import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.store.change import About
from embedstore.formats.store.commit import Proposal, commit
from embedstore.formats.store.folding import fold
from embedstore.formats.store.labels import LABEL, Cells, Mask, Origin, after_offer
from embedstore.formats.store.metadata import stored_name
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.value_types import are_equal
from embedstore.formats.store.writer import Writer

log = logging.getLogger(__name__)

SPLIT = "split"  # the column
# Such as train, Validation, val2017, test_set and seg_train. Both Python and Arrow read this pattern.
SPLIT_NAME = (
    r"(?i:(?:seg_)?(?:train|training|trainval|val|valid|validation|dev|eval|evaluation|test|testing|holdout)"
    r"(?:[ _-]?(?:set|data|images|split|\d+))?)"
)
SPLIT_FOLDER = re.compile(SPLIT_NAME)
# With no folder inside, these name a class: `train` beside `car`, or `valid` beside `invalid`.
CLASS_WORDS = ("train", "training", "valid")


def split_and_class(folder: str) -> tuple[str | None, str | None]:
    """Returns the split and the class that an image's folder names. `val/men/shoes` gives `val` and `men/shoes`."""
    first_folder, _, inner_folders = folder.partition("/")
    if SPLIT_FOLDER.fullmatch(first_folder) and folder.lower() not in CLASS_WORDS:
        return first_folder, inner_folders or None
    return None, folder or None


def record_splits(writer: Writer, command: str, roots: Collection[str] | None = None) -> None:
    """Sets the column `split` from the paths of the stored images, or of those from the sources `roots`.

    It replaces no value of the user's, and revives no dropped column.
    """
    store = writer.store
    name = stored_name(SPLIT, store.user_columns)
    if SPLIT in writer.state.dropped:
        return
    if name not in store.user_columns and not _has_splits(store, roots):
        return
    if store.type_of(name) not in (pa.null(), pa.string()):
        if _has_splits(store, roots):
            log.warning("The folders' splits are not recorded, because your column %r does not hold text.", name)
        return

    def propose(snapshot: Snapshot) -> Proposal:
        def decide(file: str, rows: pa.Table) -> dict[str, Cells]:
            present = Cells.of(rows, name).as_type(pa.string())
            labels = Cells.of(rows, LABEL).as_type(pa.string())
            if file in snapshot.departed:
                return {name: present, LABEL: labels}
            images = snapshot.read(file, ["source", "path"])
            splits = _with_splits(present, images, roots)
            return {name: splits, LABEL: _without_split_labels(labels, splits, images["path"])}

        return Proposal({name: pa.string(), LABEL: pa.string()}, decide, snapshot.parts)

    fold(writer)
    commit(writer.store, About(command, "splits from folders"), propose)


def _has_splits(store: Snapshot, roots: Collection[str] | None) -> bool:
    """Returns whether any image of these sources lies in the folder of a split."""
    for part in store.parts:
        rows = store.read(part, ["source", "path"])
        splits = _splits_of(rows["path"]).filter(_is_from(rows, roots))
        if splits.null_count < len(splits):
            return True
    return False


def _with_splits(present: Cells, rows: pa.Table, roots: Collection[str] | None) -> Cells:
    """Returns a part's cells with the splits of its paths. An image that has left a split's folder loses that split."""
    splits = _splits_of(rows["path"])
    is_named = _is_from(rows, roots)
    has_split = np.asarray(splits.is_valid(), bool)
    has_left = is_named & ~has_split & (present.origins == Origin.FOLDERS)
    offer = Cells(splits, np.full(len(splits), Origin.FOLDERS, np.int8))
    return after_offer(present.without(has_left), offer, is_named & has_split)


def _without_split_labels(labels: Cells, splits: Cells, paths: pa.ChunkedArray) -> Cells:
    """Empties the labels that name only a split, as earlier releases gave `test/1.jpg` the label `test`."""
    is_in_one_folder = np.asarray(pc.equal(pc.count_substring(paths, "/"), 1), bool)
    is_from_folders = (labels.origins == Origin.FOLDERS) & (splits.origins == Origin.FOLDERS)
    return labels.without(is_in_one_folder & is_from_folders & are_equal(labels.values, splits.values))


def _splits_of(paths: pa.ChunkedArray) -> pa.Array:
    """Returns the split of each path, or null."""
    if not pc.any(pc.match_substring_regex(paths, f"^{SPLIT_NAME}/")).as_py():  # which is much quicker than Python
        return pa.nulls(len(paths), pa.string())
    folders = [path.rpartition("/")[0] for path in paths.to_pylist()]
    split_by_folder = {folder: split_and_class(folder)[0] for folder in set(folders)}
    return pa.array([split_by_folder[folder] for folder in folders], pa.string())


def _is_from(rows: pa.Table, roots: Collection[str] | None) -> Mask:
    """Returns whether each row belongs to one of the sources. None stands for all sources."""
    if roots is None:
        return np.ones(len(rows), bool)
    return np.asarray(pc.is_in(rows["source"], pa.array(list(roots), pa.string())), bool)
