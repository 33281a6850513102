"""Recognises a table that embedstore wrote without a checksum. The user may have edited it, so a copy is kept."""

import json
from contextlib import suppress

from embedstore.errors import EmbedstoreError
from embedstore.formats.answers import AnswersFile
from embedstore.storage.locations import storage_for
from embedstore.tables.checksummed import has_checksum
from embedstore.tables.reading import read_rows

# The columns of each kind of CSV or JSON Lines file that embedstore has written.
HEADERS = (
    "path,prediction,name,probability,answered_by,uri",
    "path,tags,names,probabilities,answered_by,uri",
    "path,label,prediction,probability,uri",
)
HEAD_BYTES = 1 << 16  # how much of the start of a file is read to recognise it


def looks_like_our_parquet(file: str) -> bool:
    """Returns whether a file holds answers, with no checksum and with no column that the user has added."""
    with suppress(EmbedstoreError):
        answers = AnswersFile.open(file)
        written_columns = {*answers.kind.columns.names, *answers.others}
        return not has_checksum(file) and written_columns.issuperset(answers.columns)
    return False


def looks_like_our_records(file: str) -> bool:
    """Returns whether a CSV or JSON Lines file has one of our headers, and no label that the user has filled in."""
    with suppress(EmbedstoreError, ValueError, TypeError):
        head = storage_for(file).read(file, HEAD_BYTES)
        first_line = head.partition(b"\n")[0].decode()
        is_csv = file.lower().endswith(".csv")
        header = first_line if is_csv else ",".join(json.loads(first_line))
        if header not in HEADERS:
            return False
        return not any(label for _, label in read_rows(file, [("uri",)], [("label",)]))
    return False
