"""Reads labels as labelling tools export them. A cell may hold several choices, or say that a class is absent."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from embedstore.errors import EmbedstoreError, a_few, first_line
from embedstore.sources.columns import ColumnNames, read_users_table
from embedstore.sources.flags import MINUS_ONE, NO
from embedstore.sources.items import suffix
from embedstore.storage.locations import storage_for
from embedstore.tables.reading import Column, nfc

NO_CHOICE = "[]"  # the cell of an image that was looked at, and got no choice
ZERO = re.compile(r"0+([.,]0*)?")
# The headings of a column that says whether the image shows the class in its row.
FLAG_HEADINGS = ("present", "is_present", "presence", "confidence")
CHOICE_KEY = re.compile(r"value|choices|\w*labels")  # where Label Studio nests choices, as in rectanglelabels


def read_choices(file: str, columns: ColumnNames, headings: Column) -> tuple[list[str], Iterator[tuple[str, str]]]:
    """Returns the headings of the name and label columns, and each row's image name and label cell.

    `headings` are what the label column may be called.
    """
    actual_headings, rows = read_choices_with_flags(file, columns, headings)
    return actual_headings[:2], _without_absent_classes(rows)


def read_choices_with_flags(
    file: str, columns: ColumnNames, headings: Column
) -> tuple[list[str], Iterator[tuple[str, str, str]]]:
    """Reads as `read_choices` does, with a third column: one of FLAG_HEADINGS, or "" if the table has none."""
    if suffix(file) == "json":
        tasks = _label_studio_rows(read_json(file), file, columns)
        return ["image", "choice", ""], ((name, cell, "") for name, cell in tasks)
    actual_headings, rows = read_users_table(file, [columns.names, headings], [FLAG_HEADINGS])
    return actual_headings, ((name, cell, flag) for name, cell, flag in rows if name)


def choices_in(cell: str) -> list[str] | None:
    """Returns the choices in a cell of JSON, as Label Studio writes several choices or boxes. Other cells give None."""
    if not cell.startswith(("[", "{")):
        return None
    try:
        choices = _nested_choices(json.loads(cell))
        return list(dict.fromkeys(choices))
    except ValueError:
        return None


def one_label(cell: str, file: str, name: str) -> str | None:
    """Returns the label in a cell, or None if it has none. `file` and `name` are for the error if it has several."""
    choices = choices_in(cell)
    if choices is None:
        return nfc(cell) or None
    if len(choices) > 1:
        fix = "An image has one label. Keep one, or give the file to `tag` and `evaluate` as true tags."
        raise EmbedstoreError(f"{file} gives {name} several choices ({a_few(choices)}). {fix}")
    return nfc(choices[0]) if choices else None


def read_json(file: str) -> Any:
    """Reads a JSON file from any storage."""
    try:
        return json.loads(storage_for(file).read(file))
    except (OSError, ValueError) as error:
        raise EmbedstoreError(f"Cannot read {file}: {first_line(error)}.") from error


def _without_absent_classes(rows: Iterable[tuple[str, str, str]]) -> Iterator[tuple[str, str]]:
    """Yields each row's name and label cell. A row that says that its class is absent has no choice."""
    for name, cell, flag in rows:
        if flag and (NO.fullmatch(flag) or MINUS_ONE.fullmatch(flag)):
            yield name, NO_CHOICE
        else:
            yield name, cell


def _nested_choices(value: Any) -> Iterator[str]:
    """Yields the choices at any depth of a Label Studio result. A taxonomy's choice is the end of its path."""
    if isinstance(value, dict):
        for path in value.get("taxonomy", ()):
            yield path[-1]
        for key, child in value.items():
            if CHOICE_KEY.fullmatch(key):
                yield from _nested_choices(child)
    elif isinstance(value, list):
        for child in value:
            yield from _nested_choices(child)
    elif value is not None:
        yield str(value).strip()


def _label_studio_rows(tasks: Any, file: str, columns: ColumnNames) -> Iterator[tuple[str, str]]:
    """Yields each task's image and its results as JSON, from Label Studio's full export or its flat JSON-MIN.

    A task that was skipped, or is not done yet, says nothing.
    """
    try:
        for task in tasks:
            fields = {key.lower(): value for key, value in task.get("data", task).items()}
            name = next(fields[key.lower()] for key in columns.names if key.lower() in fields)
            annotations = task.get("annotations", ())
            results = [annotation["result"] for annotation in annotations if not annotation.get("was_cancelled")]
            if "data" not in task:  # JSON-MIN has the results among the task's fields
                results = [fields[key.lower()] for key in columns.labels if key.lower() in fields]
            if results:
                yield str(name), json.dumps(results)
    except (AttributeError, KeyError, TypeError, StopIteration):
        fix = "Name other keys with --path-column and --label-column. COCO files give true tags, and not labels."
        raise EmbedstoreError(
            f"{file} is not COCO JSON, nor a Label Studio export with an image for each task. {fix}"
        ) from None
