"""Defines the commands that create, change and check a store."""

from typing import Any

import click

import embedstore
from embedstore.cli.options import (
    column_options,
    format_option,
    model_option,
    precision_option,
)
from embedstore.cli.output import show, show_summary, with_progress

clear_empty_option = click.option("--clear-empty", is_flag=True, help="An empty cell clears the stored value.")


@click.command("encode-images")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--out", metavar="STORE", required=True, help="The store to create or bring up to date.")
@model_option
@click.option(
    "--labels",
    metavar="folders|boxes|FILE",
    help="True classes: the images' folders, the categories of --boxes, or a table of path, label.",
)
@click.option("--device", metavar="D", default="auto", help="cpu, cuda, mps, a list such as cuda:0,cuda:1, or all.")
@precision_option
@click.option(
    "--fast",
    is_flag=True,
    help="Trade a little accuracy for speed. A later run without --fast encodes these images again.",
)
@click.option("--regions", is_flag=True, help="Also store vectors of regions, so that small things are found.")
@click.option(
    "--layers/--no-layers",
    default=None,
    help="Store a vector from the middle of the network, so that refine needs fewer labels. Default: in a new store.",
)
@click.option("--video/--no-video", default=None, help="Store the frames of videos that differ. The store remembers.")
@click.option("--fps", metavar="N", type=float, help="Store N frames a second instead. 0 goes back to the default.")
@click.option("--pages/--no-pages", default=None, help="Store each page of PDFs and TIFFs. The store remembers.")
@click.option("--boxes", metavar="FILE", help="Store each box of a COCO, YOLO, VOC or MegaDetector file, or a table.")
@click.option("--min-confidence", metavar="P", type=float, help="Leave out the boxes that are less confident.")
@click.option("--compile/--no-compile", default=None, help="Use torch.compile on CUDA. Default: only for long jobs.")
@click.option("--ray", metavar="ADDRESS", help="Encode on this Ray cluster, one worker for each GPU.")
@click.option("--prune", is_flag=True, help="Remove the rows of images that are no longer in these sources.")
@click.option("--refresh", is_flag=True, help="Read every file and URL again, and encode those that differ.")
@click.option(
    "--exclude", metavar="GLOB", multiple=True, help="Leave out these paths, as a .gitignore would. Can be repeated."
)
@click.option("--strict", is_flag=True, help="Exit with an error if any image failed or cannot be read.")
@column_options
@click.option("--image-column", metavar="NAME", help="The column of a Parquet source that holds the images.")
@format_option
def encode_images(style: str, **options: Any) -> None:
    """Encode what is new or changed in the sources.

    A source is a folder, an image, a tar, zip or Parquet file, or a table of paths or URLs. It can be on a disk or at
    s3://, gs://, az:// or hf://. Globs and {000..127} ranges are expanded. To resume, run the same command again.

    \b
      embedstore encode-images photos --out store --labels folders
    """
    summary = with_progress("images", embedstore.encode_images, options)
    counts = ["encoded", "unchanged", "reused", "failed"]
    counts += [name for name in ("relabelled", "moved", "pruned") if getattr(summary, name)]
    show_summary(summary, style, ", ".join(f"{getattr(summary, name):,} {name}" for name in counts))


@click.command()
@click.argument("store")
@click.argument("file")
@click.option("--question", metavar="NAME", help="The column that these labels go into. Default: label.")
@clear_empty_option
@column_options
@format_option
def label(style: str, **options: Any) -> None:
    """Set labels in a store from a table of path and label. No image is read.

    \b
      embedstore label store corrections.csv
    """
    summary = embedstore.label(**options)
    line = f"{summary.changed:,} labels changed, {summary.unchanged:,} were already as in the file"
    show_summary(summary, style, line)


@click.command()
@click.argument("store")
@click.argument("file", required=False)
@click.option("--path-column", metavar="NAME", help="The table's column of file names, if it has an unusual name.")
@click.option("--drop", metavar="COLUMN", multiple=True, help="Remove this column from the store. Can be repeated.")
@clear_empty_option
@format_option
def attach(style: str, **options: Any) -> None:
    """Join a table of your own columns to the stored images. No image is read.

    FILE may be another store, also of another model. Its labels and columns go to the images with the same bytes.

    \b
      embedstore attach store catalogue.csv
      embedstore attach new-store old-store
    """
    summary = embedstore.attach(**options)
    lines = []
    if summary.dropped:
        lines.append(f"Dropped {', '.join(summary.dropped)}")
    if summary.columns:
        lines.append(f"Attached {', '.join(summary.columns)} to {summary.images:,} images")
    show_summary(summary, style, *lines)


@click.command()
@click.argument("store")
@format_option
def history(style: str, store: str) -> None:
    """List the changes to a store's labels and columns.

    \b
      embedstore history store
    """
    show(embedstore.history(store), style)


@click.command()
@click.argument("store")
@click.argument("change", type=int, required=False)
@format_option
def undo(style: str, **options: Any) -> None:
    """Undo a change to the labels and columns. Default: the latest.

    \b
      embedstore undo store
    """
    summary = embedstore.undo(**options)
    line = f"Undid change {summary.change} ({summary.command}): {summary.images:,} images changed"
    show_summary(summary, style, line)


@click.command()
@click.argument("store")
@click.option("--where", metavar="SQL", required=True, help='The rows to remove, such as "width < 100".')
@format_option
def remove(style: str, **options: Any) -> None:
    """Remove rows from a store. Their labels and columns are kept, and no image is deleted.

    \b
      embedstore remove store --where "width < 100"
    """
    summary = embedstore.remove(**options)
    show_summary(summary, style, f"{summary.removed:,} images removed")


@click.command()
@click.argument("store")
@click.option("--drop", is_flag=True, help="Empty the damaged files, so that the next run encodes their images again.")
@format_option
def verify(style: str, **options: Any) -> None:
    """Check a store for damage.

    \b
      embedstore verify store
    """
    result = with_progress("parts", embedstore.verify, options)
    prefix = "dropped " if options["drop"] else ""
    lines = [f"{prefix}{file}: {fault}" for file, fault in result.faults.items()]
    lines.append(f"{result.images:,} good images, {result.parts:,} parts, {len(result.faults):,} damaged files")
    show_summary(result, style, *lines)
    if result.faults and not options["drop"]:
        raise click.ClickException("The store is damaged. --drop empties those files; encode-images then refills them.")
