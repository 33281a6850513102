"""The options that several commands have."""

from collections.abc import Callable
from typing import Any

import click

Command = Callable[..., Any]

format_option = click.option(
    "--format", "style", type=click.Choice(["table", "csv", "json"]), default="table", show_default=True
)
labels_option = click.option(
    "--labels", metavar="folders|FILE", help="Use these true classes instead of the stored ones."
)
device_option = click.option(
    "--device", metavar="D", default="auto", help="cpu, cuda or mps. Default: the best there is."
)
moved_model_option = click.option("--model", metavar="M", help="Where the store's model is now, if it has moved.")


def column_options(command: Command) -> Command:
    label = click.option("--label-column", metavar="NAME", help="The table's column of labels, if it is not 'label'.")
    path = click.option(
        "--path-column", metavar="NAME", help="The table's column of file names, if it has an unusual name."
    )
    return path(label(command))
