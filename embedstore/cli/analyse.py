"""The commands that say how good the answers are, and what a store holds."""

from typing import Any

import click

import embedstore
from embedstore.cli.evaluation import show_evaluation
from embedstore.cli.options import (
    by_option,
    format_option,
    truth_options,
)
from embedstore.cli.output import one_line, show
from embedstore.cli.search import describe_search


@click.command()
@click.argument("predictions", metavar="PREDICTIONS.parquet...", nargs=-1, required=True)
@truth_options
@by_option
@format_option
def evaluate(style: str, **options: Any) -> None:
    """Say how each class did. Several files are set side by side, with a paired test.

    \b
      embedstore evaluate one-prompt.parquet eighty-prompts.parquet
    """
    show_evaluation(embedstore.evaluate(**options), style)


@click.command()
@click.argument("query")
@click.option("--store", metavar="STORE", help="For the views embeddings and failures.")
@click.option("--predictions", metavar="FILE", help="For the views predictions, class_accuracy and confusion.")
@truth_options
@format_option
def sql(style: str, **options: Any) -> None:
    """Run a DuckDB query.

    \b
      embedstore sql "SELECT prediction, count(*) FROM predictions GROUP BY 1" --predictions predictions.parquet
    """
    show(embedstore.sql(**options), style)


@click.command()
@click.argument("location", metavar="STORE|INDEX")
def info(location: str) -> None:
    """Describe a store or an index.

    \b
      embedstore info store
    """
    for name, value in vars(embedstore.info(location)).items():
        if name == "search":
            value = describe_search(value) if value else "no index (see build-search)"
        if isinstance(value, dict):
            value = [f"{key} ({count:{',' * isinstance(count, int)}})" for key, count in value.items()]
        if isinstance(value, list):
            value = f"{len(value):,}{': ' * bool(value)}{', '.join(value[:4])}{', ...' * (len(value) > 4)}"
        if value is not None:
            click.echo(f"{name:<16} {one_line(str(value))}")
