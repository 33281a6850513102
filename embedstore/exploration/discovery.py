"""Makes an index of a collection's clusters, and describes the images that each one gets."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedstore.classification.prototype_scores import scores_of
from embedstore.exploration.clusters import cluster, sum_by_group, typicality
from embedstore.exploration.naming import keywords_of, name_groups, vote_shares
from embedstore.formats.index import Index
from embedstore.formats.layer_classifier import LayerClassifier
from embedstore.formats.store.reader import Snapshot
from embedstore.learning.layer_features import enough_have_layers, has_layer, joined_vectors, transform_for
from embedstore.vectors import Indices, Vectors, from_column, unit

log = logging.getLogger(__name__)

TEMPERATURE = 0.02  # of the softmax over the groups
LAYER_WEIGHT = 0.5  # of the layer features. At full weight they group small photos by their looks, not their subjects.
MIN_TYPICALITY = 0.3  # an image below this fits no group: see `typicality`
LISTED_PATHS = 3  # of each group, in the table
PICTURED_MEMBERS = 12  # of each group, on the page
PICTURED_OUTLIERS = 48  # of the images that fit no group, on the page

GROUPS = pa.schema(
    {
        "name": pa.string(),
        "images": pa.int64(),
        "share": pa.float64(),
        "typical": pa.list_(pa.string()),
        "words": pa.list_(pa.string()),
    }
)


def cluster_index(
    store: Snapshot, sample: pa.Table, count: int | None, words: Sequence[str], word_vectors: Vectors
) -> Index:
    """Clusters a sample of the store, and returns an index with a class for each group, named by one of `words`."""
    layered = None
    if enough_have_layers(sample) and has_layer(sample).sum() >= (count or 0):
        sample = sample.filter(has_layer(sample))
        embeddings = from_column(sample["embedding"])
        transform = transform_for(sample)
        transform = replace(transform, axes=transform.axes * np.float32(LAYER_WEIGHT))
        joined_centres, groups = cluster(joined_vectors(transform, sample), count)
        layered = LayerClassifier(transform, joined_centres, np.zeros(len(joined_centres), np.float32), TEMPERATURE)
        centres = unit(sum_by_group(embeddings, groups))
    else:
        embeddings = from_column(sample["embedding"])
        centres, groups = cluster(embeddings, count)

    shares = vote_shares(embeddings, groups, word_vectors)
    names = name_groups(shares, words)
    keywords = {name: keywords_of(group_shares, words) for name, group_shares in zip(names, shares, strict=True)}
    bias = np.zeros(len(names), np.float32)
    is_background = np.zeros(len(names), bool)
    index = Index(store.space, names, names, centres, bias, is_background, [], TEMPERATURE)
    return replace(index, layered=layered, keywords=keywords)


@dataclass(frozen=True)
class GroupSummary:
    """How a sample of a store falls into an index's groups."""

    sample: pa.Table
    sizes: pa.Table  # a row for each group: name, images, share
    keywords: list[list[str]]  # for each group
    members: list[Indices]  # each group's positions in the sample, the most typical first
    outliers: Indices  # the positions of the images that fit no group, the least typical first
    copies: NDArray[np.float64]  # how often each image of the sample is in the store
    total: int  # the images in the store

    def table(self) -> pa.Table:
        """Returns `sizes` with the columns `typical`, which has some paths, and `words`."""
        paths = [self.sample["path"].take(positions[:LISTED_PATHS]).to_pylist() for positions in self.members]
        return pa.table([*self.sizes.columns, paths, self.keywords], schema=GROUPS)

    def page_contents(self) -> dict[str, Any]:
        """Returns what the page shows: each group's size and some of its images, and the same for the outliers."""
        images = self.sample.select(["path", "uri"])
        groups = self.sizes.to_pylist()
        for group, positions, words in zip(groups, self.members, self.keywords, strict=True):
            group["words"] = words
            group["pictured"] = images.take(positions[:PICTURED_MEMBERS]).to_pylist()
        sampled = self.copies.sum()
        return {
            "total": self.total,
            "is_estimate": sampled < self.total,
            "groups": groups,
            "outliers": images.take(self.outliers[:PICTURED_OUTLIERS]).to_pylist(),
            "outlier_count": round(self.copies[self.outliers].sum() / sampled * self.total),
        }


def summarise_groups(store: Snapshot, index: Index, sample: pa.Table, where: str | None) -> GroupSummary:
    """Puts a sample into the index's groups, and estimates their sizes in the whole store from it."""
    vectors = from_column(sample["embedding"])
    groups = scores_of(index, sample).argmax(1)
    copies, total = _count_copies(store, sample, where)
    shares = np.bincount(groups, weights=copies, minlength=len(index.ids)) / copies.sum()
    sizes = pa.table({"name": index.ids, "images": (shares * total).round().astype(int), "share": shares.round(4)})

    typicalities = typicality(vectors, groups)
    order = np.argsort(-typicalities, kind="stable")
    members = [order[groups[order] == group] for group in range(len(index.ids))]
    outliers = order[typicalities[order] < MIN_TYPICALITY][::-1]
    if len(outliers):
        percentage = 100 * len(outliers) / len(sample)
        log.info("%.1f%% of the images fit no group well. They count toward the nearest.", percentage)
    keywords = [index.keywords.get(group_id, []) for group_id in index.ids]
    return GroupSummary(sample, sizes, keywords, members, outliers, copies, total)


def _count_copies(store: Snapshot, sample: pa.Table, where: str | None) -> tuple[NDArray[np.float64], int]:
    """Returns how often each sampled image is in the store, and how many images there are in all."""
    copies = np.zeros(len(sample))
    total = 0
    for part in store.scan(["content_hash"], where):
        positions = pc.index_in(part["content_hash"], sample["content_hash"]).drop_null().to_numpy()
        copies += np.bincount(positions, minlength=len(sample))
        total += len(part)
    return copies, total
