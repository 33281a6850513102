"""The options that several commands have."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import click

from embedstore.models import PRECISIONS

Command = Callable[..., Any]


@dataclass(frozen=True)
class FileName:
    """Marks a text as the name of a file. A `Path` would do that too, but it mangles addresses such as s3://."""

    name: str

    def __fspath__(self) -> str:
        return self.name


format_option = click.option(
    "--format", "style", type=click.Choice(["table", "csv", "json"]), default="table", show_default=True
)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace the output even if it holds your own work.")
model_option = click.option(
    "--model", metavar="M", help="A Hugging Face name or a folder. Default: the store's, or SigLIP 2."
)
precision_option = click.option(
    "--precision", type=click.Choice(PRECISIONS), default="auto", help="float32 is exact and slow."
)
device_option = click.option(
    "--device", metavar="D", default="auto", help="cpu, cuda or mps. Default: the best there is."
)
where_option = click.option("--where", metavar="SQL", help='Only the images that meet this, such as "width > 500".')
group_by_option = click.option("--group-by", metavar="COLUMN", help="Give one row for each value of this column.")
by_option = click.option("--by", metavar="COLUMN", help="Score each value of this column apart.")
user_labels_option = click.option(
    "--user-labels/--no-user-labels", default=True, help="Prefer a label that you set to the model's answer (default)."
)
index_option = click.option("--index", metavar="INDEX", required=True, help="The classes, from build-prototypes.")
moved_model_option = click.option("--model", metavar="M", help="Where the store's model is now, if it has moved.")


def column_options(command: Command) -> Command:
    label = click.option("--label-column", metavar="NAME", help="The table's column of labels, if it is not 'label'.")
    path = click.option(
        "--path-column", metavar="NAME", help="The table's column of file names, if it has an unusual name."
    )
    return path(label(command))


def truth_options(command: Command) -> Command:
    text = "The true classes to score against, in place of the stored labels."
    return click.option("--truth", "labels", metavar="folders|FILE", help=text)(column_options(command))


def fit_options(text: str) -> Callable[[Command], Command]:
    option = click.option("--fit-on", "labels", metavar="FILE", help=text)
    return lambda command: option(column_options(command))


def class_options(command: Command) -> Command:
    options = [
        click.option("--classes", metavar="FILE", help="A .txt with one name a line, or a table of id, name."),
        click.option(
            "--class", "class_names", metavar="NAME", multiple=True, help="One class; 'car|automobile' has two names."
        ),
        click.option(
            "--templates",
            metavar="NAME|FILE",
            help="openai-80 (the default), openai-7, single, bare, pets, food, aircraft, flowers, satellite, "
            "documents, or a file with one template a line.",
        ),
        click.option(
            "--template", metavar="TEXT", multiple=True, help="One template, such as 'a sketch of a {label}'."
        ),
        click.option("--background", metavar="TEXT", multiple=True, help="Something that is none of the classes."),
        click.option("--allow-none", is_flag=True, help="Do not accept images that look like none of the classes."),
    ]

    @functools.wraps(command)
    def with_one_list(classes: str | None, class_names: tuple[str, ...], **others: Any) -> Any:
        """The library takes the file and the single names together, as `classes`."""
        files = [] if classes is None else [FileName(classes)]
        return command(classes=[*files, *class_names] or None, **others)

    decorated: Command = with_one_list
    for option in reversed(options):
        decorated = option(decorated)
    return decorated
