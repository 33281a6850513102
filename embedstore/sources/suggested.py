"""What a file from `suggest` says besides the labels that the user has filled in."""

from collections.abc import Iterator
from contextlib import suppress

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.labels import LABEL
from embedstore.storage.locations import Location, absolute
from embedstore.tables.reading import read_rows

QUESTION = "question"  # a column that is there if the question is not the default one
PICKED = "suggested"  # a column of content hashes, which is there if the store could not note them


def question_in(file: Location) -> str:
    return next(_cells(file, QUESTION), LABEL)


def suggested_in(file: Location) -> set[str]:
    return set(_cells(file, PICKED))


def _cells(file: Location, heading: str) -> Iterator[str]:
    """None from any other table. If it cannot be read at all, whoever reads its labels says why."""
    with suppress(EmbedstoreError):
        for _, _, cell in read_rows(absolute(file), [("prediction",), ("uri",), (heading,)]):
            if cell:
                yield cell
