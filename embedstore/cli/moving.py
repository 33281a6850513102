"""Defines the commands that bring vectors from elsewhere, and that follow images to another place."""

from typing import Any

import click

import embedstore
from embedstore.cli.options import column_options, device_option, format_option
from embedstore.cli.output import show_summary, with_progress


@click.command("import-vectors")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--out", metavar="STORE", required=True, help="The store to create or extend.")
@click.option("--model", metavar="M", help="The model that made the vectors. A new store needs it.")
@click.option("--source", metavar="PLACE", help="The images' folder or tar files, if the paths do not lead there.")
@column_options
@click.option("--vector-column", metavar="NAME", help="The Parquet column of the vectors, if several could be.")
@click.option(
    "--read-files/--no-read-files", default=True, help="Read each local image for its content hash (default)."
)
@click.option("--allow-unchecked", is_flag=True, help="Import even if no image can be read to check its vector.")
@device_option
@format_option
def import_vectors(style: str, **options: Any) -> None:
    """Add vectors that another program made, after checking a few against their images.

    FILE is an output folder of clip-retrieval, a .npy file with a table of paths in the same order, or a Parquet file
    with a column of vectors. To resume, run the same command again.

    \b
      embedstore import-vectors vectors.npy paths.csv --out store --model openai/clip-vit-base-patch32
    """
    summary = with_progress("rows", embedstore.import_vectors, options)
    counts = ["imported", "unchanged"]
    counts += [name for name in ("repeated", "checked", "unread") if getattr(summary, name)]
    lines = [", ".join(f"{getattr(summary, name):,} {name}" for name in counts)]
    if summary.columns:
        lines.append(f"Attached {', '.join(summary.columns)}")
    show_summary(summary, style, *lines)


@click.command()
@click.argument("store")
@click.argument("place")
@click.option("--from", "old", metavar="SOURCE", help="Look only for this source, or for those below this folder.")
@format_option
def relocate(style: str, **options: Any) -> None:
    """Say where a store's images are now, after they were moved or copied. No image is encoded.

    PLACE is the new address of a source, or of a folder above it.

    \b
      embedstore relocate store ~/photos
    """
    summary = embedstore.relocate(**options)
    lines = [f"{old} is now {new}" for old, new in summary.sources.items()]
    counts = ["moved", *(name for name in ("merged", "kept") if getattr(summary, name))]
    lines.append(", ".join(f"{getattr(summary, name):,} {name}" for name in counts))
    show_summary(summary, style, *lines)
