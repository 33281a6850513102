"""Defines the commands that classify and tag images, and export the answers."""

from typing import Any

import click

import embedstore
from embedstore.cli.options import (
    class_options,
    device_option,
    fit_options,
    format_option,
    group_by_option,
    index_option,
    model_option,
    overwrite_option,
    user_labels_option,
    where_option,
)
from embedstore.cli.output import show, show_summary, with_progress

top_k_option = click.option("--top-k", default=5, show_default=True, help="How many classes to keep for each image.")
threshold_option = click.option(
    "--min-probability", type=float, metavar="P", help="Do not accept an answer with a lower probability."
)
column_option = click.option(
    "--column", metavar="NAME", multiple=True, help="Also write added, updated, taken, camera, latitude or longitude."
)


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--index", metavar="INDEX", multiple=True, help="Use this index's classes. Repeat it for each question.")
@class_options
@click.option("--store", metavar="STORE", help="Where to keep the vectors. Default: a store in the cache.")
@click.option("--out", metavar="FILE.csv|FILE.jsonl", help="Also save the answers here.")
@threshold_option
@user_labels_option
@model_option
@click.option("--fast", is_flag=True, help="Encode images and prompts faster, but less exactly.")
@click.option(
    "--video/--no-video", default=None, help="Answer for the frames of videos. Default: yes, or as --store does."
)
@click.option("--pages/--no-pages", default=None, help="Answer for each page of PDFs and TIFFs.")
@device_option
@format_option
@group_by_option
@overwrite_option
def predict(style: str, **options: Any) -> None:
    """Classify images in one step, and print the answers.

    \b
      embedstore predict photos --class cat --class dog
    """
    table = with_progress("images", embedstore.predict, options)
    if style == "table":
        table = table.drop_columns(_redundant_columns(table, has_several_questions=len(options["index"]) > 1))
    show(table, style)


@click.command()
@click.argument("store")
@click.option(
    "--index", metavar="INDEX", required=True, multiple=True, help="The classes. Repeat it for each question."
)
@click.option(
    "--out",
    metavar="PREDICTIONS.parquet",
    required=True,
    help="The file to write. A .csv or .jsonl is written as by export.",
)
@top_k_option
@threshold_option
@where_option
@group_by_option
@column_option
@overwrite_option
@format_option
def classify(style: str, **options: Any) -> None:
    """Find each stored image's nearest classes.

    \b
      embedstore classify store --index index --out predictions.parquet
    """
    summary = with_progress("parts", embedstore.classify, options)
    accepted = f", {summary.accepted:,} accepted" if summary.accepted < summary.images else ""
    line = f"{summary.images:,} {_unit(options)} classified among {summary.classes:,} classes{accepted}"
    show_summary(summary, style, line)


@click.command()
@click.argument("store")
@index_option
@click.option(
    "--out", metavar="TAGS.parquet", required=True, help="The file to write. A .csv or .jsonl is written as by export."
)
@top_k_option
@fit_options("True tags of some images, to learn each class from.")
@click.option(
    "--min-probability",
    default=0.5,
    show_default=True,
    metavar="P",
    help="The lowest probability that counts as a tag.",
)
@where_option
@click.option("--model", metavar="M", help="The model's new location, if it has moved. Only an old index needs this.")
@group_by_option
@column_option
@overwrite_option
@format_option
def tag(style: str, **options: Any) -> None:
    """Find all the classes that each stored image shows.

    \b
      embedstore tag store --index index --out tags.parquet
    """
    summary = with_progress("parts", embedstore.tag, options)
    fitted = f", fitted on {summary.used_for_fit:,}" if summary.used_for_fit else ""
    line = f"{summary.tags:,} tags on {summary.images:,} {_unit(options)}, of which {summary.untagged:,} have none"
    show_summary(summary, style, line + fitted)


@click.command()
@click.argument("predictions", metavar="PREDICTIONS|TAGS")
@click.option("--out", metavar="FILE.csv|FILE.jsonl", help="Write a row for each image.")
@click.option("--folders", metavar="DIR", help="Copy each image into a folder named after its class.")
@click.option("--link", is_flag=True, help="With --folders: link to local files instead of copying them.")
@user_labels_option
@column_option
@overwrite_option
@format_option
def export(style: str, **options: Any) -> None:
    """Export answers as a table, or as a folder for each class.

    \b
      embedstore export predictions.parquet --out answers.csv
    """
    summary = embedstore.export(**options)
    counts = {
        "not sure": summary.not_sure,
        "none of these": summary.none_of_these,
        "labelled by you": summary.by_user,
        "unreadable": summary.unreadable,
    }
    notes = "".join(f", {count:,} {what}" for what, count in counts.items() if count)
    written = " and ".join(filter(None, [options["out"], options["folders"]]))
    show_summary(summary, style, f"Wrote {written}: {summary.images:,} images{notes}")


def _redundant_columns(table: Any, *, has_several_questions: bool) -> list[str]:
    """Returns the columns of `predict`'s table that would tell a reader nothing new."""
    redundant = []
    if len(table["path"].unique()) == len(table):
        redundant.append("uri")
        if "file_uri" in table.column_names and "images" not in table.column_names:  # it is not what is grouped by
            redundant.append("file_uri")
    if has_several_questions:
        return redundant
    if table["name"].equals(table["prediction"]):
        redundant.append("name")
    if "user" not in table["answered_by"].unique().to_pylist():
        redundant.append("answered_by")
    return redundant


def _unit(options: dict[str, Any]) -> str:
    """Returns what a row of the output stands for."""
    return "groups" if options["group_by"] else "images"
