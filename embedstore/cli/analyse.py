"""Defines the commands that score answers and describe a store."""

from typing import Any

import click

import embedstore
from embedstore.cli.evaluation import show_evaluation
from embedstore.cli.options import (
    by_option,
    format_option,
    truth_options,
)
from embedstore.cli.output import show, show_summary
from embedstore.cli.search import describe_search

MAX_ITEMS_SHOWN = 4  # of each list that `info` prints


@click.command()
@click.argument("predictions", metavar="PREDICTIONS.parquet...", nargs=-1, required=True)
@truth_options
@by_option
@format_option
def evaluate(style: str, **options: Any) -> None:
    """Measure the accuracy of each class. Several files are compared, even without labels.

    \b
      embedstore evaluate one-prompt.parquet eighty-prompts.parquet
    """
    show_evaluation(embedstore.evaluate(**options), style)


@click.command()
@click.argument("query")
@click.option("--store", metavar="STORE", help="Provides the views embeddings and failures.")
@click.option("--predictions", metavar="FILE", help="Provides the views predictions, class_accuracy and confusion.")
@truth_options
@format_option
def sql(style: str, **options: Any) -> None:
    """Run a DuckDB query.

    \b
      embedstore sql "SELECT prediction, count(*) FROM predictions GROUP BY 1" --predictions predictions.parquet
    """
    show(embedstore.sql(**options), style, may_hold_user_values=True)


@click.command()
@click.argument("location", metavar="STORE|INDEX")
@format_option
def info(style: str, location: str) -> None:
    """Describe a store or an index.

    \b
      embedstore info store
    """
    description = embedstore.info(location)
    lines = []
    for name, value in vars(description).items():
        if name == "search":
            value = describe_search(value) if value else "no index (see build-search)"
        if isinstance(value, dict):
            value = [_describe_entry(key, detail) for key, detail in value.items()]
        if isinstance(value, list):
            value = _describe_list(value)
        if value is not None:
            lines.append(f"{name:<16} {value}")
    show_summary(description, style, *lines)


def _describe_entry(key: str, detail: object) -> str:
    """Returns a name with its count or other detail, such as `cat (1,200)`."""
    return f"{key} ({detail:,})" if isinstance(detail, int) else f"{key} ({detail})"


def _describe_list(items: list[str]) -> str:
    """Returns the number of items and the first few, such as `6: a, b, c, d, ...`."""
    if not items:
        return "0"
    shown = items[:MAX_ITEMS_SHOWN]
    if len(items) > MAX_ITEMS_SHOWN:
        shown.append("...")
    return f"{len(items):,}: {', '.join(shown)}"
