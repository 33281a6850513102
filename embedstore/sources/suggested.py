"""Reads what a file from `suggest` says besides the labels that the user has filled in."""

from collections.abc import Iterator
from contextlib import suppress

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.labels import LABEL
from embedstore.storage.locations import Location, absolute
from embedstore.tables.reading import read_rows

QUESTION = "question"  # a column that is there if the question is not the default one
PICKED = "suggested"  # a column of content hashes, which is there if the store could not note them


def question_in(file: Location) -> str:
    """Returns the question that the file's labels answer."""
    return next(_read_column(file, QUESTION), LABEL)


def suggested_in(file: Location) -> set[str]:
    """Returns the content hashes that the file records as suggested."""
    return set(_read_column(file, PICKED))


def _read_column(file: Location, heading: str) -> Iterator[str]:
    """Yields the filled cells of one column, or nothing if the table is not from `suggest`.

    If the file cannot be read at all, the code that reads its labels says why.
    """
    with suppress(EmbedstoreError):
        for _, _, cell in read_rows(absolute(file), [("prediction",), ("uri",), (heading,)]):
            if cell:
                yield cell
