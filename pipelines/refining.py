"""What `refine`, `suggest`, the list of likely label errors and `calibrate` give on the sets of `public_sets`."""

import argparse
import shutil
import tempfile
from collections import defaultdict
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq

import embedstore
from embedstore.classification.sampling import sample_labelled
from embedstore.formats.index import read_index
from embedstore.formats.store.reader import Store
from embedstore.learning.learner import MOST_ROWS, Learner
from embedstore.learning.suggestions import suggest_rows
from embedstore.vectors import from_column
from pipelines.public_sets import CHOSEN_ON, Collection, load, parser, sets_in
from pipelines.report import print_table

NO_ROWS = np.empty(0, int)
LABELS_A_CLASS = (0.5, 1, 2, 4, 10)
DRAWS = 5


def collections(options: argparse.Namespace) -> dict[str, Collection]:
    return {
        name + ", 32 px" * degraded + " †" * (name in CHOSEN_ON): load(
            options.data, options.work, name, degraded=degraded
        )
        for name in sets_in(options.data)
        for degraded in (False, True)
    }


def without_labels(options: argparse.Namespace) -> None:
    rows = []
    for name, whole in collections(options).items():
        gains = defaultdict(list)
        for kind, draw in whole.variants(DRAWS):
            refined = Learner(draw.index, draw.vectors).refined(draw.labelled(NO_ROWS)).index
            gains[kind].append(draw.accuracy(refined) - draw.accuracy(draw.index))
        means = [f"{np.mean(each):+.1f}" for each in gains.values()]
        rows.append([name, f"{whole.accuracy(whole.index):.1f}", *means, f"{min(map(min, gains.values())):+.1f}"])
    print_table(["Set", "Before", *map(str.title, gains), "Worst draw"], rows)


def curves(draw: Collection, unseen: Collection, random: np.random.Generator) -> np.ndarray:
    """[3, LABELS_A_CLASS, 2]: after suggested labels, random ones, and twice as many random ones.

    The first accuracy is on the rows that stay unlabelled. It gains from each hard image that a pick takes out of them.
    The second, on `unseen`, does not.
    """
    learner, rows = Learner(draw.index, draw.vectors), len(draw.classes)

    def after(picks: np.ndarray) -> tuple[float, float]:
        index = learner.refined(draw.labelled(picks)).index
        return draw.accuracy(index, but=picks), unseen.accuracy(index)

    counts = [int(each * len(draw.index.ids)) for each in LABELS_A_CLASS]
    picks = suggest_rows(draw.index, draw.labelled(np.arange(rows)), draw.labelled(NO_ROWS), counts[-1])
    order, found = random.permutation(rows), np.full((3, len(counts), 2), np.nan)
    for n, count in enumerate(counts):
        if 2 * count <= 0.9 * rows:
            found[:, n] = after(picks[:count]), after(order[:count]), after(order[: 2 * count])
    return found


def with_labels(options: argparse.Namespace) -> None:
    random, results = np.random.default_rng(0), {}
    for name, whole in collections(options).items():
        pools = {name: [whole]}
        if "px" not in name:
            pools[f"{name}, skewed"] = [draw for kind, draw in whole.variants(DRAWS) if kind == "skewed"]
        for title, each in pools.items():
            splits = [pool.split(0.8, random) for pool in islice(cycle(each), DRAWS)]
            results[title] = np.mean([curves(*split, random) for split in splits], 0)

    def cell(figures: np.ndarray) -> str:
        return " / ".join(f"{each:.1f}" for each in figures if not np.isnan(each))

    shown = [LABELS_A_CLASS.index(each) for each in (0.5, 2, 4, 10)]
    for kind, name in enumerate(["The unlabelled rest", "Unseen images"]):
        table = {title: found[:, shown, kind].T for title, found in results.items()}
        table["Mean"] = np.nanmean(list(table.values()), 0)
        table["Mean without †"] = np.nanmean([table[title] for title in results if "†" not in title], 0)
        print_table(
            [f"{name}: suggested / random / twice as many random", *(f"{LABELS_A_CLASS[n]} a class" for n in shown)],
            ([title, *map(cell, found)] for title, found in table.items()),
        )
    if options.chart:
        charted = ("eurosat †", "trashnet", "coco-objects")
        draw_curves({name: results[name][..., 0] for name in charted}, options.chart)


def draw_curves(results: dict[str, np.ndarray], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3), layout="constrained")
    for axes, (name, found) in zip(figure.subplots(1, len(results)), results.items(), strict=True):
        axes.semilogx(LABELS_A_CLASS, found[0], "o-", color="#2563eb", label="suggested")
        axes.semilogx(LABELS_A_CLASS, found[1], "o-", color="#9ca3af", label="random")
        axes.set_xticks(LABELS_A_CLASS, map(str, LABELS_A_CLASS))
        axes.set(title=name, xlabel="labels a class")
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("accuracy on the other images, %")
    figure.axes[0].legend(frameon=False)
    figure.savefig(file, dpi=110)


