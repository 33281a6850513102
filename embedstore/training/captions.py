"""Reads caption files: Flickr8k's token file, COCO's JSON, or a table."""

import json
import re
from collections.abc import Iterator
from itertools import islice

from embedstore.errors import EmbedstoreError
from embedstore.storage.locations import storage_for
from embedstore.tables.reading import is_workbook, read_lines, read_rows

# A line of Flickr8k's token file, such as `dog.jpg#0<tab>A dog runs.` The number tells an image's captions apart.
TOKEN_LINE = re.compile(r"(?P<image>[^\t,;]+?\.\w+)#\d+(?:\s+(?P<caption>.*))?")


def read_captions(file: str) -> list[tuple[str, str]]:
    """Returns `(image name, caption)` for each caption that is not empty, with runs of white space made one space."""
    if file.lower().endswith(".json"):
        rows = _read_coco(file)
    elif not file.lower().endswith(".parquet") and not is_workbook(file) and _is_token_file(file):
        rows = _read_token_file(file)
    else:
        rows = _read_table(file)
    return [(image, " ".join(caption.split())) for image, caption in rows if caption.strip()]


def _is_token_file(file: str) -> bool:
    """Returns whether any of the first three lines has the form of a token file."""
    return any(TOKEN_LINE.fullmatch(line) for line in islice(read_lines(file), 3))


def _read_table(file: str) -> Iterator[tuple[str, str]]:
    """Returns the rows of a table that has a column `caption`, and a column `path` or `image`."""
    rows = read_rows(file, [("path", "image"), ("caption",)])
    return ((image, caption) for image, caption in rows)


def _read_token_file(file: str) -> Iterator[tuple[str, str]]:
    """Yields the image name and the caption of each line."""
    for line in read_lines(file):
        match = TOKEN_LINE.fullmatch(line)
        if not match:
            raise EmbedstoreError(f"{file} has the line {line[:60]!r}. Expected name.jpg#0, a tab and the caption.")
        yield match["image"], match["caption"] or ""


def _read_coco(file: str) -> Iterator[tuple[str, str]]:
    """Yields the image name and the caption of each annotation. An image that is not listed is named by its id."""
    try:
        data = json.loads(storage_for(file).read(file))
        file_names = {image["id"]: image["file_name"] for image in data["images"]}
        for annotation in data["annotations"]:
            image_id = annotation["image_id"]
            name = file_names.get(image_id, str(image_id))
            yield name, str(annotation["caption"] or "")
    except (ValueError, KeyError, TypeError) as error:
        raise EmbedstoreError(
            f"{file} is not COCO captions ({error}). Expected images with id and file_name, and annotations with "
            "image_id and caption."
        ) from None
