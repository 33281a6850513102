"""Multi-label tagging: an image may have several classes, each with its own probability.

`tag_scores.py` gives each class a standardised score, and a logistic function turns that into a probability. True
tags may correct the logits in between: see `learning/true_tags.py`.

The constants were chosen on the 254 photos of coco128. `pipelines.tagging` measures them on others.
"""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedstore.classification.group_by import GroupVectors, match_per_group, per_image
from embedstore.classification.prototype_scores import LayerColumn
from embedstore.classification.ranker import candidate_lists, top_k
from embedstore.classification.tag_corrections import Correction, LayerCorrection
from embedstore.classification.tag_scores import SLOPE, THRESHOLD, TagScorer, TagScores
from embedstore.errors import check_count, check_fraction
from embedstore.formats.answers import TAGS, TEXTS
from embedstore.formats.index import Index
from embedstore.formats.store.extras import EXTRA_COLUMNS, LAYERS
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.regions import boxes_in, records_of
from embedstore.sources.truth import TrueTags
from embedstore.vectors import Indices, Vectors, with_columns

USUAL_CLASSES = 100  # an image shows only so many things, so with more classes than this each is less likely
SCORES_AT_ONCE = 1 << 19  # in memory

# Average precision ranks the images for each class, so a tags file keeps more probabilities than those of `top_k`.
PROBABILITIES = "probabilities"  # the column that holds them
CLASS_PROBABILITY = pa.struct({"position": pa.int32(), "probability": pa.float32()})  # position among the classes
MIN_KEPT_CLASSES = 100  # for each image, however many images there are
MAX_KEPT_PROBABILITIES = 1 << 23  # in a file that keeps more classes than that: about 50 MB


