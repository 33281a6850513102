"""Defines the commands that use a few labels to improve an index."""

from typing import Any

import click

import embedstore
from embedstore.cli.options import (
    fit_options,
    format_option,
    index_option,
    overwrite_option,
)
from embedstore.cli.output import interval, percent, show_summary, show_table
from embedstore.errors import NoPromise


@click.command()
@click.argument("store")
@index_option
@click.option(
    "--count", metavar="N", type=int, required=True, help="How many images to pick. Four per class is a good start."
)
@click.option("--out", metavar="FILE.csv", required=True, help="A table with an empty label column to fill in.")
@click.option("--random", is_flag=True, help="Draw a random sample instead, as calibrate and evaluate need.")
@overwrite_option
@format_option
def suggest(style: str, **options: Any) -> None:
    """Pick the images that are most worth labelling.

    \b
      embedstore suggest store --index index --count 40 --out to-label.csv
    """
    count = len(embedstore.suggest(**options))
    line = f"Wrote {count:,} images to {options['out']}. Fill in the label column, then run refine or label."
    show_summary({"images": count, "out": options["out"]}, style, line)


@click.command()
@click.argument("store")
@index_option
@click.option("--out", metavar="INDEX2", help="Where to save the refined index. Default: INDEX-reviewed.")
@click.option("--port", default=0, help="The port to listen on. Default: any free port.")
@overwrite_option
@format_option
def review(style: str, **options: Any) -> None:
    """Confirm and correct answers in the browser, and refine the index as you go.

    \b
      embedstore review store --index index
    """

    def ready(address: str) -> None:
        click.echo(f"Open {address} and press Ctrl-C here when done.", err=style != "table")

    summary = embedstore.review(**options, ready=ready)
    saved = f" The refined index is {summary.index}" if summary.labelled else ""
    show_summary(summary, style, f"{summary.labelled:,} labels were saved.{saved}")


@click.command()
@click.argument("store")
@index_option
@click.option("--out", metavar="INDEX2", required=True, help="The folder to write.")
@fit_options("A table with the true classes of some images.")
@click.option("--store-labels", is_flag=True, help="Learn from the store's own labels too.")
@overwrite_option
@format_option
def refine(style: str, **options: Any) -> None:
    """Fit an index to the collection, with or without a few labels.

    \b
      embedstore refine store --index index --out refined --fit-on a-few.csv
    """
    summary = embedstore.refine(**options)
    lines = [
        f"Refined on {summary.rows:,} images and {summary.labelled:,} labels: "
        f"{percent(summary.changed)} of the answers changed"
    ]
    if summary.labelled:
        before = percent(summary.accuracy_before)
        after = percent(summary.accuracy_after)
        lines.append(f"Accuracy on the labelled images, cross-validated: {before} from the class names, {after} now")
        if summary.suggested:
            lines.append(
                f"{summary.suggested:,} of them were suggested, not drawn at random, so the collection's will differ"
            )
    show_summary(summary, style, *lines)


@click.command()
@click.argument("store")
@index_option
@click.option("--out", metavar="INDEX2", required=True, help="The folder to write.")
@click.option(
    "--target-accuracy",
    "precision",
    default=0.95,
    show_default=True,
    help="The accuracy that the accepted answers must reach.",
)
@fit_options("Fit on this table of labels instead of the stored labels.")
@click.option(
    "--min-probability", type=float, metavar="P", help="Use this threshold instead of fitting one to a target accuracy."
)
@overwrite_option
@format_option
def calibrate(style: str, **options: Any) -> None:
    """Fit the temperature, and a threshold at which accepted answers reach a target accuracy.

    \b
      embedstore calibrate store --index index --target-accuracy 0.95 --out calibrated
    """
    try:
        result = embedstore.calibrate(**options)
    except NoPromise as error:
        if error.trade_off and style == "table":
            _show_trade_off(error.trade_off)
        elif error.trade_off:
            show_summary({"trade_off": error.trade_off}, style)
        raise
    line = (
        f"Fitted on {result.rows:,} images: temperature {result.temperature:.4g}, "
        f"threshold {result.min_probability:.4f}, which accepts {percent(result.coverage)} of them"
    )
    show_summary(result, style, line)


def _show_trade_off(table: Any) -> None:
    """Prints the coverage and the accuracy that each threshold would give."""
    rows = [
        [f"{row['min_probability']:.4f}", percent(row["coverage"]), percent(row["accuracy"]), interval(row)]
        for row in table.to_pylist()
    ]
    show_table(["min-probability", "coverage", "accuracy if accepted", "95% interval"], rows)
