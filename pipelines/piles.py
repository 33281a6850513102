"""Measures --allow-none, --group-by and `discover` on the sets of `public_sets`."""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from sklearn.cluster import KMeans

import embedstore
from embedstore.classification.ranker import Ranker
from embedstore.formats.index import read_index
from pipelines.public_sets import Collection, load, load_all, make_parser
from pipelines.report import one_decimal, print_table

# The set that gives the classes, the set whose images belong to none of them, and any of its classes that do belong.
PAIRS = [
    ("imagenette", "imagenette", ()),
    ("imagenette", "coco-objects", ()),
    ("trashnet", "imagenette", ()),
    ("eurosat", "imagenette", ()),
    ("caltech101", "trashnet", ()),
    ("dogs", "trashnet", ()),
    ("dogs", "coco-objects-32px", ("dog",)),
    ("dogs", "caltech101-32px", ("dalmatian",)),
    ("brain-mri", "coco-objects-32px", ()),
    ("eurosat", "coco-objects-32px", ()),
    ("trashnet", "caltech101-32px", ()),
    ("dogs", "imagenette-32px", ("English springer",)),
    ("dogs", "dtd-32px", ()),
    ("groceries", "caltech101-32px", ("strawberry",)),
    ("caltech101", "eurosat", ()),
    ("brain-mri", "trashnet", ()),
]


def percent_accepted(ranker: Ranker, collection: Collection) -> float:
    return 100 * np.mean(ranker.answers(collection.vectors)["accepted"])


def measure_allow_none(options: argparse.Namespace) -> None:
    """Prints how many images of the classes are kept, and how many other images are turned away."""
    collections = dict(load_all(options.data, options.work))
    rows = []
    for known_name, other_name, related in PAIRS:
        known = collections[known_name]
        others = collections[other_name]
        others = others.subset(~np.isin(others.index.ids, related)[others.classes])
        class_count = known.class_count
        if known_name == other_name:  # the first half of the classes is known, and the second half is not
            class_count //= 2
            known = known.subset(known.classes < class_count)
            others = others.subset(others.classes >= class_count)

        store = options.work / known_name / "store"
        classes = known.index.names[:class_count]
        with tempfile.TemporaryDirectory() as folder:
            embedstore.build_prototypes(store=store, classes=classes, allow_none=True, out=Path(folder, "index"))
            ranker = Ranker(read_index(Path(folder, "index")), 1)
        kept = percent_accepted(ranker, known)
        turned_away = 100 - percent_accepted(ranker, others)
        rows.append([known_name, class_count, other_name, *one_decimal([kept, turned_away])])
    print_table(["The classes of", "Classes", "Others", "Kept", "Turned away"], rows)


def draw_triples(collection: Collection, random: np.random.Generator) -> np.ndarray:
    """Returns row numbers as [groups, 3]. A group is of one class, and each class is dealt out ten times over."""
    rows_by_class = collection.rows_by_class()
    dealt_rows = []
    for _ in range(10):
        for rows in rows_by_class:
            usable_count = len(rows) // 3 * 3
            dealt_rows.append(random.permutation(rows)[:usable_count])
    return np.concatenate(dealt_rows).reshape(-1, 3)


def measure_group_by(options: argparse.Namespace) -> None:
    """Prints the error rate on groups of three images: one at a time, by a vote, and pooled as --group-by does."""
    random = np.random.default_rng(0)
    rows = []
    for name in ("caltech101", "trashnet", "eurosat", "coco-objects"):
        collection = load(options.data, options.work, name)
        triples = draw_triples(collection, random)
        vectors = collection.vectors[triples.ravel()]
        truth = collection.classes[triples[:, 0]]  # [groups]

        ranker = Ranker(collection.index, 1)
        ranking = ranker(vectors)
        single = ranking.classes.reshape(-1, 3)  # [groups, 3]

        # An image's prediction scores 1 for each image of the group that agrees. Its probability breaks a tie.
        agreeing = (single[:, :, None] == single[:, None]).sum(axis=2)
        votes = agreeing + ranking.probabilities.reshape(-1, 3) / 2
        voted = single[np.arange(len(single)), votes.argmax(axis=1)]

        group_starts = np.arange(0, len(vectors), 3)
        pooled = ranker(vectors, starts=group_starts).classes[:, 0]

        mistakes = [single != truth[:, None], voted != truth, pooled != truth]
        rows.append([name, *one_decimal(100 * is_wrong.mean() for is_wrong in mistakes)])
    print_table(["Errors, %", "One image", "A vote of three", "--group-by"], rows)


def purity(clusters: np.ndarray, truth: np.ndarray) -> float:
    """Returns the percentage of images that are of the most common class in their cluster."""
    majorities = [np.bincount(truth[clusters == cluster]).max() for cluster in np.unique(clusters)]
    return 100 * sum(majorities) / len(truth)


def discovered_groups(store: Path, index: Path) -> tuple[pa.Table, np.ndarray]:
    """Returns the table of `discover`, and the group that `classify` then gives each image."""
    found = embedstore.discover(store, out=index, overwrite=True)
    answers = embedstore.Store(store).classify(index).sort_by("path")
    return found, np.array(answers["prediction"].to_pylist())


def measure_discover(options: argparse.Namespace) -> None:
    """Prints the purity of `discover`'s groups, and that of k-means when it is told the number of classes."""
    rows = []
    for name, collection in load_all(options.data, options.work):
        with tempfile.TemporaryDirectory() as folder:
            store = options.work / name / "store"
            found, groups = discovered_groups(store, Path(folder, "groups"))
            shutil.copytree(store, Path(folder, "store"), ignore=shutil.ignore_patterns("layers"))
            plain_found, plain_groups = discovered_groups(Path(folder, "store"), Path(folder, "groups"))

        k_means_purities = []
        for seed in range(5):
            clusters = KMeans(collection.class_count, random_state=seed).fit_predict(collection.vectors)
            k_means_purities.append(purity(clusters, collection.classes))

        rows.append(
            [
                name,
                collection.class_count,
                f"{np.mean(k_means_purities):.1f}",
                f"{purity(groups, collection.classes):.1f} in {len(found)}",
                f"{purity(plain_groups, collection.classes):.1f} in {len(plain_found)}",
                "; ".join(", ".join(words) for words in found["words"].to_pylist()[:3]),
            ]
        )
    print_table(["Set", "Classes", "k-means", "discover", "Without layer vectors", "The first words"], rows)


PARTS = {"none": measure_allow_none, "groups": measure_group_by, "discover": measure_discover}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", action="append", choices=PARTS)
    options = parser.parse_args()
    for part in options.only or PARTS:
        PARTS[part](options)


if __name__ == "__main__":
    main()
