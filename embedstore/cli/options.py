"""Defines the options that several commands share."""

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
    "--precision",
    type=click.Choice(PRECISIONS),
    default="auto",
    help="The model's arithmetic. float32 is exact but slow.",
)
device_option = click.option(
    "--device", metavar="D", default="auto", help="cpu, cuda or mps. Default: the best available."
)
where_option = click.option(
    "--where", metavar="SQL", help='Use only the images that meet this condition, such as "width > 500".'
)
group_by_option = click.option("--group-by", metavar="COLUMN", help="Give one row for each value of this column.")
by_option = click.option("--by", metavar="COLUMN", help="Score each value of this column separately.")
user_labels_option = click.option(
    "--user-labels/--no-user-labels", default=True, help="Prefer a label that you set to the model's answer (default)."
)
index_option = click.option("--index", metavar="INDEX", required=True, help="The classes, from build-prototypes.")
moved_model_option = click.option(
    "--model", metavar="M", help="The new location of the store's model, if it has moved."
)


def column_options(command: Command) -> Command:
    """Adds the options that name the columns of a table of labels."""
    label_option = click.option(
        "--label-column", metavar="NAME", help="The table's column of labels, if it is not 'label'."
    )
    path_option = click.option(
        "--path-column", metavar="NAME", help="The table's column of file names, if it has an unusual name."
    )
    return path_option(label_option(command))


def truth_options(command: Command) -> Command:
    """Adds --truth and the options that name its columns."""
    text = "The true classes to score against, in place of the stored labels."
    option = click.option("--truth", "labels", metavar="folders|FILE", help=text)
    return option(column_options(command))


def fit_options(text: str) -> Callable[[Command], Command]:
    """Returns a decorator that adds --fit-on, with this help text, and the options that name its columns."""
    option = click.option("--fit-on", "labels", metavar="FILE", help=text)
    return lambda command: option(column_options(command))


def class_options(command: Command) -> Command:
    """Adds the options that define classes and their prompt templates."""
    options = [
        click.option(
            "--classes", metavar="FILE", help="A .txt with a name per line, a table of id, name, or an index."
        ),
        click.option(
            "--class", "class_names", metavar="NAME", multiple=True, help="One class; 'car|automobile' has two names."
        ),
        click.option(
            "--templates",
            metavar="NAME|FILE",
            help="openai-80 (the default), openai-7, single, bare, pets, food, aircraft, flowers, satellite, "
            "documents, or a file with one template per line.",
        ),
        click.option(
            "--template", metavar="TEXT", multiple=True, help="One template, such as 'a sketch of a {label}'."
        ),
        click.option(
            "--background",
            metavar="TEXT",
            multiple=True,
            help="Describe something that belongs to none of the classes.",
        ),
        click.option("--allow-none", is_flag=True, help="Do not accept images that look like none of the classes."),
    ]

    @functools.wraps(command)
    def with_merged_classes(classes: str | None, class_names: tuple[str, ...], **others: Any) -> Any:
        """Passes the file and the single names together as `classes`, which is how the library takes them."""
        files = [] if classes is None else [FileName(classes)]
        return command(classes=[*files, *class_names] or None, **others)

    decorated: Command = with_merged_classes
    for option in reversed(options):
        decorated = option(decorated)
    return decorated
