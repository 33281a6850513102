"""Measures `refine`, `suggest`, the list of likely label errors and `calibrate` on the sets of `public_sets`."""

import argparse
import shutil
import tempfile
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import embedstore
from embedstore.classification.sampling import sample_labelled
from embedstore.formats.index import read_index
from embedstore.formats.store.reader import Snapshot
from embedstore.learning.examples import fit_examples
from embedstore.learning.learner import MAX_LEARNED_ROWS, Learner
from embedstore.learning.suggestions import suggest_rows
from pipelines.public_sets import CHOSEN_ON, Collection, load, load_all, make_parser, sets_in
from pipelines.report import BLUE, GREY, one_decimal, print_table

NO_ROWS = np.empty(0, int)

# The numbers of labels at which a learning curve is measured.
LABELS_PER_CLASS = (0.5, 1, 2, 4, 10)

# The random samples that each figure is averaged over.
DRAWS = 5

# The labels that each trial of `calibrate` gets.
CALIBRATION_LABELS = 250

# The trials of `calibrate` on each set.
CALIBRATION_TRIALS = 20

# `measure_first_labels` takes this many images of each class, and labels the first few of them.
CLASS_SIZE = 20
FIRST_LABELS = 3

LABELS_QUERY = "SELECT path, label FROM embeddings ORDER BY path"


def titled_sets(options: argparse.Namespace) -> dict[str, Collection]:
    """Returns each set by its title. A dagger marks the sets on which settings were chosen."""
    collections = {}
    for name, collection in load_all(options.data, options.work):
        title = name.replace("-32px", ", 32 px")
        if name in CHOSEN_ON:
            title += " †"
        collections[title] = collection
    return collections


def measure_without_labels(options: argparse.Namespace) -> None:
    """Prints the accuracy that `refine` gains without any labels, on each kind of sample of each set."""
    rows = []
    for title, collection in titled_sets(options).items():
        gains_by_kind = defaultdict(list)
        for kind, sample in collection.variants(DRAWS):
            refined = Learner(sample.index, sample.table).refined(sample.labelled(NO_ROWS)).index
            gains_by_kind[kind].append(sample.accuracy(refined) - sample.accuracy(sample.index))
        before = collection.accuracy(collection.index)
        mean_gains = [f"{np.mean(gains):+.1f}" for gains in gains_by_kind.values()]
        worst_gain = min(min(gains) for gains in gains_by_kind.values())
        rows.append([title, f"{before:.1f}", *mean_gains, f"{worst_gain:+.1f}"])
    kinds = [kind.title() for kind in gains_by_kind]
    print_table(["Set", "Before", *kinds, "Worst draw"], rows)


def measure_layers(options: argparse.Namespace) -> None:
    """Prints the accuracy after random labels, with the middle layer and on embeddings alone."""
    counts = (0, 2, 4, 10)
    rows = []
    for title, collection in titled_sets(options).items():
        learner = Learner(collection.index, collection.table)
        size = len(collection.classes)
        cells = []
        for count in counts:
            label_count = count * collection.class_count
            if 2 * label_count > size:
                cells.append("")
                continue
            accuracies = []
            for seed in range(DRAWS if count else 1):
                labelled_rows = np.random.default_rng(seed).permutation(size)[:label_count]
                index = learner.refined(collection.table.take(labelled_rows)).index
                indexes = (index, replace(index, layered=None))
                accuracies.append([collection.accuracy(version, labelled_rows) for version in indexes])
            cells.append(" / ".join(one_decimal(np.mean(accuracies, axis=0))))
        rows.append([title, f"{collection.accuracy(collection.index):.1f}", *cells])
    print_table(["With layers / without", "Names", *(f"{count} a class" for count in counts)], rows)


