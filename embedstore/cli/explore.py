"""Defines the commands for exploring a collection."""

import os
from typing import Any

import click

import embedstore
from embedstore.cli.options import (
    by_option,
    device_option,
    format_option,
    moved_model_option,
    overwrite_option,
    truth_options,
    where_option,
)
from embedstore.cli.output import show, show_summary


@click.command()
@click.argument("store")
@click.option("--out", metavar="INDEX", required=True, help="The folder to write.")
@click.option(
    "--count", type=int, metavar="N", help="The number of groups. Default: the number that separates them best."
)
@click.option("--vocabulary", metavar="FILE", help="The names to choose from, one on each line.")
@where_option
@click.option("--index", metavar="INDEX", help="Start from the groups of an earlier run.")
@click.option(
    "--rename", metavar="OLD=NEW", multiple=True, help="Rename a group. Groups with the same name are merged."
)
@click.option("--html", metavar="FILE", help="Also write the groups as a page of pictures.")
@moved_model_option
@device_option
@format_option
@overwrite_option
def discover(style: str, **options: Any) -> None:
    """Find the groups in a store, name them, and write them as an index.

    \b
      embedstore discover store --out groups --html groups.html
    """
    show(embedstore.discover(**options), style)


@click.command()
@click.argument("store")
@click.option(
    "--index", metavar="INDEX", multiple=True, help="The classes. Repeat it for each question. The API uses the first."
)
@click.option(
    "--host", metavar="H", default="127.0.0.1", show_default=True, help="Use 0.0.0.0 to let other machines connect."
)
@click.option("--port", default=8000, show_default=True, help="Use 0 for any free port.")
@click.option("--read-only", is_flag=True, help="Forbid labelling.")
@moved_model_option
@device_option
def serve(**options: Any) -> None:
    """Serve a page to browse the store, and an HTTP API.

    \b
      embedstore serve store --index index
    """

    def ready(address: str, token: str) -> None:
        click.echo(f"Open {address} and press Ctrl-C here to stop.")
        click.echo("Keep that address to yourself. Share, on the page, gives a link that can only view.")
        if not os.environ.get("EMBEDSTORE_TOKEN"):
            click.echo(f"Programs send the header Authorization: Bearer {token}")

    embedstore.serve(**options, ready=ready)


@click.command()
@click.argument("store")
@click.option(
    "--threshold",
    type=float,
    help="Also list images that merely look alike, from this cosine on. Use 1 for exact copies only.",
)
@where_option
@format_option
def duplicates(style: str, **options: Any) -> None:
    """List groups of exact and near copies. Groups that span several sources come first.

    \b
      embedstore duplicates store --format csv > copies.csv
    """
    copies = embedstore.duplicates(**options)
    hidden_columns = ["source", "path", "content_hash"] if style == "table" else []
    show(copies.drop_columns(hidden_columns), style)
    groups = len(copies["group"].unique())
    crossing = len(copies.filter(copies["crosses_sources"])["group"].unique())
    click.echo(f"{len(copies):,} images in {groups:,} groups, of which {crossing:,} cross sources", err=True)


@click.command()
@click.argument("predictions", metavar="PREDICTIONS.parquet...", nargs=-1, required=True)
@click.option("--out", metavar="report.html", required=True, help="The page to write.")
@truth_options
@by_option
@overwrite_option
@format_option
def report(style: str, **options: Any) -> None:
    """Write one self-contained page of accuracy, confusions and thumbnails.

    \b
      embedstore report before.parquet after.parquet --out report.html
    """
    embedstore.report(**options)
    show_summary({"out": options["out"]}, style, f"Wrote {options['out']}")
