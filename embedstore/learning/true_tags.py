"""Teaches a `Tagger` from the true tags of some stored images. This is `tag --fit-on`."""

import logging
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.classification.group_by import per_image
from embedstore.classification.sampling import sample
from embedstore.classification.tag_corrections import Correction, LayerCorrection
from embedstore.classification.tagger import Tagger
from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.layer_classifier import LayerTransform
from embedstore.formats.store.reader import Snapshot
from embedstore.learning.examples import fit_examples
from embedstore.learning.layer_features import enough_have_layers, has_layer, joined_vectors, transform_for
from embedstore.learning.regressions import Mask
from embedstore.learning.tag_regression import Images, fit_tags
from embedstore.sources.truth import TrueTags
from embedstore.vectors import Vectors, from_column, with_columns

log = logging.getLogger(__name__)

MAX_LABELLED_ROWS = 20_000  # that are learned from
MAX_COLLECTION_ROWS = 5000  # that the features are fitted to
MAX_LOGITS = 1 << 22  # rows x classes, which lowers both limits where there are hundreds of classes

# A class that no image is said to lack is learned as from --examples, unless its name does well.
MIN_EXAMPLES = 5  # with fewer, it keeps its name
GOOD_RECALL = 0.7  # a name does well if it tags this share of the examples,
MAX_TAGGED_SHARE = 0.5  # and no more than this share of the collection


@dataclass(frozen=True)
class _Sample:
    """Some stored images, with the logits that the class names give them."""

    rows: pa.Table
    logits: Vectors  # [rows, classes]

    def with_layers(self) -> "_Sample":
        """Returns the images that have a layer vector."""
        is_usable = has_layer(self.rows)
        return _Sample(self.rows.filter(is_usable), self.logits[is_usable])

    def vectors(self, transform: LayerTransform | None = None) -> Vectors:
        """Returns the embeddings, joined with the layer vectors if there is a transform."""
        if transform:
            return joined_vectors(transform, self.rows)
        return from_column(self.rows["embedding"])


def learn_tags(tagger: Tagger, store: Snapshot, truth: TrueTags) -> None:
    """Corrects the tagger by a sample of the stored images whose true tags are known."""

    def labelled_rows(part: pa.Table) -> pa.Table:
        verdicts = truth.verdicts(truth.entries(part))
        part = with_columns(part, truth=verdicts["tags"], verified=verdicts["verified"])
        return part.filter(part["truth"].is_valid())

    def scored(rows: pa.Table) -> _Sample:
        return _Sample(rows, tagger.name_logits(from_column(rows["embedding"]), per_image(rows, "regions")))

    ids = tagger.index.class_ids
    affordable_rows = MAX_LOGITS // len(ids)
    has_regions = bool(store.regions)
    rows = sample(store, min(MAX_LABELLED_ROWS, affordable_rows), labelled_rows, regions=has_regions)
    truth.report()
    if not len(rows):
        raise EmbedstoreError(f"{truth.file} names no image of {store.root}.")
    labelled = scored(rows)
    collection = scored(sample(store, min(MAX_COLLECTION_ROWS, affordable_rows), regions=has_regions))
    if only_shown := np.array(ids)[_is_only_shown(*_verdicts(rows, ids))].tolist():
        message = "%s names no image that lacks %s. The answers are much better if it names some."
        log.warning(message, truth.file, a_few(only_shown))

    correction = _fit(labelled, collection, ids, None)
    layer_correction = _fit_with_layers(labelled, collection, ids)
    tagger.correct(correction, layer_correction, truth, rows["content_hash"].combine_chunks())


def _fit_with_layers(labelled: _Sample, collection: _Sample, ids: list[str]) -> LayerCorrection | None:
    """Fits the correction for images with a layer vector, if nearly all labelled images have one."""
    collection = collection.with_layers()
    if not enough_have_layers(labelled.rows) or not len(collection.rows):
        return None
    transform = transform_for(collection.rows)
    return LayerCorrection(transform, _fit(labelled.with_layers(), collection, ids, transform))


def _fit(labelled: _Sample, collection: _Sample, ids: list[str], transform: LayerTransform | None) -> Correction:
    """Fits a correction on the embeddings or, given a transform, on joined vectors."""
    vectors = labelled.vectors(transform)
    all_vectors = collection.vectors(transform)
    is_shown, is_known = _verdicts(labelled.rows, ids)
    is_only_shown = _is_only_shown(is_shown, is_known)

    all_images = Images(collection.logits, all_vectors)
    fit = fit_tags(Images(labelled.logits, vectors), is_shown, is_known & ~is_only_shown, all_images)

    example_counts = is_shown.sum(0)
    finds_examples = (is_shown & (labelled.logits >= 0)).sum(0) >= GOOD_RECALL * example_counts
    does_well = finds_examples & ((collection.logits >= 0).mean(0) <= MAX_TAGGED_SHARE)
    by_examples = np.flatnonzero(is_only_shown & ~does_well & (example_counts >= MIN_EXAMPLES))
    if len(by_examples):
        is_other = ~np.asarray(pc.is_in(collection.rows["content_hash"], labelled.rows["content_hash"]), bool)
        model = fit_examples([vectors[is_shown[:, number]] for number in by_examples], all_vectors[is_other])
        fit.name_weights[by_examples] = 0
        fit.weights[by_examples] = model.weights
        fit.offsets[by_examples] = model.bias
    return fit


def _is_only_shown(is_shown: Mask, is_known: Mask) -> Mask:
    """Returns for each class whether some images are said to show it, and none to lack it."""
    return np.asarray(is_shown.any(0) & ~(is_known & ~is_shown).any(0))


def _verdicts(rows: pa.Table, ids: list[str]) -> tuple[Mask, Mask]:
    """Returns whether each row shows each class, and whether that is known, both as [rows, classes]."""
    verified = rows["verified"].combine_chunks()
    is_known = _as_matrix(verified, ids)
    is_known[np.asarray(verified.is_null())] = True
    return _as_matrix(rows["truth"].combine_chunks(), ids), is_known


def _as_matrix(class_lists: pa.ListArray, ids: list[str]) -> Mask:
    """Returns [rows, classes], which says whether each row's list has the class."""
    is_listed = np.zeros((len(class_lists), len(ids)), bool)
    is_listed[pc.list_parent_indices(class_lists), pc.index_in(class_lists.flatten(), pa.array(ids))] = True
    return is_listed
