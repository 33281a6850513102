"""Prints an evaluation as tables, CSV or JSON."""

from typing import TYPE_CHECKING, Any

import click

from embedstore.cli.comparison import show_comparison
from embedstore.cli.output import (
    SIGNIFICANCE,
    interval,
    one_line,
    percent,
    points,
    show,
    show_csv,
    show_summary,
    show_table,
)

if TYPE_CHECKING:
    from embedstore import Evaluation

Records = list[dict[str, Any]]

MAX_ANSWERS_SHOWN = 4  # of the commonest answers in each group


def show_evaluation(evaluation: "Evaluation", style: str) -> None:
    """Prints an evaluation. If it has groups, the table and CSV styles show only those."""
    overall = evaluation.overall.to_pylist()
    classes = evaluation.classes.to_pylist()
    levels: Records = evaluation.levels.to_pylist() if evaluation.levels else []
    groups: Records = evaluation.groups.to_pylist() if evaluation.groups else []
    comparison = evaluation.comparison
    if style == "json":
        fields = {name: value for name, value in vars(evaluation).items() if value is not None}
        show_summary(fields, style)
    elif style == "csv" and evaluation.groups is not None:
        show(evaluation.groups, style)
    elif style == "csv" and overall:
        _show_as_csv(overall, classes)
    elif style == "csv":
        show(comparison.images if comparison else evaluation.overall, style)
    else:
        _show_scores(overall, classes, levels, groups)
        if comparison:
            if overall or groups:
                click.echo()
            show_comparison(comparison)
        elif not overall and not groups:
            click.echo("The file has no images.")


def _show_scores(overall: Records, classes: Records, levels: Records, groups: Records) -> None:
    """Prints the scores as tables, or nothing if no image was scored."""
    if groups:
        _show_groups(groups)
    elif overall and "map" in overall[0]:  # only tags have a mean average precision
        _show_tag_classes(classes, has_several_runs=len(overall) > 1)
        click.echo()
        _show_tag_overall(overall)
    elif overall:
        _show_predictions(overall, classes, levels)


def _show_as_csv(overall: Records, classes: Records) -> None:
    """Prints the classes and the runs as one table, in which a run's overall row is the one without a label."""
    rows = list(classes)
    for run in overall:
        rows.append({"accuracy" if key == "top1" else key: value for key, value in run.items()})
    header = list(rows[0] | rows[-1])
    show_csv(header, [[row.get(name) for name in header] for row in rows])


def _show_groups(groups: Records) -> None:
    """Prints a row for each value of the --by column, with its scores if any image has a label."""
    has_scores = any(group["count"] for group in groups)
    header = ["value", "images", "not accepted", "answers"]
    if has_scores:
        header += ["scored", "accuracy", "95% interval", "worse than the rest"]
    rows = []
    for group in groups:
        value = "(no value)" if group["value"] is None else group["value"]
        answers = ", ".join(f"{answer['id']} {answer['share']:.0%}" for answer in group["mix"][:MAX_ANSWERS_SHOWN])
        cells = [value, group["images"], percent(group["not_accepted"]), answers]
        if has_scores:
            cells += [group["count"], percent(group["accuracy"]), interval(group), "yes" if group["worse"] else ""]
        rows.append(cells)
    show_table(header, rows)


def _show_predictions(overall: Records, classes: Records, levels: Records) -> None:
    """Prints the tables for runs of classify: by class, overall, and by level if the classes form a tree."""
    if len(overall) == 1:
        _show_classes(classes)
    else:
        _show_side_by_side(classes)
    click.echo()
    _show_overall(overall)
    if levels:
        click.echo()
        _show_levels(levels)


def _show_classes(classes: Records) -> None:
    """Prints the scores of each class in a single run."""
    rows = []
    for row in classes:
        mistake = f"{row['mistaken_for']} ({row['mistaken_count']})" if row["mistaken_count"] else ""
        scores = [percent(row["accuracy"]), interval(row), percent(row["precision"])]
        rows.append([_class_title(row), row["count"], *scores, mistake])
    show_table(["class", "images", "accuracy", "95% interval", "precision", "most mistaken for"], rows)


def _show_side_by_side(classes: Records) -> None:
    """Prints a row for each class, with its accuracy in each run and the difference from the first run."""
    header = ["class", "images"]
    cells_by_class: dict[str, list[object]] = {}
    for row in classes:
        headings = [row["run"]]
        scores = [percent(row["accuracy"])]
        if row["difference"] is not None:
            headings.append("difference")
            scores.append(points(row["difference"]))
        if row["label"] == classes[0]["label"]:  # this happens once for each run
            header += headings
        cells = cells_by_class.setdefault(row["label"], [_class_title(row), row["count"]])
        cells += scores
    show_table(header, list(cells_by_class.values()))


def _show_overall(overall: Records) -> None:
    """Prints a row for each run, and how each later run compares with the first."""
    headings = {"top5": "top-5", "mean_per_class": "mean per class"}
    if any(run["coverage"] < 1 for run in overall):
        headings |= {"coverage": "coverage", "accepted_accuracy": "accuracy if accepted"}
    rows = []
    for run in overall:
        shares = [percent(run[key]) for key in headings]
        rows.append([run["run"], run["count"], percent(run["top1"]), interval(run), *shares])
    show_table(["run", "images", "top-1", "95% interval", *headings.values()], rows)

    for run in overall[1:]:
        verdict = "more than chance" if run["p_value"] < SIGNIFICANCE else "could be chance"
        comparison = f"{run['run']} against {overall[0]['run']}: {points(run['difference'])} points"
        click.echo(f"\n{one_line(comparison)}, {verdict} (McNemar's exact test, p = {run['p_value']:.2g})")


def _show_levels(levels: Records) -> None:
    """Prints the accuracy at each level of a class tree."""
    rows = []
    for row in levels:
        level = row["level"] or "as answered"
        rows.append([row["run"], level, row["count"], percent(row["accuracy"]), interval(row)])
    show_table(["run", "level of the tree", "images", "accuracy", "95% interval"], rows)


def _show_tag_classes(classes: Records, *, has_several_runs: bool) -> None:
    """Prints the scores of each class in runs of tag."""
    plain_columns = ["run"] if has_several_runs else []
    headings = {"precision": "precision", "recall": "recall", "ap": "AP"}
    header = ["class", *plain_columns, "images", "tagged"]
    for heading in headings.values():
        header += [heading, "95% interval"]
    rows = []
    for row in sorted(classes, key=lambda row: row["label"]):
        cells = [_class_title(row)]
        cells += [row[key] for key in (*plain_columns, "count", "tagged")]
        for key in headings:
            cells += [percent(row[key]), interval(row, f"{key}_")]
        rows.append(cells)
    show_table(header, rows)


def _show_tag_overall(overall: Records) -> None:
    """Prints a row for each run of tag."""
    headings = {
        "map": "mAP",
        "micro_f1": "micro F1",
        "macro_f1": "macro F1",
        "precision": "precision",
        "recall": "recall",
    }
    rows = []
    for run in overall:
        shares = [percent(run[key]) for key in headings]
        rows.append([run["run"], run["count"], *shares])
    show_table(["run", "images", *headings.values()], rows)


def _class_title(row: dict[str, Any]) -> str:
    """Returns the class's id, and its name too unless the name merely contains the id."""
    if _letters(row["label"]) in _letters(row["name"]):
        return str(row["label"])
    return f"{row['label']} ({row['name']})"


def _letters(text: str) -> str:
    """Returns only the letters and digits, in lower case."""
    return "".join(filter(str.isalnum, text.lower()))
