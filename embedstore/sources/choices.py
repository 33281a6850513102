"""Tables of labels as labelling tools export them. A cell may hold several choices, or say that a class is absent."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from embedstore.errors import EmbedstoreError, a_few, first_line
from embedstore.sources.columns import ColumnNames, read_users_table
from embedstore.sources.items import suffix
from embedstore.storage.locations import storage_for
from embedstore.tables.reading import Column, nfc

ABSENT = "[]"  # the cell of an image that was looked at, and got no choice
ZERO = re.compile(r"0+([.,]0*)?")


def read_choices(file: str, columns: ColumnNames, headings: Column) -> tuple[list[str], Iterator[tuple[str, str]]]:
    """The headings of the names and the labels, and then each row's name and cell."""
    if suffix(file) == "json":
        return ["image", "choice"], _tasks(read_json(file), file, columns)
    found, rows = read_users_table(file, [columns.names, headings], [("confidence",)])
    # In Open Images, a confidence of 0 says that the image does not show the class.
    return found[:2], ((name, ABSENT if sure and ZERO.fullmatch(sure) else cell) for name, cell, sure in rows if name)


def choices_in(cell: str) -> list[str] | None:
    """Those of a cell that holds JSON, as Label Studio writes several choices or boxes."""
    with suppress(ValueError):
        return list(dict.fromkeys(_choices(json.loads(cell)))) if cell[:1] in ("[", "{") else None
    return None


def one_label(cell: str, file: str, name: str) -> str | None:
    if (choices := choices_in(cell)) is None:
        return nfc(cell) or None
    if len(choices) > 1:
        fix = "An image has one label. Keep one, or give the file to `tag` and `evaluate` as true tags."
        raise EmbedstoreError(f"{file} gives {name} several choices ({a_few(choices)}). {fix}")
    return nfc(choices[0]) if choices else None


def read_json(file: str) -> Any:
    try:
        return json.loads(storage_for(file).read(file))
    except (OSError, ValueError) as error:
        raise EmbedstoreError(f"Cannot read {file}: {first_line(error)}.") from error


def _choices(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (path[-1] for path in value.get("taxonomy", ()))
        yield from _choices([each for key, each in value.items() if re.fullmatch(r"value|choices|\w*labels", key)])
    elif isinstance(value, list):
        yield from (choice for each in value for choice in _choices(each))
    elif value is not None:
        yield str(value).strip()


def _tasks(tasks: Any, file: str, columns: ColumnNames) -> Iterator[tuple[str, str]]:
    """Label Studio's JSON, and its flat JSON-MIN. A task that was skipped, or not done yet, says nothing."""
    try:
        for task in tasks:
            data = {key.lower(): value for key, value in task.get("data", task).items()}
            name = next(data[key.lower()] for key in columns.names if key.lower() in data)
            done = [each["result"] for each in task.get("annotations", ()) if not each.get("was_cancelled")]
            given = done if "data" in task else [data[key.lower()] for key in columns.labels if key.lower() in data]
            yield from [(str(name), json.dumps(given))] * bool(given)
    except (AttributeError, KeyError, TypeError, StopIteration):
        fix = "Name other keys with --path-column and --label-column. COCO files give true tags, and not labels."
        raise EmbedstoreError(
            f"{file} is not COCO JSON, nor a Label Studio export with an image for each task. {fix}"
        ) from None
