"""What --allow-none, --group-by and `discover` give on the sets of `public_sets`."""

import argparse

import numpy as np
from sklearn.cluster import KMeans

import embedstore
from embedstore.classification.ranker import Ranker
from embedstore.formats.index import read_index
from pipelines.public_sets import load, parser
from pipelines.report import print_table

PAIRS = [
    ("imagenette", "imagenette"),
    ("trashnet", "imagenette"),
    ("eurosat", "imagenette"),
    ("imagenette", "coco-objects"),
    ("caltech101", "trashnet"),
]


def none_of_these(options: argparse.Namespace) -> None:
    rows = []
    for own, other in PAIRS:
        ours, theirs = (load(options.data, options.work, name) for name in (own, other))
        count = len(ours.index.ids) // (2 if own == other else 1)
        ours, theirs = ours.only(ours.classes < count), theirs.only(theirs.classes >= count * (own == other))
        store, out = options.work / own / "store", options.work / "none"
        embedstore.build_prototypes(store=store, classes=ours.index.names[:count], allow_none=True, out=out)
        kept, let_in = (
            100 * np.mean(Ranker(read_index(out), 1).answers(x.vectors)["accepted"]) for x in (ours, theirs)
        )
        rows.append([own, other, kept, 100 - let_in])
    rows.append(["Mean", "", *np.mean([row[2:] for row in rows], 0)])
    print_table(["Classes", "Others", "Kept", "Turned away"], ([a, b, f"{c:.1f}", f"{d:.1f}"] for a, b, c, d in rows))


def groups(options: argparse.Namespace) -> None:
    random, rows = np.random.default_rng(0), []
    for name in ("caltech101", "trashnet", "eurosat", "coco-objects"):
        whole = load(options.data, options.work, name)
        members = [np.flatnonzero(whole.classes == n) for n in range(len(whole.index.ids))]
        threes = np.concatenate([random.permutation(x)[: len(x) // 3 * 3] for x in members * 10]).reshape(-1, 3)
        rank, vectors, truth = Ranker(whole.index, 1), whole.vectors[threes.ravel()], whole.classes[threes[:, 0]]
        alone = (found := rank(vectors)).classes.reshape(-1, 3)
        votes = (alone[:, :, None] == alone[:, None]).sum(2) + found.probabilities.reshape(-1, 3) / 2
        pooled = rank(rank.pooled(vectors, np.arange(0, len(vectors), 3))).classes[:, 0]
        wrong = alone != truth[:, None], alone[np.arange(len(alone)), votes.argmax(1)] != truth, pooled != truth
        rows.append([name, *(f"{100 * each.mean():.1f}" for each in wrong)])
    print_table(["Errors, %", "One image", "A vote of three", "--group-by"], rows)


def purity(found: np.ndarray, truth: np.ndarray) -> float:
    return 100 * sum(np.bincount(truth[found == each]).max() for each in np.unique(found)) / len(truth)


def discover(options: argparse.Namespace) -> None:
    rows = []
    for name in ("imagenette", "trashnet", "caltech101", "eurosat"):
        whole, out = load(options.data, options.work, name), options.work / "groups"
        names = embedstore.discover(options.work / name / "store", out=out)["name"].to_pylist()
        count, found = len(whole.index.ids), Ranker(read_index(out), 1)(whole.vectors).classes[:, 0]
        k_means = np.mean(
            [purity(KMeans(count, random_state=n).fit_predict(whole.vectors), whole.classes) for n in range(5)]
        )
        rows.append(
            [name, count, len(names), f"{purity(found, whole.classes):.1f}", f"{k_means:.1f}", ", ".join(names[:12])]
        )
    print_table(["Set", "Classes", "Groups", "Purity", "k-means, given the count", "First names"], rows)


PARTS = {"none": none_of_these, "groups": groups, "discover": discover}

if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--only", action="append", choices=PARTS)
    options = arguments.parse_args()
    for part in options.only or PARTS:
        PARTS[part](options)
