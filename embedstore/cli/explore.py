"""The commands for looking at a collection."""

from typing import Any

import click

import embedstore
from embedstore.cli.options import (
    by_option,
    format_option,
    overwrite_option,
    truth_options,
)
from embedstore.cli.output import one_line, show


@click.command()
@click.argument("store")
@click.option("--threshold", default=0.97, show_default=True, help="The cosine of a near copy. 1: exact copies only.")
@format_option
def duplicates(style: str, **options: Any) -> None:
    """List groups of exact and near copies, those that cross two sources first.

    \b
      embedstore duplicates store --format csv > copies.csv
    """
    found = embedstore.duplicates(**options)
    show(found.drop_columns(["source", "path", "content_hash"]) if style == "table" else found, style)
    groups, crossing = (len(rows["group"].unique()) for rows in (found, found.filter(found["crosses_sources"])))
    click.echo(f"{len(found):,} images in {groups:,} groups, of which {crossing:,} cross sources", err=True)


@click.command()
@click.argument("predictions", metavar="PREDICTIONS.parquet...", nargs=-1, required=True)
@click.option("--out", metavar="report.html", required=True)
@truth_options
@by_option
@overwrite_option
def report(**options: Any) -> None:
    """Write one self-contained page of accuracy, confusions and thumbnails.

    \b
      embedstore report before.parquet after.parquet --out report.html
    """
    embedstore.report(**options)
    click.echo(one_line(f"Wrote {options['out']}"))
