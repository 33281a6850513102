"""The commands that write an index, or help to choose its prompts."""

from typing import Any

import click

import embedstore
from embedstore.cli.options import device_option, format_option, moved_model_option
from embedstore.cli.output import interval, percent, points, progress_bar, show, show_json, show_table
from embedstore.cli.tuning import tune_process
from embedstore.models import PRECISIONS


@click.command("build-prototypes")
@click.option("--classes", metavar="FILE", help="A .txt with one name a line, or a table of id, name.")
@click.option(
    "--class", "class_names", metavar="NAME", multiple=True, help="One class; 'car|automobile' has two names."
)
@click.option("--store", metavar="STORE", help="Take its model and, if no class is given, its labels.")
@click.option("--out", metavar="INDEX", required=True, help="The folder to write.")
@click.option(
    "--templates",
    metavar="NAME|FILE",
    help="openai-80 (the default), openai-7, single, bare, pets, food, aircraft, flowers, satellite, documents, "
    "or a file with one template a line.",
)
@click.option("--template", metavar="TEXT", multiple=True, help="One template, such as 'a sketch of a {label}'.")
@click.option("--background", metavar="TEXT", multiple=True, help="Something that is none of the classes.")
@click.option("--model", metavar="M", help="A Hugging Face name or a folder. Default: the store's, or SigLIP 2.")
@click.option("--average", type=click.Choice(["unit", "raw"]), default="unit", help="raw: do not normalise first.")
@device_option
@click.option("--precision", type=click.Choice(PRECISIONS), default="auto", help="float32 is the exact, slow path.")
def build_prototypes(**options: Any) -> None:
    """Turn class names and prompt templates into an index.

    \b
      embedstore build-prototypes --store store --class cat --class dog --out index
    """
    tune_process()
    with progress_bar("prompts") as progress:
        summary = embedstore.build_prototypes(**options, progress=progress)
    click.echo(
        f"{summary.classes:,} classes from {summary.prompts:,} prompts: "
        f"{summary.encoded:,} encoded, {summary.prompts - summary.encoded:,} cached"
    )


@click.command("compare-templates")
@click.argument("store")
@click.option("--classes", metavar="FILE", help="Default: the store's labels.")
@click.option("--templates", metavar="FILE", multiple=True, help="A set of your own, with one template a line.")
@click.option("--template", metavar="TEXT", multiple=True, help="These together are one more set.")
@click.option("--labels", metavar="folders|FILE", help="Judge on these, and not on the stored labels.")
@moved_model_option
@device_option
@format_option
def compare_templates(style: str, **options: Any) -> None:
    """Rank template sets on the labelled images.

    \b
      embedstore compare-templates store --template "an X-ray of a {label}"
    """
    tune_process()
    with progress_bar("prompts") as progress:
        result = embedstore.compare_templates(**options, progress=progress)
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


@click.command()
@click.argument("store")
@click.option("--index", metavar="INDEX", required=True)
@click.option("--out", metavar="INDEX2", required=True)
@click.option("--labels", metavar="FILE", help="A few true classes to learn from. The stored labels are never used.")
def refine(**options: Any) -> None:
    """Fit an index to the collection, with or without a few labels.

    \b
      embedstore refine store --index index --out refined --labels a-few.csv
    """
    summary = embedstore.refine(**options)
    click.echo(
        f"Refined on {summary.rows:,} images and {summary.labelled:,} labels: "
        f"{percent(summary.changed)} of the answers changed"
    )


@click.command()
@click.argument("store")
@click.option("--index", metavar="INDEX", required=True)
@click.option("--out", metavar="INDEX2", required=True)
@click.option("--precision", default=0.95, show_default=True, help="The share of accepted answers that must be right.")
@click.option("--labels", metavar="folders|FILE", help="Fit on these, and not on the stored labels.")
def calibrate(**options: Any) -> None:
    """Fit the temperature, and a threshold that keeps a promised precision.

    \b
      embedstore calibrate store --index index --precision 0.95 --out calibrated
    """
    result = embedstore.calibrate(**options)
    click.echo(
        f"Fitted on {result.rows:,} images: temperature {result.temperature:.4g}, "
        f"threshold {result.min_probability:.4f}, which accepts {percent(result.coverage)} of them"
    )
