"""The commands that write an index."""

from typing import Any

import click

import embedstore
from embedstore.cli.output import progress_bar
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
@click.option("--model", metavar="M", help="A Hugging Face name or a folder. Default: the store's, or SigLIP 2.")
@click.option("--average", type=click.Choice(["unit", "raw"]), default="unit", help="raw: do not normalise first.")
@click.option("--device", metavar="D", default="auto", help="cpu, cuda or mps.")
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