class Tagger:
    """Gives each image every class whose probability is at least `min_probability`."""

    kind = TAGS

    def __init__(self, index: Index, vocabulary: Vectors, k: int, min_probability: float = 0.5) -> None:
        check_count("top-k", k)
        check_fraction("min-probability", min_probability, ends=False)
        self.index = index
        self.fitted = pa.array([], pa.string())
        self.layer_columns: list[str] = []
        self._truth: TrueTags | None = None
        self._ids = pa.array(index.class_ids, pa.string())
        self.is_negated = np.isin(np.flatnonzero(~index.background), list(index.complements))  # [classes]
        self.k = min(k, len(self._ids))
        self._kept_classes = min(MIN_KEPT_CLASSES, len(self._ids))

        self._scorer = TagScorer(index, vocabulary)
        self._min_logit = math.log(min_probability / (1 - min_probability))
        rarity = math.log(max(1, self._scorer.prototype_count / USUAL_CLASSES))
        self._offset = np.float32(-SLOPE * THRESHOLD - rarity)
        self._correction: Correction | None = None
        self._layer_correction: LayerCorrection | None = None

    def size_for(self, store: Snapshot) -> None:
        """Keeps the probabilities of as many classes as a file with a row for each stored image has room for."""
        if len(self._ids) <= MIN_KEPT_CLASSES:
            return
        row_count = sum(len(store.read(part, ["uri"])) for part in store.parts)
        affordable = max(MIN_KEPT_CLASSES, MAX_KEPT_PROBABILITIES // max(1, row_count))
        self._kept_classes = min(affordable, len(self._ids))

    def answers(
        self,
        vectors: GroupVectors,
        starts: Indices | None = None,
        regions: pa.ChunkedArray | None = None,
        *,
        layers: LayerColumn | None = None,
        with_probabilities: bool = False,
    ) -> pa.Table:
        """Returns a row of answer columns for each vector or, given `starts`, for each group.

        Without groups, `regions` add the column `boxes`. `with_probabilities` adds the column PROBABILITIES.
        """
        edges = np.arange(len(vectors) + 1) if starts is None else np.append(starts, len(vectors))
        row_count = len(edges) - 1
        rows_at_once = max(1, SCORES_AT_ONCE * len(edges) // (len(self._scorer.texts) * (len(vectors) + 1)))
        tables = []
        for first_row in range(0, max(1, row_count), rows_at_once):
            block_edges = edges[first_row : first_row + rows_at_once + 1]
            span = slice(block_edges[0], block_edges[-1])
            block_starts = None if starts is None else block_edges[:-1] - block_edges[0]
            block_regions = None if regions is None else regions[span]
            block_layers = None if layers is None else layers[span]
            block = self._answer_block(vectors[span], block_starts, block_regions, block_layers, with_probabilities)
            tables.append(block)
        return pa.concat_tables(tables)

    def may_tag(self, vectors: Vectors) -> NDArray[np.bool_]:
        """Returns False only for images that surely get no tag. It takes a tenth of the work of finding out."""
        if self._correction:
            return np.ones(len(vectors), bool)
        leads, spreads = self._scorer.leads_and_spreads(vectors)
        needed_score = (self._min_logit - self._offset) / SLOPE - 0.01
        is_possible = (leads >= needed_score * spreads) | (needed_score <= 0)
        return np.asarray(is_possible.any(1))

    def rows(self, stored: pa.Table, vectors: GroupVectors, starts: Indices | None = None) -> pa.Table:
        """Returns `stored` with the answer columns. Each row has one vector or, given `starts`, several."""
        regions = per_image(stored, "regions")
        layers = per_image(stored, LAYERS.column)
        answers = self.answers(vectors, starts, regions, layers=layers, with_probabilities=self.k < self._kept_classes)
        user_tags = pa.nulls(len(stored), TEXTS)
        if self._truth:
            user_tags = self._truth.verdicts(match_per_group(stored, self._truth.entries))["tags"]
        stored = stored.drop_columns([name for name in EXTRA_COLUMNS if name in stored.column_names])
        return with_columns(
            stored,
            **dict(zip(answers.column_names, answers.columns, strict=True)),
            used_for_fit=pc.is_in(stored["content_hash"], self.fitted),
            user_tags=user_tags,
        )

    def name_logits(self, vectors: Vectors, regions: pa.ChunkedArray | None) -> Vectors:
        """Returns the logits [rows, classes] that the class names give, without any correction."""
        step = max(1, SCORES_AT_ONCE // len(self._scorer.texts))
        blocks = []
        for start in range(0, len(vectors), step):
            block_regions = None if regions is None else regions[start : start + step]
            blocks.append(self._scorer.score(vectors[start : start + step], block_regions).standardised)
        return np.asarray(np.concatenate(blocks) * SLOPE + self._offset)

    def correct(
        self, correction: Correction, layer_correction: LayerCorrection | None, truth: TrueTags, fitted: pa.Array
    ) -> None:
        """Applies from now on what `truth` has taught about the images with the content hashes `fitted`."""
        self._correction = correction
        self._layer_correction = layer_correction
        self.layer_columns = [LAYERS.column] if layer_correction else []
        self._truth = truth
        self.fitted = fitted

    def _corrected(self, name_logits: Vectors, vectors: Vectors, layers: LayerColumn | None) -> Vectors:
        """Returns the logits as any true tags have corrected them."""
        if not self._correction:
            return name_logits
        logits = self._correction(name_logits, vectors)
        if self._layer_correction and layers is not None:
            has_layer = np.asarray(layers.is_valid(), bool)
            logits[has_layer] = self._layer_correction(name_logits, vectors, layers)[has_layer]
        return logits

    def _kept_probabilities(self, logits: Vectors) -> pa.ListArray:
        """Builds the column PROBABILITIES from logits [rows, classes]: every class, or each row's likeliest."""
        if self._kept_classes < logits.shape[1]:
            logits, positions = top_k(logits, self._kept_classes)
        else:
            positions = np.broadcast_to(np.arange(logits.shape[1]), logits.shape)
        fields = [pa.array(positions.astype(np.int32).ravel()), pa.array(sigmoid(logits).ravel())]
        offsets = np.arange(len(logits) + 1, dtype=np.int32) * self._kept_classes
        return pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(fields, fields=list(CLASS_PROBABILITY)))

    def _answer_block(
        self,
        vectors: Vectors,
        starts: Indices | None,
        regions: pa.ChunkedArray | None,
        layers: LayerColumn | None,
        with_probabilities: bool,
    ) -> pa.Table:
        """Does the work of `answers` for vectors whose scores fit in memory."""
        scores = self._scorer.score(vectors, regions)
        logits = self._corrected(scores.standardised * SLOPE + self._offset, vectors, layers)
        cosines = scores.cosines
        if starts is not None:
            logits, cosines = _of_groups(logits, scores, starts)
        top_logits, top_classes = top_k(logits, self.k)
        top_cosines = np.take_along_axis(cosines, top_classes, 1)
        candidates = candidate_lists(self._ids, top_classes, top_cosines, sigmoid(top_logits))

        # A (row, class) pair for each tag. Within a row, the likeliest comes first.
        rows, classes = np.divmod(np.flatnonzero(logits >= self._min_logit), logits.shape[1])
        classes = classes[np.lexsort((-logits[rows, classes], rows))]
        offsets = rows.searchsorted(np.arange(len(logits) + 1)).astype(np.int32)
        tags = pa.ListArray.from_arrays(offsets, self._ids.take(classes))
        probabilities = pa.ListArray.from_arrays(offsets, sigmoid(logits[rows, classes]))
        table = pa.table([tags, probabilities, candidates], schema=TAGS.answers)
        if with_probabilities:
            table = table.append_column(PROBABILITIES, self._kept_probabilities(logits))
        if regions is None or starts is not None:
            return table

        has_regions = np.asarray(regions.is_valid())
        has_box = has_regions[rows] & ~self.is_negated[classes]  # what is absent has no place
        record_numbers = (has_regions.cumsum() - 1)[rows[has_box]]  # only images with regions have a record
        region_numbers = scores.best_regions[record_numbers, classes[has_box]]
        boxes = boxes_in(records_of(regions, vectors.shape[1])[record_numbers, region_numbers], has_box)
        return table.append_column("boxes", pa.ListArray.from_arrays(offsets, boxes))


def _of_groups(logits: Vectors, scores: TagScores, starts: Indices) -> tuple[Vectors, Vectors]:
    """Returns the logits and cosines [groups, classes]. A group shows whatever any of its images shows.

    So a class scores as it does in the best image, but "a street without cars" fails if any image shows a car.
    """
    group_logits = np.maximum.reduceat(logits, starts)
    cosines = np.maximum.reduceat(scores.cosines, starts)
    for position, absence in scores.absences.items():
        absence_logits = logits[:, position] + SLOPE * (absence - scores.standardised[:, position])
        least_absence = np.minimum.reduceat(absence_logits, starts)
        group_logits[:, position] = np.minimum(group_logits[:, position], least_absence)
        cosines[:, position] = np.minimum.reduceat(scores.cosines[:, position], starts)
    return group_logits, cosines


def sigmoid(logits: NDArray[np.floating]) -> NDArray[np.floating]:
    """Computes the logistic function in a way that cannot overflow."""
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))
