"""Defines the command that trains a model."""

from typing import Any

import click

import embedstore
from embedstore.cli.options import format_option
from embedstore.cli.output import percent, show_summary, with_progress


@click.command()
@click.argument("images")
@click.option(
    "--captions",
    metavar="FILE",
    required=True,
    help="A Flickr8k token file, COCO JSON, or a table of path and caption.",
)
@click.option("--out", metavar="MODEL", required=True, help="A new folder, or that of an interrupted run to resume.")
@click.option("--epochs", default=20, show_default=True, help="How many passes to make over the images.")
@click.option("--freeze-backbones", is_flag=True, help="Train only the projections, which takes minutes on a CPU.")
@click.option("--seed", default=0, show_default=True, help="The random seed.")
@click.option(
    "--image-backbone",
    default="resnet50.a1_in1k",
    show_default=True,
    help="The image model to start from: a timm name or folder.",
)
@click.option(
    "--text-backbone",
    default="distilbert/distilbert-base-uncased",
    show_default=True,
    help="The text model to start from.",
)
@click.option("--batch-size", type=int, help="Default: up to 64, or up to 256 with frozen backbones.")
@click.option("--device", metavar="D", default="auto", help="cpu, cuda or mps.")
@format_option
def train(style: str, **options: Any) -> None:
    """Train an image-text model on your own captions.

    \b
      embedstore train photos --captions captions.csv --out model --freeze-backbones
    """
    summary = with_progress("steps", embedstore.train, options)
    best = summary.log.to_pylist()[summary.best_epoch - 1]
    line = (
        f"{summary.images:,} images, {summary.captions:,} captions. Kept epoch {summary.best_epoch}: "
        f"validation loss {best['validation_loss']:.3f}, "
        f"image recall@1 {percent(best['image_recall_at_1'])} and @5 {percent(best['image_recall_at_5'])}"
    )
    show_summary(summary, style, line)
