"""Defines the commands that build an index and help to choose its prompts."""

from typing import Any

import click

import embedstore
from embedstore.cli.options import (
    class_options,
    device_option,
    format_option,
    model_option,
    moved_model_option,
    overwrite_option,
    precision_option,
    truth_options,
)
from embedstore.cli.output import (
    SIGNIFICANCE,
    interval,
    percent,
    points,
    show,
    show_json,
    show_summary,
    show_table,
    with_progress,
)

MAX_TEMPLATES_SHOWN = 5  # of those that help most, and of those that hurt most


@click.command("build-prototypes")
@class_options
@click.option(
    "--examples", metavar="FOLDER", multiple=True, help="Images that define a class, or one class in each subfolder."
)
@click.option("--store", metavar="STORE", help="Use this store's model, and its labels if no class is given.")
@click.option("--out", metavar="INDEX", required=True, help="The folder to write.")
@click.option("--question", metavar="NAME", default="label", help="The column that holds its labels. Default: label.")
@model_option
@click.option(
    "--average",
    type=click.Choice(["unit", "raw"]),
    default="unit",
    help="With raw, prompt vectors are not normalised before they are averaged.",
)
@click.option("--tree", is_flag=True, help="Read names such as men/shoes as a tree of classes.")
@click.option("--fast", is_flag=True, help="Estimate each prototype from a few of the templates.")
@device_option
@precision_option
@overwrite_option
@format_option
def build_prototypes(style: str, **options: Any) -> None:
    """Turn class names and prompt templates into an index.

    \b
      embedstore build-prototypes --store store --class cat --class dog --out index
    """
    summary = with_progress("prompts", embedstore.build_prototypes, options)
    examples = f"{summary.examples:,} examples and " if summary.examples else ""
    line = (
        f"{summary.classes:,} classes from {examples}{summary.prompts:,} prompts: "
        f"{summary.encoded:,} encoded, {summary.prompts - summary.encoded:,} cached"
    )
    show_summary(summary, style, line)


@click.command("compare-templates")
@click.argument("store")
@click.option("--classes", metavar="FILE", help="The classes. Default: the store's labels.")
@click.option("--templates", metavar="FILE", multiple=True, help="A set of your own, with one template per line.")
@click.option("--template", metavar="TEXT", multiple=True, help="One template. All that you give form one more set.")
@truth_options
@moved_model_option
@device_option
@format_option
def compare_templates(style: str, **options: Any) -> None:
    """Rank template sets on the labelled images.

    \b
      embedstore compare-templates store --template "an X-ray of a {label}"
    """
    result = with_progress("prompts", embedstore.compare_templates, options)
    sets = result.sets.to_pylist()
    templates = result.templates.to_pylist()  # the most helpful first
    if style == "json":
        show_json({"rows": result.rows, "sets": sets, "templates": templates})
    elif style == "csv":
        show(result.sets, style)
    else:
        _show_sets(sets, result.rows)
        best = templates[:MAX_TEMPLATES_SHOWN]
        worst = reversed(templates[-MAX_TEMPLATES_SHOWN:])
        _show_templates("helps most", [row for row in best if row["effect"] > 0])
        _show_templates("hurts most", [row for row in worst if row["effect"] < 0])


def _show_sets(sets: list[dict[str, Any]], image_count: int) -> None:
    """Prints the accuracy of each template set."""
    rows = []
    for row in sets:
        is_worse = "yes" if row["p_value"] < SIGNIFICANCE else ""
        rows.append([row["name"], row["templates"], percent(row["accuracy"]), interval(row), is_worse])
    show_table(["set", "templates", f"top-1 of {image_count:,}", "95% interval", "worse than the best"], rows)


def _show_templates(title: str, templates: list[dict[str, Any]]) -> None:
    """Prints each template's effect on the accuracy, and its accuracy alone."""
    click.echo()
    rows = [[row["template"], points(row["effect"]), percent(row["accuracy"])] for row in templates]
    show_table([title, "effect", "alone"], rows)