def flipped_labels(options: argparse.Namespace) -> None:
    random, rows = np.random.default_rng(0), []
    for name in sets_in(options.data):
        with tempfile.TemporaryDirectory() as work:
            store, index = (
                shutil.copytree(options.work / name / "store", f"{work}/store"),
                read_index(options.work / name / "index"),
            )
            table = embedstore.sql("SELECT path, label FROM embeddings ORDER BY path", store=store).to_pylist()
            flips = {
                row["path"]: random.choice([other for other in index.ids if other != row["label"]])
                for row in random.choice(table, len(table) // 20, replace=False)
            }
            Path(file := f"{work}/flips.csv").write_text("\n".join(map(",".join, [("path", "label"), *flips.items()])))
            embedstore.label(store, file)
            labelled = sample_labelled(opened := Store.open(store), None, MOST_ROWS, index.class_names)
            refined = (learner := Learner(index, from_column(labelled["embedding"]))).refined(labelled)
            first = learner.suspects(opened, refined, 50)["path"].to_pylist()
            rows.append([name, len(flips), len(first), sum(path in flips for path in first)])
    print_table(["Set", "Labels flipped", "Listed, of at most 50", "Real flips among them"], rows)


def promises(options: argparse.Namespace, count: int = 250, splits: int = 20) -> None:
    """The same labels refine and calibrate. The other rows check the promise."""
    random, rows = np.random.default_rng(0), []
    for name, precision in (("eurosat", 0.95), ("trashnet", 0.9), ("trashnet", 0.95), ("coco-objects", 0.8)):
        store, index, checks = options.work / name / "store", options.work / name / "index", []
        table = embedstore.sql("SELECT path, label FROM embeddings ORDER BY path", store=store)
        for _ in range(splits):
            with tempfile.TemporaryDirectory() as work, suppress(embedstore.EmbedstoreError):  # it would not promise
                pq.write_table(table.take(random.permutation(len(table))[:count]), labels := f"{work}/labels.parquet")
                embedstore.refine(store, index=index, labels=labels, out=f"{work}/a")
                embedstore.calibrate(store, index=f"{work}/a", labels=labels, precision=precision, out=f"{work}/b")
                embedstore.classify(store, index=f"{work}/b", out=f"{work}/p.parquet")
                checks += embedstore.evaluate(f"{work}/p.parquet").overall.to_pylist()
        kept = sum(each["accepted_accuracy"] >= precision for each in checks)
        coverage = f"{np.mean([each['coverage'] for each in checks]):.0%}" if checks else ""
        rows.append([name, precision, len(checks), kept, coverage])
    print_table([f"{count} labels, {splits} draws", "Precision", "Promised", "Kept", "Mean coverage"], rows)


def first_labels(options: argparse.Namespace) -> None:
    """Three labels for each class of 20 images: the first three by name, or three that are much alike."""
    random, rows = np.random.default_rng(1), []
    for name in ("eurosat", "trashnet", "caltech101", "imagenette"):
        whole = load(options.data, options.work, name)
        members = [np.flatnonzero(whole.classes == n) for n in range(len(whole.index.ids))]
        shuffled = ([random.permutation(each)[:20] for each in members] for _ in range(DRAWS))
        alike = [[x[np.argsort(-whole.vectors[x] @ whole.vectors[x[0]])] for x in draw] for draw in shuffled]
        for kind, draws in (("first", [[each[:20] for each in members]]), ("alike", alike)):
            found = []
            for draw in (whole.only(np.concatenate(each)) for each in draws):
                learner, is_given = Learner(draw.index, draw.vectors), np.arange(len(draw.classes)) % 20 < 3
                rest, labels = draw.only(~is_given), draw.labelled(np.flatnonzero(is_given))
                with mock.patch.multiple("embedstore.learning.few_shot", KEPT_OF_TEXT=0, KEPT_OF_START=0):
                    without = learner.refined(labels).index
                gains = [rest.by_class(x) - rest.by_class(draw.index) for x in (without, learner.refined(labels).index)]
                found.append([figure for each in gains for figure in (each.mean(), max(0, -each.min()))])
            rows.append([name, kind, *(f"{each:.1f}" for each in np.mean(found, 0))])
    print_table(["Set", "Labels", "Gain, with nothing kept", "Worst class's loss", "Gain", "Worst class's loss"], rows)


PARTS = {"unlabelled": without_labels, "labelled": with_labels, "first": first_labels}
PARTS |= {"flips": flipped_labels, "promises": promises}

if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--only", action="append", choices=PARTS)
    arguments.add_argument("--chart", type=Path)
    options = arguments.parse_args()
    for part in options.only or PARTS:
        PARTS[part](options)
