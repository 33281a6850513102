"""Defines the commands that search a store."""

from typing import TYPE_CHECKING, Any

import click

import embedstore
from embedstore.cli.options import (
    device_option,
    format_option,
    group_by_option,
    moved_model_option,
    overwrite_option,
)
from embedstore.cli.output import show, show_summary, with_progress

if TYPE_CHECKING:
    from embedstore import SearchSummary


@click.command()
@click.argument("store")
@click.argument("text", required=False)
@click.option(
    "--image", metavar="FILE", multiple=True, help="Find images like this file or stored path. Can be repeated."
)
@click.option(
    "--unlike", metavar="TEXT|FILE", multiple=True, help="Steer away from this text or image. Can be repeated."
)
@click.option("--queries", metavar="FILE", help="Run many searches: a file with one text or image on each line.")
@click.option("--top-k", default=10, show_default=True, help="How many images to return for each query.")
@click.option("--all", is_flag=True, help="Return every image that shows the text, which may be none.")
@click.option(
    "--min-probability", type=float, metavar="P", help="With --all: the lowest probability of a match. Default: 0.5."
)
@click.option("--out", metavar="FILE", help="With --all: save the matches as tags, in .parquet, .csv or .jsonl.")
@click.option("--where", metavar="SQL", help="Search only the rows that meet this condition, such as 'width > 500'.")
@click.option("--predictions", metavar="FILE", help="Let --where use the columns of this predictions or tags file.")
@click.option("--exact", is_flag=True, help="Compare with every row, even if the store has a search index.")
@click.option("--html", metavar="FILE", help="Also write the hits as a page of pictures.")
@moved_model_option
@device_option
@format_option
@group_by_option
@overwrite_option
def search(style: str, **options: Any) -> None:
    """Find the images nearest to a text, to other images, or to both.

    \b
      embedstore search store "a red bicycle"
    """
    hits = embedstore.search(**options)
    if options["out"]:
        show_summary({"matches": len(hits), "out": options["out"]}, style, f"{len(hits):,} matches")
        return
    hidden_columns = []
    if style == "table":
        hidden_columns.append("path")
        if len(hits) and hits["probability"].null_count == len(hits):
            hidden_columns.append("probability")
    show(hits.drop_columns(hidden_columns), style)
    if options["all"]:
        click.echo(f"{len(hits):,} matches", err=True)


@click.command("build-search")
@click.argument("store")
@moved_model_option
@device_option
@format_option
def build_search(style: str, **options: Any) -> None:
    """Build or update the index that makes search fast on a large store.

    \b
      embedstore build-search store
    """
    summary = with_progress("parts", embedstore.build_search, options)
    show_summary(summary, style, f"{summary.indexed_now:,} images indexed now. In all: {describe_search(summary)}")


def describe_search(summary: "SearchSummary") -> str:
    """Describes a search index in one line: its size, whether it is up to date, and its recall."""
    recalls = {"text": summary.text_recall, "image": summary.image_recall}
    measured = [f"{recall:.3f} for {kind} queries" for kind, recall in recalls.items() if recall is not None]
    state = f"{summary.stale_parts:,} parts out of date (run build-search)" if summary.stale_parts else "up to date"
    description = f"{summary.indexed:,} images, {state}"
    if measured:
        description += f", recall@10 {' and '.join(measured)}"
    return description
