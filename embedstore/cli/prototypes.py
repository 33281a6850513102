"""The commands that write an index, or help to choose its prompts."""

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
from embedstore.cli.output import interval, percent, points, show, show_json, show_table, with_progress


@click.command("build-prototypes")
@class_options
@click.option("--store", metavar="STORE", help="Take its model and, if no class is given, its labels.")
@click.option("--out", metavar="INDEX", required=True, help="The folder to write.")
@click.option("--question", metavar="NAME", default="label", help="The column that holds its labels. Default: label.")
@model_option
@click.option("--average", type=click.Choice(["unit", "raw"]), default="unit", help="raw: do not normalise first.")
@click.option("--tree", is_flag=True, help="Take names such as men/shoes for classes in a tree.")
@click.option("--fast", is_flag=True, help="Estimate each prototype from a few of the templates.")
@device_option
@precision_option
@overwrite_option
def build_prototypes(**options: Any) -> None:
    """Turn class names and prompt templates into an index.

    \b
      embedstore build-prototypes --store store --class cat --class dog --out index
    """
    summary = with_progress("prompts", embedstore.build_prototypes, options)
    click.echo(
        f"{summary.classes:,} classes from {summary.prompts:,} prompts: "
        f"{summary.encoded:,} encoded, {summary.prompts - summary.encoded:,} cached"
    )


@click.command("compare-templates")
@click.argument("store")
@click.option("--classes", metavar="FILE", help="Default: the store's labels.")
@click.option("--templates", metavar="FILE", multiple=True, help="A set of your own, with one template a line.")
@click.option("--template", metavar="TEXT", multiple=True, help="These together are one more set.")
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
    sets, each = result.sets.to_pylist(), result.templates.to_pylist()
    if style == "json":
        show_json({"rows": result.rows, "sets": sets, "templates": each})
    elif style == "csv":
        show(result.sets, style)
    else:
        show_table(
            ["set", "templates", f"top-1 of {result.rows:,}", "95% interval", "worse than the best"],
            [
                [
                    row["name"],
                    row["templates"],
                    percent(row["accuracy"]),
                    interval(row),
                    "yes" * (row["p_value"] < 0.05),
                ]
                for row in sets
            ],
        )
        for title, rows, sign in (("helps most", each[:5], 1), ("hurts most", each[:-6:-1], -1)):
            click.echo()
            shown = [row for row in rows if row["effect"] * sign > 0]
            show_table(
                [title, "effect", "alone"],
                [[r["template"], points(r["effect"]), percent(r["accuracy"])] for r in shown],
            )
