"""Caption files: Flickr8k's token file, COCO's JSON, or a table."""

import json
import re
from collections.abc import Iterator
from itertools import islice

from embedstore.errors import EmbedstoreError
from embedstore.storage.locations import storage_for
from embedstore.tables.reading import read_lines, read_rows

TOKEN_LINE = re.compile(r"(?P<image>[^\t,;]+?\.\w+)#\d+(?:\s+(?P<caption>.*))?")


def read_captions(file: str) -> list[tuple[str, str]]:
    """The image's name and the caption, for every caption that is not empty."""
    if file.lower().endswith(".json"):
        rows = _coco(file)
    elif not file.lower().endswith(".parquet") and _is_token_file(file):
        rows = _token_file(file)
    else:
        rows = ((image, caption) for image, caption in read_rows(file, [("path", "image"), ("caption",)]))
    return [(image, " ".join(caption.split())) for image, caption in rows if caption.strip()]


def _is_token_file(file: str) -> bool:
    return any(TOKEN_LINE.fullmatch(line) for line in islice(read_lines(file), 3))


def _token_file(file: str) -> Iterator[tuple[str, str]]:
    for line in read_lines(file):
        if not (match := TOKEN_LINE.fullmatch(line)):
            raise EmbedstoreError(f"{file} has the line {line[:60]!r}. Expected name.jpg#0, a tab and the caption.")
        yield match["image"], match["caption"] or ""


def _coco(file: str) -> Iterator[tuple[str, str]]:
    try:
        data = json.loads(storage_for(file).read(file))
        names = {image["id"]: image["file_name"] for image in data["images"]}
        for each in data["annotations"]:
            yield names.get(each["image_id"], str(each["image_id"])), str(each["caption"] or "")
    except (ValueError, KeyError, TypeError) as error:
        raise EmbedstoreError(
            f"{file} is not COCO captions ({error}). Expected images with id and file_name, and annotations with "
            "image_id and caption."
        ) from None
