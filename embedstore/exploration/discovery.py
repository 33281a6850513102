"""Makes an index of a collection's clusters, and describes the images that each one gets."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embedstore.classification.ranker import Ranker
from embedstore.exploration.clusters import cluster_centres, typicality
from embedstore.exploration.naming import name_groups
from embedstore.formats.index import Index
from embedstore.formats.store.reader import Store
from embedstore.vectors import Indices, Vectors, from_column

log = logging.getLogger(__name__)

TEMPERATURE = 0.02  # of the softmax over the groups
MIN_TYPICALITY = 0.3  # an image below this fits no group: see `typicality`
LISTED_PATHS = 3  # of each group, in the table
PICTURED_MEMBERS = 12  # of each group, on the page
PICTURED_OUTLIERS = 48  # of the images that fit no group, on the page


def cluster_index(
    store: Store, vectors: Vectors, count: int | None, words: Sequence[str], word_vectors: Vectors
) -> Index:
    """Clusters a sample of the store, and returns an index with a class for each group, named by one of `words`."""
    centres = cluster_centres(vectors, count)
    names = name_groups(centres, words, word_vectors)
    bias = np.zeros(len(names), np.float32)
    is_background = np.zeros(len(names), bool)
    return Index(store.space, names, names, centres, bias, is_background, [], TEMPERATURE)


@dataclass(frozen=True)
class GroupSummary:
    """How a sample of a store falls into an index's groups."""

    sample: pa.Table
    sizes: pa.Table  # a row for each group: name, images, share
    members: list[Indices]  # each group's positions in the sample, the most typical first
    outliers: Indices  # the positions of the images that fit no group, the least typical first
    copies: NDArray[np.float64]  # how often each image of the sample is in the store
    total: int  # the images in the store

    def table(self) -> pa.Table:
        """Returns `sizes` with the column `typical`, which has some paths."""
        paths = [self.sample["path"].take(positions[:LISTED_PATHS]).to_pylist() for positions in self.members]
        return self.sizes.append_column("typical", [paths])

    def page_contents(self) -> dict[str, Any]:
        """Returns what the page shows: each group's size and some of its images, and the same for the outliers."""
        images = self.sample.select(["path", "uri"])
        groups = self.sizes.to_pylist()
        for group, positions in zip(groups, self.members, strict=True):
            group["pictured"] = images.take(positions[:PICTURED_MEMBERS]).to_pylist()
        sampled = self.copies.sum()
        return {
            "total": self.total,
            "is_estimate": sampled < self.total,
            "groups": groups,
            "outliers": images.take(self.outliers[:PICTURED_OUTLIERS]).to_pylist(),
            "outlier_count": round(self.copies[self.outliers].sum() / sampled * self.total),
        }


def summarise_groups(store: Store, index: Index, sample: pa.Table, where: str | None) -> GroupSummary:
    """Puts a sample into the index's groups, and estimates their sizes in the whole store from it."""
    vectors = from_column(sample["embedding"])
    groups = Ranker(index, 1)(vectors).classes[:, 0]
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
    return GroupSummary(sample, sizes, members, outliers, copies, total)


def _count_copies(store: Store, sample: pa.Table, where: str | None) -> tuple[NDArray[np.float64], int]:
    """Returns how often each sampled image is in the store, and how many images there are in all."""
    copies = np.zeros(len(sample))
    total = 0
    for part in store.scan(["content_hash"], where):
        positions = pc.index_in(part["content_hash"], sample["content_hash"]).drop_null().to_numpy()
        copies += np.bincount(positions, minlength=len(sample))
        total += len(part)
    return copies, total