def learning_curves(pool: Collection, unseen: Collection, random: np.random.Generator) -> np.ndarray:
    """Returns accuracies as [3 strategies, LABELS_PER_CLASS, 2 test sets], with NaN where the pool is too small.

    The strategies are suggested labels, random ones, and twice as many random ones. The first test set is the part of
    `pool` that stays unlabelled. It gains from each hard image that a pick takes out of it. The second, `unseen`, does
    not.
    """
    learner = Learner(pool.index, pool.table)
    pool_size = len(pool.classes)

    def accuracies_after(labelled_rows: np.ndarray) -> tuple[float, float]:
        index = learner.refined(pool.labelled(labelled_rows)).index
        return pool.accuracy(index, excluded_rows=labelled_rows), unseen.accuracy(index)

    counts = [int(per_class * pool.class_count) for per_class in LABELS_PER_CLASS]
    candidates = pool.table
    suggested_rows = suggest_rows(pool.index, candidates, pool.labelled(NO_ROWS), counts[-1])
    random_rows = random.permutation(pool_size)

    curves = np.full((3, len(counts), 2), np.nan)
    for point, count in enumerate(counts):
        if 2 * count <= 0.9 * pool_size:  # a tenth of the pool must stay unlabelled
            curves[0, point] = accuracies_after(suggested_rows[:count])
            curves[1, point] = accuracies_after(random_rows[:count])
            curves[2, point] = accuracies_after(random_rows[: 2 * count])
    return curves


def mean_learning_curves(collection: Collection, random: np.random.Generator) -> np.ndarray:
    """Averages `learning_curves` over DRAWS random splits."""
    splits = [collection.split(0.8, random) for _ in range(DRAWS)]
    return np.mean([learning_curves(pool, unseen, random) for pool, unseen in splits], axis=0)


def measure_with_labels(options: argparse.Namespace) -> None:
    """Prints the accuracy after suggested labels and after random ones."""
    random = np.random.default_rng(0)
    curves_by_title = {}
    for title, collection in titled_sets(options).items():
        curves_by_title[title] = mean_learning_curves(collection, random)

    on_rest = {title: curves[..., 0] for title, curves in curves_by_title.items()}
    on_unseen = {title: curves[..., 1] for title, curves in curves_by_title.items()}
    print_curves("The unlabelled rest", on_rest)
    print_curves("Unseen images", on_unseen)
    if options.chart:
        charted = ("eurosat", "trashnet", "brain-mri")
        draw_curves({title: on_rest[title] for title in charted}, options.chart)


def print_curves(test_set: str, curves_by_title: dict[str, np.ndarray]) -> None:
    """Prints a row for each set's curves of [strategies, LABELS_PER_CLASS], and their means."""
    shown_counts = (0.5, 2, 4, 10)
    points = [LABELS_PER_CLASS.index(count) for count in shown_counts]
    table = {title: curves[:, points].T for title, curves in curves_by_title.items()}  # each is [points, strategies]
    held_out = [figures for title, figures in table.items() if "†" not in title]
    table["Mean"] = np.nanmean(list(table.values()), axis=0)
    table["Mean without †"] = np.nanmean(held_out, axis=0)

    rows = []
    for title, figures in table.items():
        cells = []
        for accuracies in figures:
            measured = accuracies[~np.isnan(accuracies)]
            cells.append(" / ".join(one_decimal(measured)))
        rows.append([title, *cells])
    headings = [f"{count} a class" for count in shown_counts]
    print_table([f"{test_set}: suggested / random / twice as many random", *headings], rows)


def draw_curves(curves_by_title: dict[str, np.ndarray], file: Path) -> None:
    """Draws a panel for each set, with its curves for suggested and for random labels."""
    from matplotlib.figure import Figure

    figure = Figure((9, 3), layout="constrained")
    panels = figure.subplots(1, len(curves_by_title))
    for axes, (title, curves) in zip(panels, curves_by_title.items(), strict=True):
        axes.semilogx(LABELS_PER_CLASS, curves[0], "o-", color=BLUE, label="suggested")
        axes.semilogx(LABELS_PER_CLASS, curves[1], "o-", color=GREY, label="random")
        axes.set_xticks(LABELS_PER_CLASS, map(str, LABELS_PER_CLASS))
        axes.set(title=title, xlabel="labels a class")
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("accuracy on the other images, %")
    figure.axes[0].legend(frameon=False)
    figure.savefig(file, dpi=110)


