"""Recognises a table that embedstore wrote without a checksum. The user may have edited it, so a copy is kept."""

import json
from contextlib import suppress

from embedstore.errors import EmbedstoreError
from embedstore.formats.answers import AnswersFile
from embedstore.storage.locations import storage_for
from embedstore.tables.checksummed import has_checksum
from embedstore.tables.reading import read_rows

HEADERS = (
    "path,prediction,name,probability,answered_by,uri",
    "path,tags,names,probabilities,answered_by,uri",
    "path,label,prediction,probability,uri",
)
HEAD_BYTES = 1 << 16


def looks_like_our_parquet(file: str) -> bool:
    """Whether it holds answers, with no checksum and with no column that the user has added."""
    with suppress(EmbedstoreError):
        answers = AnswersFile.open(file)
        return not has_checksum(file) and set(answers.columns) <= {*answers.kind.columns.names, *answers.others}
    return False


def looks_like_our_records(file: str) -> bool:
    """Whether a CSV or JSON Lines file has one of our headers, and no label that the user has filled in."""
    with suppress(EmbedstoreError, ValueError, TypeError):
        header = storage_for(file).read(file, HEAD_BYTES).partition(b"\n")[0].decode()
        if not file.lower().endswith(".csv"):
            header = ",".join(json.loads(header))
        return header in HEADERS and not any(label for _, label in read_rows(file, [("uri",)], [("label",)]))
    return False
