"""An evaluation, laid out for reading."""

from typing import TYPE_CHECKING, Any

import click

from embedstore.cli.output import interval, one_line, percent, points, show, show_csv, show_json, show_table

if TYPE_CHECKING:
    from embedstore import Evaluation

Records = list[dict[str, Any]]


def show_evaluation(evaluation: "Evaluation", style: str) -> None:
    overall, classes = evaluation.overall.to_pylist(), evaluation.classes.to_pylist()
    levels: Records = evaluation.levels.to_pylist() if evaluation.levels else []
    groups: Records = evaluation.groups.to_pylist() if evaluation.groups else []
    if style == "json":
        tables = {"overall": overall, "classes": classes, "levels": levels, "groups": groups}
        show_json({key: tables.get(key, value) for key, value in vars(evaluation).items() if value is not None})
    elif groups:
        show(evaluation.groups, style) if style == "csv" else _show_groups(groups)
    elif style == "csv":  # one table, in which a run's own row is the one without a label
        renamed = {"top1": "accuracy"}
        rows = [*classes, *({renamed.get(key, key): value for key, value in row.items()} for row in overall)]
        header = list(rows[0] | rows[-1])
        show_csv(header, [[row.get(name) for name in header] for row in rows])
    elif "map" in overall[0]:
        _show_tags(overall, classes)
    else:
        (_show_classes if len(overall) == 1 else _show_side_by_side)(classes)
        click.echo()
        _show_overall(overall)
        if levels:
            click.echo()
            cells = [
                [x["run"], x["level"] or "as answered", x["count"], percent(x["accuracy"]), interval(x)] for x in levels
            ]
            show_table(["run", "level of the tree", "images", "accuracy", "95% interval"], cells)


def _show_groups(groups: Records) -> None:
    header = ["value", "images", "not accepted", "answers", "scored", "accuracy", "95% interval", "worse than the rest"]
    rows = [
        [
            *("(no value)" if row["value"] is None else row["value"], row["images"], percent(row["not_accepted"])),
            ", ".join(f"{each['id']} {each['share']:.0%}" for each in row["mix"][:4]),
            *(row["count"], percent(row["accuracy"]), interval(row), "yes" * row["worse"]),
        ]
        for row in groups
    ]
    shown = len(header) if any(row["count"] for row in groups) else 4
    show_table(header[:shown], [row[:shown] for row in rows])


def _title(row: dict[str, Any]) -> str:
    """The id, and the name too where the id does not say it."""
    letters = ["".join(filter(str.isalnum, row[key].lower())) for key in ("label", "name")]
    return str(row["label"]) if letters[0] in letters[1] else f"{row['label']} ({row['name']})"


def _show_classes(classes: Records) -> None:
    show_table(
        ["class", "images", "accuracy", "95% interval", "precision", "most mistaken for"],
        [
            [
                *(_title(row), row["count"], percent(row["accuracy"]), interval(row), percent(row["precision"])),
                f"{row['mistaken_for']} ({row['mistaken_count']})" if row["mistaken_count"] else "",
            ]
            for row in classes
        ],
    )


def _show_side_by_side(classes: Records) -> None:
    header, rows = ["class", "images"], dict[str, list[object]]()
    for row in classes:
        later = row["difference"] is not None
        if row["label"] == classes[0]["label"]:
            header += [row["run"], "difference"][: 1 + later]
        cells = rows.setdefault(row["label"], [_title(row), row["count"]])
        cells += [percent(row["accuracy"]), points(row["difference"])][: 1 + later]
    show_table(header, list(rows.values()))


def _show_overall(overall: Records) -> None:
    shares = {"top5": "top-5", "mean_per_class": "mean per class"}
    if any(row["coverage"] < 1 for row in overall):
        shares |= {"coverage": "coverage", "accepted_accuracy": "accuracy if accepted"}
    show_table(
        ["run", "images", "top-1", "95% interval", *shares.values()],
        [
            [row["run"], row["count"], percent(row["top1"]), interval(row), *(percent(row[key]) for key in shares)]
            for row in overall
        ],
    )
    for row in overall[1:]:
        verdict = "more than chance" if row["p_value"] < 0.05 else "could be chance"
        comparison = f"{row['run']} against {overall[0]['run']}: {points(row['difference'])} points"
        click.echo(f"\n{one_line(comparison)}, {verdict} (McNemar's exact test, p = {row['p_value']:.2g})")


def _show_tags(overall: Records, classes: Records) -> None:
    runs, shares = ["run"] * (len(overall) > 1), {"precision": "precision", "recall": "recall", "ap": "AP"}
    show_table(
        ["class", *runs, "images", "tagged", *(title for name in shares.values() for title in (name, "95% interval"))],
        [
            [
                *(_title(row), *(row[key] for key in runs), row["count"], row["tagged"]),
                *(cell for key in shares for cell in (percent(row[key]), interval(row, f"{key}_"))),
            ]
            for row in sorted(classes, key=lambda row: row["label"])
        ],
    )
    click.echo()
    shares = {
        "map": "mAP",
        "micro_f1": "micro F1",
        "macro_f1": "macro F1",
        "precision": "precision",
        "recall": "recall",
    }
    show_table(
        ["run", "images", *shares.values()],
        [[row["run"], row["count"], *(percent(row[key]) for key in shares)] for row in overall],
    )