def flip_labels(store: str, class_ids: list[str], work: str, random: np.random.Generator) -> set[str]:
    """Gives one image in twenty a wrong label, and returns the paths of those images."""
    rows = embedstore.sql(LABELS_QUERY, store=store).to_pylist()
    wrong_labels = {}
    for row in random.choice(rows, len(rows) // 20, replace=False):
        other_classes = [class_id for class_id in class_ids if class_id != row["label"]]
        wrong_labels[row["path"]] = random.choice(other_classes)

    file = f"{work}/flips.csv"
    lines = [f"{path},{label}" for path, label in wrong_labels.items()]
    Path(file).write_text("\n".join(["path,label", *lines]))
    embedstore.label(store, file)
    return set(wrong_labels)


def measure_flipped_labels(options: argparse.Namespace) -> None:
    """Prints how many of the labels that are listed as likely errors are ones that were made wrong on purpose."""
    random = np.random.default_rng(0)
    rows = []
    for name in sets_in(options.data):
        with tempfile.TemporaryDirectory() as work:
            store_copy = shutil.copytree(options.work / name / "store", f"{work}/store")
            index = read_index(options.work / name / "index")
            flipped_paths = flip_labels(store_copy, index.ids, work, random)

            store = Snapshot.open(store_copy)
            labelled = sample_labelled(store, None, MAX_LEARNED_ROWS, index.class_names)
            learner = Learner(index, labelled)
            refined = learner.refined(labelled)
            suspects = learner.suspects(store, refined, 50)["path"].to_pylist()
            real_flips = sum(path in flipped_paths for path in suspects)
            rows.append([name, len(flipped_paths), len(suspects), real_flips])
    print_table(["Set", "Labels flipped", "Listed, of at most 50", "Real flips among them"], rows)


def calibrate_and_evaluate(folder: Path, labels: pa.Table, precision: float) -> list[dict]:
    """Refines and calibrates a set's index on the same labels, and returns the overall evaluation of the result."""
    store = folder / "store"
    with tempfile.TemporaryDirectory() as work:
        label_file = f"{work}/labels.parquet"
        refined = f"{work}/refined"
        calibrated = f"{work}/calibrated"
        predictions = f"{work}/predictions.parquet"
        pq.write_table(labels, label_file)
        embedstore.refine(store, index=folder / "index", labels=label_file, out=refined)
        embedstore.calibrate(store, index=refined, labels=label_file, precision=precision, out=calibrated)
        embedstore.classify(store, index=calibrated, out=predictions)
        return embedstore.evaluate(predictions).overall.to_pylist()


def measure_promises(options: argparse.Namespace) -> None:
    """Prints how often `calibrate` promises a precision, and how often the other images bear that promise out."""
    random = np.random.default_rng(0)
    rows = []
    for name, precision in (("eurosat", 0.95), ("trashnet", 0.9), ("trashnet", 0.95), ("coco-objects", 0.8)):
        folder = options.work / name
        all_labels = embedstore.sql(LABELS_QUERY, store=folder / "store")
        results = []
        for _ in range(CALIBRATION_TRIALS):
            labels = all_labels.take(random.permutation(len(all_labels))[:CALIBRATION_LABELS])
            with suppress(embedstore.EmbedstoreError):  # it would not promise
                results.extend(calibrate_and_evaluate(folder, labels, precision))

        kept = sum(result["accepted_accuracy"] >= precision for result in results)
        coverages = [result["coverage"] for result in results]
        mean_coverage = f"{np.mean(coverages):.0%}" if results else ""
        rows.append([name, precision, len(results), kept, mean_coverage])
    title = f"{CALIBRATION_LABELS} labels, {CALIBRATION_TRIALS} draws"
    print_table([title, "Precision", "Promised", "Kept", "Mean coverage"], rows)


def sample_with_alike_first(collection: Collection, random: np.random.Generator) -> Collection:
    """Draws CLASS_SIZE images of each class, and sorts them by their similarity to the first that was drawn."""
    sampled_rows = []
    for class_rows in collection.rows_by_class():
        rows = random.permutation(class_rows)[:CLASS_SIZE]
        similarities = collection.vectors[rows] @ collection.vectors[rows[0]]
        sampled_rows.append(rows[np.argsort(-similarities)])
    return collection.subset(np.concatenate(sampled_rows))


def gains_from_first_labels(sample: Collection) -> list[float]:
    """Labels the first images of each class, and returns the mean gain and the worst class's loss on the others.

    It returns both figures twice: first with nothing kept of the starting prototypes, and then with the defaults.
    """
    learner = Learner(sample.index, sample.table)
    is_labelled = np.arange(len(sample.classes)) % CLASS_SIZE < FIRST_LABELS
    labels = sample.labelled(np.flatnonzero(is_labelled))
    with mock.patch.multiple("embedstore.learning.few_shot", TEXT_PRIOR_WEIGHT=0, START_PRIOR_WEIGHT=0):
        with_nothing_kept = learner.refined(labels).index
    with_defaults = learner.refined(labels).index

    unlabelled = sample.subset(~is_labelled)
    before = unlabelled.accuracy_by_class(sample.index)
    figures = []
    for index in (with_nothing_kept, with_defaults):
        gains = unlabelled.accuracy_by_class(index) - before
        worst_loss = max(0, -gains.min())
        figures.extend([gains.mean(), worst_loss])
    return figures


def measure_first_labels(options: argparse.Namespace) -> None:
    """Prints the gain from three labels for each class: the first three by name, or three that are much alike."""
    random = np.random.default_rng(1)
    rows = []
    for name in ("eurosat", "trashnet", "steel", "imagenette"):
        collection = load(options.data, options.work, name)
        first_rows = [class_rows[:CLASS_SIZE] for class_rows in collection.rows_by_class()]
        samples_by_kind = {
            "first": [collection.subset(np.concatenate(first_rows))],
            "alike": [sample_with_alike_first(collection, random) for _ in range(DRAWS)],
        }
        for kind, samples in samples_by_kind.items():
            figures = np.mean([gains_from_first_labels(sample) for sample in samples], axis=0)
            rows.append([name, kind, *one_decimal(figures)])
    print_table(["Set", "Labels", "Gain, with nothing kept", "Worst class's loss", "Gain", "Worst class's loss"], rows)


def measure_examples(options: argparse.Namespace) -> None:
    """Prints the accuracy on the other images when each class is defined by a few random examples, and no name."""
    counts = (1, 3, 5)
    random = np.random.default_rng(0)
    rows = []
    for name in ("trashnet", "brain-mri", "steel", "groceries", "caltech101"):
        collection = load(options.data, options.work, name)
        accuracies = np.empty((len(counts), DRAWS))
        for point, draw in np.ndindex(accuracies.shape):
            example_rows = [random.permutation(members)[: counts[point]] for members in collection.rows_by_class()]
            others = collection.subset(np.setdiff1d(np.arange(len(collection.classes)), example_rows))
            model = fit_examples([collection.vectors[members] for members in example_rows], others.vectors)
            accuracies[point, draw] = 100 * np.mean(model(others.vectors).argmax(1) == others.classes)
        rows.append([name, *one_decimal([collection.accuracy(collection.index), *accuracies.mean(1)])])
    print_table(["Set", "Names", *(f"{count} examples" for count in counts)], rows)


PARTS = {
    "unlabelled": measure_without_labels,
    "layers": measure_layers,
    "labelled": measure_with_labels,
    "first": measure_first_labels,
    "examples": measure_examples,
    "flips": measure_flipped_labels,
    "promises": measure_promises,
}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", action="append", choices=PARTS)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    for part in options.only or PARTS:
        PARTS[part](options)


if __name__ == "__main__":
    main()
